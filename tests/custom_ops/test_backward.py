"""The ops as differentiable PyTorch functions."""

from dataclasses import replace

import pytest
import torch

from ssmrt import custom_ops as ops


def draw(*shape):
    return torch.randn(shape, dtype=torch.float64)


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def layout(packed):
    """The token axes, the rows of a pool and the indices: a fresh, an empty, a resumed sequence."""
    if not packed:
        return (2, 7), 2, {}
    indices = {
        "offsets": int32(0, 2, 2, 9),
        "slots": int32(3, 1, 0),
        "past_lengths": int32(0, 4, 5),
    }
    return (9,), 4, indices


def ssd(packed):
    t, rows, indices = layout(packed)
    return ops.ssd_scan, indices | {
        "x": draw(*t, 4, 2),
        "dt": draw(*t, 4),
        "A": -draw(4).exp(),
        "z": draw(*t, 4, 2),
        "B": draw(*t, 2, 3),
        "C": draw(*t, 2, 3),
        "D": draw(4, 2),
        "dt_bias": draw(4),
        "state": draw(rows, 4, 2, 3),
        "dt_min": 0.3,
        "dt_max": 1.2,
        "reverse": packed,
    }


def selective(packed):
    t, rows, indices = layout(packed)
    return ops.selective_scan, indices | {
        "x": draw(*t, 4),
        "dt": draw(*t, 4),
        "A": -draw(4, 3).exp(),
        "z": draw(*t, 4),
        "B": draw(*t, 2, 3),
        "C": draw(*t, 2, 3),
        "D": draw(4),
        "dt_bias": draw(4),
        "state": draw(rows, 4, 3),
        "reverse": packed,
    }


def mamba3(packed, rank):
    t, rows, indices = layout(packed)
    mimo = {name: draw(2, rank, 3) for name in ("mimo_x", "mimo_z", "mimo_o") if rank > 1}
    return ops.mamba3_scan, indices | {
        **{name: draw(*t, 2) for name in ("dt", "A", "trap")},
        "x": draw(*t, 2, 3),
        "z": draw(*t, 2, 3),
        "angles": draw(*t, 1, 1),
        "B": draw(*t, rank, 1, 4),
        "C": draw(*t, rank, 1, 4),
        "D": draw(2),
        "dt_bias": draw(2),
        "B_bias": draw(2, rank, 4),
        "C_bias": draw(2, rank, 4),
        "norm_weight": draw(2, 3),
        "angle_state": 3 + draw(rows, 2, 1),
        "state": draw(rows, 2, 3, 4),
        "k_state": draw(rows, rank, 2, 4),
        "x_state": draw(rows, 2, 3),
        **mimo,
        "interleaved": rank == 1,
    }


def delta(packed):
    """The packed case has a decay for each key channel."""
    t, rows, indices = layout(packed)
    gate = (4, 3) if packed else (4,)
    return ops.gated_delta_rule, indices | {
        "q": draw(*t, 2, 3),
        "k": draw(*t, 2, 3),
        "v": draw(*t, 4, 2),
        "g": draw(*t, *gate),
        "beta": draw(*t, 4),
        "A": -draw(4).exp(),
        "dt_bias": draw(*gate),
        "state": draw(rows, 4, 2, 3),
        "beta_sigmoid": True,
        "beta_scale": 2.0,
    }


def conv(packed):
    t, rows, indices = layout(packed)
    tensors = {"x": draw(*t, 3), "weight": draw(3, 4), "bias": draw(3), "state": draw(rows, 3, 3)}
    return ops.causal_conv1d, indices | tensors | {"activation": "silu"}


def norm():
    tensors = {"x": draw(3, 8), "weight": draw(8), "residual": draw(3, 8), "gate": draw(3, 8)}
    return ops.rms_norm, tensors | {"group_size": 4}


def attention():
    tensors = {"q": draw(1, 3, 2, 4), "k": draw(1, 5, 1, 4), "v": draw(1, 5, 1, 4)}
    return ops.attention, tensors | {"bias": draw(1, 1, 3, 5), "causal": True}


def cached_attention():
    tensors = {"q": draw(3, 2, 4), "k": draw(3, 1, 4), "v": draw(3, 1, 4)}
    pools = {"key_pool": draw(3, 1, 2, 4), "value_pool": draw(3, 1, 2, 4)}
    indices = {"offsets": int32(0, 3), "past_lengths": int32(1), "block_table": int32(2, 0)[None]}
    return ops.cached_attention, tensors | pools | indices


def experts():
    tensors = {"x": draw(5, 4), "router_logits": draw(5, 3), "w_in": draw(3, 6, 4)}
    return ops.moe, tensors | {"w_out": draw(3, 4, 3), "top_k": 2}


def depthwise():
    tensors = {"x": draw(1, 2, 5, 5), "weight": draw(4, 3, 3), "bias": draw(4)}
    return ops.depthwise_conv, tensors | {"pads": [1, 0, 1, 2], "activation": "gelu"}


