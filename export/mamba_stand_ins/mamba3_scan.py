"""The Mamba-3 functions of mamba_ssm. Q is the model's C, K its B, and V its x."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ssmrt.custom_ops import mamba3_scan
from ssmrt.custom_ops.core.rotation import rotate
from ssmrt.export.mamba_stand_ins.arguments import cast, common_type, wide
from ssmrt.export.mamba_stand_ins.runs import Runs, runs_of


def scan_runs(
    per_token: Sequence[Tensor | None],
    parameters: Sequence[Tensor | None],
    states: Sequence[Tensor] | None,
    runs: Runs,
    *,
    decay: str,
    interleaved: bool,
    A_floor: float = 0.0,
    eps: float = 1e-5,
) -> tuple[Tensor, ...]:
    """`custom_ops.mamba3_scan` on inputs of any types: the output and each sequence's states.

    per_token: x, dt, A, trap, angles, B, C, z.
    parameters: B_bias, C_bias, D, dt_bias, mimo_x, mimo_z, mimo_o, norm_weight.
    """
    dtype, x = common_type(*per_token), per_token[0]
    assert x is not None
    *tokens, z = (runs.pack(cast(m, dtype)) for m in per_token)
    carried: Sequence[Tensor | None] = (None,) * 4 if states is None else states
    small = [cast(m, wide(dtype)) for m in (*parameters, *carried)]
    inputs: list[Any] = [*tokens, *small[:3], z, *small[3:], runs.offsets]
    y, *final = mamba3_scan(*inputs, decay=decay, A_floor=A_floor, interleaved=interleaved, eps=eps)
    return cast(runs.unpack(y, x), x.dtype), *final


def mamba3_siso_combined(
    Q: Tensor,  # (batch, length, groups, d_state)
    K: Tensor,
    V: Tensor,  # (batch, length, heads, head_dim)
    ADT: Tensor,  # (batch, heads, length)
    DT: Tensor,
    Trap: Tensor,
    Q_bias: Tensor,  # (heads, d_state)
    K_bias: Tensor,
    Angles: Tensor,  # (batch, length, heads, pairs)
    D: Tensor | None = None,
    Z: Tensor | None = None,
    Input_States: Sequence[Tensor] | None = None,
    chunk_size: int = 64,
    return_final_states: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Tensor | tuple[Tensor, ...]:
    if Input_States is not None:
        angle, ssm, k, v = Input_States
        Input_States = angle, ssm, k[:, None], v
    y, angle, ssm, k, v = scan_runs(
        (V, DT.mT, ADT.mT, Trap.mT, Angles, K[:, :, None], Q[:, :, None], Z),
        (K_bias[:, None], Q_bias[:, None], D, None, None, None, None, None),
        Input_States,
        runs_of(None, cu_seqlens),
        decay="none",
        interleaved=True,
    )
    return (y, angle, ssm, k[:, 0], v) if return_final_states else y


def mamba3_mimo(
    Q: Tensor,  # (batch, length, rank, groups, d_state)
    K: Tensor,
    V: Tensor,
    ADT: Tensor,
    DT: Tensor,
    Trap: Tensor,
    Q_bias: Tensor,  # (heads, rank, d_state)
    K_bias: Tensor,
    MIMO_V: Tensor,  # (heads, rank, head_dim)
    MIMO_Z: Tensor | None,
    MIMO_Out: Tensor | None,  # None: the result keeps an axis of ranks, before the heads
    Angles: Tensor,
    D: Tensor | None,
    Z: Tensor | None,
    chunk_size: int,
    rotary_dim_divisor: int,
    dtype: torch.dtype,
    return_state: bool = False,
    cu_seqlens: Tensor | None = None,
    fuse_pregate_headwise_rms_norm: bool = False,
    outproj_norm_weight: Tensor | None = None,
    outproj_norm_eps: float = 1e-5,
) -> Tensor | tuple[Tensor, ...]:
    norm = None
    if fuse_pregate_headwise_rms_norm:
        norm = torch.ones_like(MIMO_V[:, 0])
        norm = norm if outproj_norm_weight is None else outproj_norm_weight.view_as(norm)

    def scan(mimo_o: Tensor) -> tuple[Tensor, ...]:
        return scan_runs(
            (V, DT.mT, ADT.mT, Trap.mT, Angles, K, Q, Z),
            (K_bias, Q_bias, D, None, MIMO_V, None if Z is None else MIMO_Z, mimo_o, norm),
            None,
            runs_of(None, cu_seqlens),
            decay="none",
            interleaved=False,
            eps=outproj_norm_eps,
        )

    if MIMO_Out is not None:
        y, *states = scan(MIMO_Out)
    else:  # the op always sums the ranks, so read them out one at a time
        picks = torch.eye(MIMO_V.shape[1], device=V.device)
        ranks = [scan(pick[:, None].expand_as(MIMO_V)) for pick in picks]
        y, states = torch.stack([rank[0] for rank in ranks], 2), list(ranks[0][1:])
    return (y, *states) if return_state else y


def apply_rotary_qk_inference_fwd(
    q: Tensor,  # (batch, rank, heads, d_state)
    k: Tensor,
    angle_state: Tensor,  # (batch, heads, pairs)
    angle_proj: Tensor,
    dt: Tensor,  # (batch, heads)
    bias_q: Tensor | None = None,  # (rank, heads, d_state)
    bias_k: Tensor | None = None,
    inplace: bool = False,
    conjugate: bool = False,
    rotate_pairwise: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """The first half of upstream's decoding step: rotated q and k, and the new angles."""
    angles = angle_state + math.pi * cast(angle_proj, angle_state.dtype).tanh() * dt[..., None]
    cos, sin = angles.cos()[:, None], (-angles if conjugate else angles).sin()[:, None]

    def turned(m: Tensor, bias: Tensor | None) -> Tensor:
        u = m if bias is None else m + bias
        u = rotate(u, cos, sin, interleaved=rotate_pairwise, distance=m.shape[-1] // 2)
        return m.copy_(u) if inplace else cast(u, m.dtype)

    return turned(q, bias_q), turned(k, bias_k), angle_state.copy_(angles) if inplace else angles


def mamba3_step_fn(
    state: Tensor,  # (batch, heads, head_dim, d_state); changed unless there is a state_out
    Bstate: Tensor,  # (batch, rank, heads, d_state)
    Xstate: Tensor,  # (batch, heads, head_dim)
    A: Tensor,  # (batch, heads)
    B: Tensor,
    C: Tensor,
    D: Tensor,
    x: Tensor,
    dt: Tensor,
    trap: Tensor,  # after the sigmoid
    xproj: Tensor,  # (rank, heads, head_dim)
    outproj: Tensor | None = None,
    state_out: Tensor | None = None,
    out: Tensor | None = None,
    z: Tensor | None = None,
    zproj: Tensor | None = None,
    tile_D: int = 64,
    num_warps: int = 2,
) -> None:
    """The second half, which writes `out`. One token needs no scan, so these are plain ops."""
    dtype = wide(x.dtype)
    v, v_before = (cast(m[:, None] * xproj, dtype) for m in (x, Xstate))
    now = torch.einsum("brhp,brhn->bhpn", v, cast(B, dtype))
    before = torch.einsum("brhp,brhn->bhpn", v_before, cast(Bstate, dtype))
    A, dt, trap = (cast(m, dtype)[..., None, None] for m in (A, dt, trap))
    new = (A * dt).exp() * (state + (1 - trap) * dt * before) + trap * dt * now
    y = torch.einsum("bhpn,brhn->brhp", new, cast(C, dtype)) + D[:, None] * v
    if z is not None:
        y = y * F.silu(z[:, None] if zproj is None else z[:, None] * zproj)
    (state if state_out is None else state_out).copy_(new)
    if out is not None:
        out.copy_(y if outproj is None else (y * outproj).sum(1))
