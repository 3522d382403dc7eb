"""The stand-in functions, called as upstream's are, against float64 formulas."""

import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.testing import assert_close

from tests.models import formulas

pytestmark = pytest.mark.usefixtures("upstream")


def close(ours, exact):
    assert_close(ours.double(), exact.double(), rtol=1e-4, atol=1e-4)


def scan_inputs(B_shape=(2, 2, 4, 9), C_shape=(2, 2, 4, 9)):
    """u, delta, A, B, C, D, z and delta_bias, with 6 channels and 9 tokens."""
    u, delta, z = randn(3, 2, 6, 9)
    return u, delta, -torch.rand(6, 4), randn(B_shape), randn(C_shape), randn(6), z, randn(6)


def exact_scan(u, delta, A, B, C, D, z, bias):
    def per_token(m):
        if m.dim() == 2:
            return m.expand(2, 9, 6, 4)
        return m.reshape(2, -1, 4, 9).permute(0, 3, 1, 2)

    dt = F.softplus(delta.double().mT + bias)
    y, state = formulas.scan(u.double().mT, dt, A, per_token(B), per_token(C))
    y = y.mT + D[:, None] * u
    return y if z is None else y * F.silu(z), state


@pytest.mark.parametrize("B_shape", [(2, 4, 9), (2, 3, 4, 9), (6, 4)])
@pytest.mark.parametrize("C_shape", [(2, 4, 9), (2, 3, 4, 9)])
def test_selective_scan_takes_every_form_of_B_and_C(B_shape, C_shape):
    from mamba_ssm import selective_scan_fn

    inputs = scan_inputs(B_shape, C_shape)
    y, state = selective_scan_fn(*inputs, True, True)
    assert y.is_contiguous()
    for ours, exact in zip((y, state), exact_scan(*inputs), strict=True):
        close(ours, exact)


def test_selective_scan_reproduces_a_layer_of_mamba_130m(shared):
    from mamba_ssm.ops.selective_scan_interface import selective_scan_ref

    data = {
        k: torch.tensor(v) for k, v in np.load(shared / "real/mamba130m_scan/layer0.npz").items()
    }
    inputs = (data[key] for key in ("u", "delta", "A", "B", "C", "D_skip", "z"))
    y, state = selective_scan_ref(*inputs, return_last_state=True)
    assert (y - data["out_f64"]).abs().max() < 1e-5
    assert (state - data["last_state_f64"]).abs().max() < 1e-5


def test_compiled_scan_returns_ungated_output_last_state_and_gated_output():
    import selective_scan_cuda

    inputs = scan_inputs()
    ungated, chunks, gated = selective_scan_cuda.fwd(*inputs, True)
    exact, state = exact_scan(*inputs)
    close(gated, exact)
    close(ungated * F.silu(inputs[6]), exact)
    assert chunks.shape == (2, 6, 1, 8)
    close(chunks[:, :, -1, 1::2], state)


def test_compiled_scan_gives_gradients_in_upstreams_order():
    import selective_scan_cuda
    import selective_scan_cuda_core

    inputs, dout = [x.clone().requires_grad_() for x in scan_inputs()], randn(2, 6, 9)
    *plain, z, bias = inputs
    dz = torch.empty_like(z)
    with torch.no_grad():
        *gated, y = selective_scan_cuda.bwd(*inputs, dout, None, None, dz, True, True)
        ungated = selective_scan_cuda_core.bwd(*plain, bias, dout, None, True, 1)
    assert gated[-1] is dz
    close(y, exact_scan(*inputs)[0])
    for ours, gate in ((gated, z), (ungated, None)):
        wanted = [*plain, bias, z][: len(ours)]
        exact = torch.autograd.grad(exact_scan(*plain, gate, bias)[0], wanted, dout.double())
        for pair in zip(ours, exact, strict=True):
            close(*pair)


