"""The scans' native backward kernels, on sizes that cross their vectors, chunks and segments."""

import json
import random
from itertools import accumulate

import pytest
import torch

from ssmrt.custom_ops import selective_scan, ssd_scan
from ssmrt.custom_ops.autograd.segments import Segments
from ssmrt.custom_ops.core import native

SCANS = pytest.mark.parametrize("op", [ssd_scan, selective_scan], ids=lambda op: op.name)


def problem(op, seed, lengths=(0, 1, 5, 32, 33, 70)):
    """The arguments of one call in fp32, with each option drawn."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    groups, d_state, count = rng.choice([1, 2]), rng.choice([1, 5, 16, 19]), rng.choice([1, 3])
    if op is ssd_scan:
        units = groups * rng.choice([1, 2, 7])
        row, A = (units, rng.choice([1, 7, 16, 67])), torch.randn(units)
        arguments = rng.choice([{}, {"dt_min": 0.05, "dt_max": 0.3}])
    else:
        units = groups * rng.choice([1, 7, 64, 150])
        row, A = (units,), torch.randn(units, d_state)
        arguments = {"reverse": rng.random() < 0.5}

    tokens, pool = (count, rng.choice(lengths)), count
    if packed := seed % 2:
        offsets = [0, *accumulate(rng.choices(lengths, k=count))]
        tokens, pool = (offsets[-1],), count + rng.choice([0, 2])
        indices = {
            "offsets": offsets,
            "slots": rng.sample(range(pool), count),
            "past_lengths": rng.choices([0, 9, 9], k=count),
        }
        arguments |= {name: torch.tensor(v, dtype=torch.int32) for name, v in indices.items()}

    softplus = rng.random() < 0.7
    B, C = torch.randn(*tokens, 2, groups, d_state).unbind(-3)  # with a gap between tokens
    optional = {
        "D": torch.randn(rng.choice([row, (units,)])),
        "z": torch.randn(*tokens, *row),
        "dt_bias": torch.rand(units) / 10,
        "state": torch.randn(pool, *row, d_state),
    }
    return arguments | {
        "x": torch.randn(*tokens, *row),
        "dt": torch.randn(*tokens, units) - 2 if softplus else torch.rand(*tokens, units) / 2,
        "A": -(2 * A - 2).exp(),
        "B": B,
        "C": C,
        "dt_softplus": softplus,
        **{k: v for k, v in optional.items() if rng.random() < 0.6 or (packed and k == "state")},
    }


def moved(tensor, device):
    """With the gaps between its tokens, which `Tensor.to` would close."""
    whole = tensor.new_empty(0).set_(tensor.untyped_storage()).to(device)
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def gradients(function, arguments, device, wide=False):
    """Those of a fixed mix of the output and the new state."""
    leaves = {
        name: moved(value.double() if wide else value, device).requires_grad_()
        for name, value in arguments.items()
        if torch.is_tensor(value) and value.is_floating_point()
    }
    outputs = function(**arguments | leaves)
    loss = sum((y.flatten() * torch.arange(y.numel()).cos().to(device)).sum() for y in outputs)
    found = torch.autograd.grad(loss, [*leaves.values()], materialize_grads=True)
    return {name: gradient.cpu() for name, gradient in zip(leaves, found, strict=True)}


def assert_like_the_reference(op, arguments, device, tolerance):
    expected = gradients(op.reference, arguments, "cpu", wide=True)
    for name, found in gradients(op, arguments, device).items():
        assert (found - expected[name]).norm() <= tolerance * (1 + expected[name].norm()), name


@pytest.fixture(autouse=True)
def only_kernels_on_three_threads(monkeypatch):
    monkeypatch.delattr(Segments, "backward")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)


@SCANS
@pytest.mark.parametrize("seed", range(24))
def test_gradients_are_those_of_the_float64_reference(op, seed, torch_device):
    assert_like_the_reference(op, problem(op, seed), torch_device, 2e-5)


@pytest.mark.parametrize(("seed", "length"), [(1, 256), (2, 257), (5, 530)])
def test_the_ssd_states_gradient_crosses_its_longer_segments(seed, length, torch_device):
    assert_like_the_reference(ssd_scan, problem(ssd_scan, seed, [length]), torch_device, 2e-5)


@SCANS
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 4e-3), (torch.bfloat16, 3e-2)])
def test_16_bit_activations_are_differentiated(op, dtype, tolerance, torch_device):
    arguments = problem(op, 4, [40])
    arguments["z"] = torch.randn_like(arguments["x"])
    narrowed = {name: arguments[name].to(dtype) for name in op.activations}
    assert_like_the_reference(op, arguments | narrowed, torch_device, tolerance)


@SCANS
def test_decays_that_underflow_leave_the_gradients_right(op, torch_device):
    arguments = problem(op, 6, [70]) | {"dt_softplus": True}
    arguments["dt"][:, ::9] = 3000
    assert_like_the_reference(op, arguments, torch_device, 1e-4)


@SCANS
def test_a_call_repeats_to_the_last_bit(op, torch_device):
    arguments = problem(op, 5, [300])
    first, second = (gradients(op, arguments, torch_device) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_the_library_does_not_offer_them_to_onnxruntime():
    offered = json.loads(native._library().ssmrt_describe())["ops"]["CPUExecutionProvider"]
    assert "SSDScan" in offered
    assert not [op_type for op_type in offered if op_type.endswith("Backward")]