CASES = {
    **{f"ssd-{p}": lambda p=p: ssd(p == "packed") for p in ("dense", "packed")},
    **{f"selective-{p}": lambda p=p: selective(p == "packed") for p in ("dense", "packed")},
    **{f"siso-{p}": lambda p=p: mamba3(p == "packed", 1) for p in ("dense", "packed")},
    **{f"mimo-{p}": lambda p=p: mamba3(p == "packed", 2) for p in ("dense", "packed")},
    **{f"delta-{p}": lambda p=p: delta(p == "packed") for p in ("dense", "packed")},
    **{f"conv-{p}": lambda p=p: conv(p == "packed") for p in ("dense", "packed")},
    **{case.__name__: case for case in (norm, attention, cached_attention, experts, depthwise)},
}


@pytest.fixture(params=CASES)
def case(request, monkeypatch, torch_device):
    """With segments and chunks so short that these few tokens span several of each."""
    torch.manual_seed(0)
    op, arguments = CASES[request.param]()
    monkeypatch.setattr("ssmrt.custom_ops.ops.ssd_core._CHUNK_ROWS", 4)
    monkeypatch.setattr("ssmrt.custom_ops.ops.delta_core._CHUNK_ROWS", 4)
    if op._scan:
        shortcut = op._scan.shortcut and replace(op._scan.shortcut, length=lambda _: 5)
        monkeypatch.setattr(op, "_scan", replace(op._scan, length=5, shortcut=shortcut))
    return op, {k: v.to(torch_device) if torch.is_tensor(v) else v for k, v in arguments.items()}


def leaves(arguments, dtype):
    return {
        name: value.to(dtype).requires_grad_()
        for name, value in arguments.items()
        if torch.is_tensor(value) and value.is_floating_point()
    }


def results(function, arguments, dtype):
    """The outputs, and the gradients of a fixed mix of them."""
    varied = leaves(arguments, dtype)
    outputs = function(**arguments | varied)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    loss = sum(
        (y.flatten() * torch.arange(y.numel(), device=y.device).cos()).sum() for y in outputs
    )
    return [y.double() for y in (outputs[0], *torch.autograd.grad(loss, [*varied.values()]))]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 2e-4)])
def test_gradients_are_those_of_the_float64_reference(case, dtype, tolerance):
    op, arguments = case
    expected = results(op.reference, arguments, torch.float64)
    torch.testing.assert_close(
        results(op, arguments, dtype), expected, rtol=tolerance, atol=tolerance
    )


def test_gradients_are_those_of_finite_differences(case):
    op, arguments = case
    varied = leaves(arguments, torch.float64)

    def function(*values):
        return op(**arguments | dict(zip(varied, values, strict=True)))

    assert torch.autograd.gradcheck(function, tuple(varied.values()), fast_mode=True)


def test_only_the_inputs_are_saved(case):
    op, arguments = case
    arguments, saved = arguments | leaves(arguments, torch.float32), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        op(**arguments)
    inputs = {value.data_ptr() for value in arguments.values() if torch.is_tensor(value)}
    assert {tensor.data_ptr() for tensor in saved} == inputs


def test_the_registration_passes_opcheck(case):
    op, arguments = case
    bound = op.__signature__.bind(**arguments | leaves(arguments, torch.float32))
    bound.apply_defaults()
    checks = (
        "test_schema",
        "test_autograd_registration",
        "test_faketensor",
        "test_aot_dispatch_static",
    )
    outcome = torch.library.opcheck(op.torch_op, tuple(bound.arguments.values()), test_utils=checks)
    assert set(outcome.values()) == {"SUCCESS"}


def test_autocast_may_hand_over_a_mix_of_types(case, torch_device):
    op, arguments = case

    def mixed(**given):
        with torch.autocast(torch_device, torch.bfloat16):
            return op(**given | {op.inputs[0]: given[op.inputs[0]].bfloat16()})

    expected = results(op.reference, arguments, torch.float64)
    for found, right in zip(results(mixed, arguments, torch.float32), expected, strict=True):
        assert (found - right).norm() <= 0.1 * right.norm()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_it_compiles_as_one_graph(case, backend):
    op, arguments = case
    torch.compiler.reset()
    compiled = torch.compile(lambda **given: op(**given), fullgraph=True, backend=backend)
    expected = results(op, arguments, torch.float32)
    torch.testing.assert_close(results(compiled, arguments, torch.float32), expected)


def test_a_fresh_slots_nan_reaches_no_gradient(torch_device):
    op, arguments = ssd(packed=True)
    arguments["state"][3] = torch.nan
    varied = leaves(arguments, torch.float32)
    op(**arguments | {name: tensor.to(torch_device) for name, tensor in varied.items()})[
        0
    ].sum().backward()
    assert all(tensor.grad.isfinite().all() for tensor in varied.values())