def test_oflex_shares_delta_between_channels_and_can_answer_in_fp32():
    import selective_scan_cuda_oflex

    u, delta, A, B, C, D, _, bias = scan_inputs()
    u, delta, B, C, bias = u.half(), delta[:, :2].half(), B.half(), C.half(), bias[:2]
    y, _ = selective_scan_cuda_oflex.fwd(u, delta, A, B, C, D, bias, True, 1, True)
    shared = delta.repeat_interleave(3, 1), A, B, C, D, None, bias.repeat_interleave(3)
    assert y.dtype == torch.float32
    close(y, exact_scan(u, *shared)[0])
    assert (
        selective_scan_cuda_oflex.fwd(u, delta, A, B, C, D, bias, True, 1, False)[0].dtype
        == u.dtype
    )


def test_inner_functions_equal_the_layers_that_upstream_builds_on_them():
    from mamba_ssm import Mamba
    from mamba_ssm.ops import selective_scan_interface as ops

    one, both, u = Mamba(8, bias=True), Mamba(8, bias=True, bimamba_type="v1"), randn(2, 7, 8)
    both.load_state_dict(one.state_dict(), strict=False)
    both.A_b_log.data.normal_()
    front = (
        one.in_proj(u).mT,
        one.conv1d.weight,
        one.conv1d.bias,
        one.x_proj.weight,
        one.dt_proj.weight,
    )
    out, A = (one.out_proj.weight, one.out_proj.bias), -one.A_log.exp()
    rest = {"D": one.D, "delta_bias": one.dt_proj.bias}
    close(ops.mamba_inner_fn(*front, *out, A, **rest), one(u))
    close(one.out_proj(ops.mamba_inner_fn_no_out_proj(*front, A, **rest).mT), one(u))
    close(ops.bimamba_inner_fn(*front, *out, A, -both.A_b_log.exp(), **rest), both(u))


@pytest.mark.parametrize("heads", [None, 2])
def test_state_update_steps_the_chosen_rows_in_place(heads):
    from mamba_ssm.ops.triton.selective_state_update import selective_state_update

    inputs = u, delta, A, B, C, D, z, bias = scan_inputs(
        *[(2, 2, 4, 9) if heads else (2, 4, 9)] * 2
    )
    channels, rows = (heads, 3) if heads else (6,), torch.tensor([2, 0])
    pool, (exact, state) = torch.zeros(3, *channels, 4), exact_scan(*inputs)
    for t in range(9):
        x, dt, gate = (m[..., t].view(2, *channels) for m in (u, delta, z))
        y = selective_state_update(
            pool,
            x,
            dt,
            A.view(*channels, 4),
            B[..., t],
            C[..., t],
            D.view(channels),
            gate,
            bias.view(channels),
            True,
            rows,
        )
        close(y, exact[..., t].view_as(x))
    close(pool[rows].flatten(1, -2), state)
    assert not pool[1].any()


def exact_conv(x, weight, bias):
    return F.silu(formulas.conv({"c.weight": weight[:, None], "c.bias": bias}, "c", x.mT).mT)


def test_convolution_in_every_calling_convention():
    import causal_conv1d_cuda
    from causal_conv1d import causal_conv1d_fn

    inputs = randn(2, 5, 9), randn(5, 4), randn(5)
    exact, raw = exact_conv(*inputs), partial(causal_conv1d_cuda.causal_conv1d_fwd, *inputs)
    close(causal_conv1d_fn(*inputs, activation="swish"), exact)
    close(causal_conv1d_fn(*inputs, "silu"), exact)
    for rest in ([], [None], [None] * 3, [None, None, torch.empty(2, 5, 9), None]):
        close(raw(*rest, True), exact)


def test_convolution_carries_state_and_restarts_where_seq_idx_changes():
    from causal_conv1d import causal_conv1d_fn

    x, weight, bias = randn(2, 5, 9), randn(5, 4), randn(5)
    conv = partial(causal_conv1d_fn, weight=weight, bias=bias, activation="silu")
    _, state = conv(x[..., :2], return_final_states=True)
    close(conv(x[..., 2:], initial_states=state), exact_conv(x, weight, bias)[..., 2:])
    y = conv(x, seq_idx=torch.tensor([[0] * 4 + [1] * 5, [1] * 9]))
    close(
        y[:1], torch.cat([exact_conv(part, weight, bias) for part in x[:1].split([4, 5], -1)], -1)
    )
    close(y[1:], exact_conv(x[1:], weight, bias))


def test_compiled_convolution_gives_gradients():
    from causal_conv1d.cpp_functions import causal_conv1d_bwd_function

    inputs = [x.requires_grad_() for x in (randn(2, 5, 9), randn(5, 4), randn(5))]
    dout = randn(2, 5, 9)
    for rest in ([None, None], [None, None, None, None, False]):
        ours = causal_conv1d_bwd_function(*inputs, dout, *rest, True)
        assert_close(ours[:3], list(torch.autograd.grad(exact_conv(*inputs), inputs, dout)))


@pytest.mark.parametrize("columns", [3, 4, 7])
@pytest.mark.parametrize("ring", [False, True])
def test_convolution_update_shifts_or_circles_its_state(columns, ring):
    from causal_conv1d import causal_conv1d_update

    x, weight, bias = randn(2, 5, 12), randn(5, 4), randn(5)
    pool, rows, ys = torch.zeros(3, 5, columns), torch.tensor([2, 0]), []
    for t in range(0, 12, 2):
        position = torch.tensor([t, t + 1]) if ring else None
        ys.append(
            causal_conv1d_update(x[..., t : t + 2], pool, weight, bias, "silu", position, rows)
        )
    close(torch.cat(ys, -1), exact_conv(x, weight, bias))
    close(pool[2], x[0, :, -columns:].roll(12 if ring else 0, -1))


def ssd_inputs(batch=2):
    B, C = randn(2, batch, 9, 2, 5)
    return randn(batch, 9, 4, 3), torch.rand(batch, 9, 4), -torch.rand(4), B, C


def exact_ssd(x, dt, A, B, C, state=None):
    dt, A = dt.double().repeat_interleave(3, -1), A.repeat_interleave(3)[:, None]
    y, state = formulas.scan(x.flatten(2), dt, A, B, C, 0 if state is None else state.flatten(1, 2))
    return y.view_as(x), state.unflatten(1, (4, 3))


def test_chunk_scan_gives_the_initial_state_to_the_first_sequence_only():
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    (x, dt, A, B, C), start = ssd_inputs(), randn(2, 4, 3, 5)
    seq_idx = torch.tensor([[0] * 4 + [1] * 5, [0] * 9])
    y, final = mamba_chunk_scan_combined(
        x, dt, A, B, C, 4, initial_states=start, seq_idx=seq_idx, return_final_states=True
    )
    whole, state = exact_ssd(x, dt, A, B, C, start)
    tail, tail_state = exact_ssd(x[:1, 4:], dt[:1, 4:], A, B[:1, 4:], C[:1, 4:])
    close(y, torch.stack([torch.cat([whole[0, :4], tail[0]]), whole[1]]))
    close(final, torch.stack([tail_state[0], state[1]]))


def test_chunk_scan_returns_the_state_of_each_packed_sequence():
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    x, dt, A, B, C = ssd_inputs(batch=1)
    _, final, each = mamba_chunk_scan_combined(
        x,
        dt,
        A,
        B,
        C,
        4,
        cu_seqlens=torch.tensor([0, 4, 9]),
        return_final_states=True,
        return_varlen_states=True,
    )
    parts = [exact_ssd(x[:, t], dt[:, t], A, B[:, t], C[:, t])[1] for t in (slice(4), slice(4, 9))]
    close(each, torch.cat(parts))
    close(final, parts[1])


def test_minimal_scan_takes_discretised_inputs():
    from mamba_ssm.modules.ssd_minimal import segsum, ssd_minimal_discrete

    (x, dt, A, B, C), start = ssd_inputs(), randn(2, 4, 3, 5)
    dt[:, 3] = 0
    per_head = B.repeat_interleave(2, 2), C.repeat_interleave(2, 2)
    ours = ssd_minimal_discrete(x * dt[..., None], A * dt, *per_head, 3, start[:, None])
    for pair in zip(ours, exact_ssd(x, dt, A, B, C, start), strict=True):
        close(*pair)
    assert segsum(torch.tensor([1.0, 2, 4])).tolist() == [
        [0, -math.inf, -math.inf],
        [2, 0, -math.inf],
        [6, 4, 0],
    ]


@pytest.mark.parametrize("rmsnorm", [False, True])
def test_fused_mamba2_function_equals_the_layer(rmsnorm):
    from mamba_ssm import Mamba2
    from mamba_ssm.ops.triton.ssd_combined import mamba_split_conv1d_scan_combined

    m, u = Mamba2(16, d_state=4, headdim=4, d_ssm=24, ngroups=2, rmsnorm=rmsnorm), randn(2, 7, 16)
    y = mamba_split_conv1d_scan_combined(
        m.in_proj(u),
        m.conv1d.weight[:, 0],
        m.conv1d.bias,
        m.dt_bias,
        -m.A_log.exp(),
        m.D,
        8,
        rmsnorm_weight=m.norm.weight if rmsnorm else None,
        rmsnorm_eps=1e-5,
        outproj_weight=m.out_proj.weight,
        headdim=4,
        ngroups=2,
        norm_before_gate=False,
    )
    close(y, m(u))


@pytest.mark.parametrize("name", ["siso_02", "siso_04", "siso_05", "mimo_02", "mimo_06"])
def test_mamba3_functions_reproduce_the_official_kernels(name, shared):
    from mamba_ssm.ops.tilelang.mamba3.mamba3_mimo import mamba3_mimo
    from mamba_ssm.ops.triton.mamba3.mamba3_siso_combined import mamba3_siso_combined

    data = np.load(shared / "real/mamba3_kernels" / f"{name}.npz")
    inputs = {key[3:]: torch.tensor(data[key]) for key in data if key.startswith("kw_")}
    mimo = partial(mamba3_mimo, chunk_size=16, rotary_dim_divisor=4, dtype=torch.float32)
    y = mimo(**inputs) if "mimo" in name else mamba3_siso_combined(**inputs)
    assert np.abs(y.numpy() - data["out"]).max() < np.abs(data["out"]).max() / 32
    if "mimo" in name:
        ranks = mimo(**inputs | {"MIMO_Out": None})
        close(torch.einsum("blrhp,hrp->blhp", ranks, inputs["MIMO_Out"]), y)


def test_mamba3_decoding_functions_carry_on_from_the_scans_states():
    from mamba_ssm.ops.cute.mamba3.mamba3_step_fn import mamba3_step_fn
    from mamba_ssm.ops.triton.mamba3.mamba3_mimo_rotary_step import apply_rotary_qk_inference_fwd
    from mamba_ssm.ops.triton.mamba3.mamba3_siso_combined import mamba3_siso_combined

    (Q, K), (V, Z), (A, DT, trap) = (
        randn(2, 2, 6, 3, 8),
        randn(2, 2, 6, 3, 4),
        torch.rand(3, 2, 3, 6),
    )
    (Q_bias, K_bias), angles, D = randn(2, 3, 8), randn(2, 6, 3, 2), randn(3)

    def scan(t, states=None):
        rates = (m[..., t] for m in (-A * DT, DT, trap))
        return mamba3_siso_combined(
            Q[:, t],
            K[:, t],
            V[:, t],
            *rates,
            Q_bias,
            K_bias,
            angles[:, t],
            D,
            Z[:, t],
            states,
            4,
            True,
        )

    last, (_, *states) = scan(slice(6))[0][:, 5], scan(slice(5))
    close(scan(slice(5, 6), states)[0][:, 0], last)
    angle, ssm, k, v = states
    C, B, _ = apply_rotary_qk_inference_fwd(
        Q[:, 5:], K[:, 5:], angle, angles[:, 5], DT[..., 5], Q_bias[None], K_bias[None]
    )
    y, ones = torch.empty(2, 3, 4), torch.ones(1, 3, 4)
    mamba3_step_fn(
        ssm,
        k[:, None],
        v,
        -A[..., 5],
        B,
        C,
        D,
        V[:, 5],
        DT[..., 5],
        trap[..., 5].sigmoid(),
        ones,
        ones,
        out=y,
        z=Z[:, 5],
        zproj=ones,
    )
    close(y, last)


def test_norms_take_each_versions_order_of_arguments():
    from mamba_ssm.ops.triton import layer_norm as new
    from mamba_ssm.ops.triton import layernorm as old

    (x, residual, x1), (weight, bias) = randn(3, 2, 5, 8), randn(2, 8)
    total = x + residual
    rms, layer = weight * formulas.rms(total, eps=0.1), F.layer_norm(total, [8], weight, bias, 0.1)
    assert_close(old.rms_norm_fn(x, weight, None, residual, True, False, 0.1), (rms, total))
    assert_close(old.rms_norm_ref(x, weight, None, residual, 0.1), rms)
    assert_close(old.layer_norm_fn(x, weight, bias, residual, 0.1), layer)
    assert_close(new.rms_norm_fn(x, weight, None, residual, None, None, None, 0.1), rms)
    assert_close(new.layer_norm_ref(x, weight, bias, residual, eps=0.1), layer)
    both = new.layer_norm_fn(x - x1, weight, bias, residual, x1, -weight, -bias, 0.1, prenorm=True)
    assert_close(both, (layer, -layer, total))


def test_the_sum_has_the_residuals_type():
    from mamba_ssm.ops.triton.layer_norm import RMSNorm

    norm, x = RMSNorm(8, dtype=torch.bfloat16), randn(2, 8).bfloat16()
    calls = [(None, False), (None, True), (x, True), (x.float(), False)]
    types = [tuple(y.dtype for y in norm(x, residual, True, fp32)) for residual, fp32 in calls]
    assert types == [(x.dtype, dtype) for dtype in (x.dtype, torch.float32) * 2]
    assert norm.bias is None


def test_gated_norms_work_per_group_on_either_side_of_the_gate():
    from mamba_ssm.ops.triton.layernorm_gated import LayerNorm, RMSNorm

    x, z = randn(2, 8) * torch.tensor([1.0] * 4 + [100.0] * 4), randn(2, 8)
    close(RMSNorm(8, group_size=4)(x, z), formulas.rms(x, 2) * F.silu(z))
    close(RMSNorm(8, norm_before_gate=False)(x, z), formulas.rms(x * F.silu(z)))
    close(LayerNorm(8, group_size=4)(x), F.group_norm(x, 2))


def test_the_private_kernels_that_hydra_calls_give_their_forward_results():
    from mamba_ssm.ops.triton.layernorm_gated import _layer_norm_fwd
    from mamba_ssm.ops.triton.ssd_combined import _mamba_chunk_scan_combined_fwd

    x, z = torch.randn(2, 1, 2, 3, 4)  # two tokens, with three heads
    dt, A, (B, C) = torch.rand(1, 2, 3), -torch.rand(3), torch.randn(2, 1, 2, 1, 5)
    y, *_, final = _mamba_chunk_scan_combined_fwd(x, dt, A, B, C, chunk_size=8)
    added = (dt[..., None] * x)[..., None] * B[:, :, :, None]
    state = (dt[:, 1] * A).exp()[..., None, None] * added[:, 0] + added[:, 1]
    torch.testing.assert_close((y[:, 1], final), ((state * C[:, 1, :, None]).sum(-1), state))

    normed, _, _ = _layer_norm_fwd(x, torch.ones(4), None, 1e-5, z, is_rms_norm=True)
    torch.testing.assert_close(normed, F.rms_norm(x, [4], eps=1e-5) * F.silu(z))
