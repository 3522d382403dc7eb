"""The SISO Mamba-3 scan's backward pass through the SSD kernels."""

import random
from dataclasses import replace

import pytest
import torch

from ssmrt.custom_ops import mamba3_scan
from tests.custom_ops.test_scan_backward import assert_like_the_reference, gradients


def problem(seed, length=None):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    groups, d_state, head_dim = rng.choice([1, 2]), rng.choice([2, 6, 20]), rng.choice([1, 7, 16])
    heads, pairs = groups * rng.choice([1, 3]), rng.randint(1, d_state // 2)
    tokens = (rng.choice([1, 2]), length or rng.choice([1, 5, 33, 50]))
    optional = {
        "D": torch.randn(heads),
        "z": torch.randn(*tokens, heads, head_dim),
        "dt_bias": torch.randn(heads),
        "norm_weight": torch.randn(heads, head_dim) if head_dim > 1 else None,
    }
    states = {
        "angle_state": 3 * torch.rand(tokens[0], heads, pairs),
        "state": torch.randn(tokens[0], heads, head_dim, d_state),
        "k_state": torch.randn(tokens[0], 1, heads, d_state),
        "x_state": torch.randn(tokens[0], heads, head_dim),
    }
    return {
        **{name: torch.randn(*tokens, heads) - 1 for name in ("dt", "A", "trap")},
        **{name: torch.randn(*tokens, 1, groups, d_state) for name in "BC"},
        **{f"{name}_bias": torch.randn(heads, 1, d_state) for name in "BC"},
        "x": torch.randn(*tokens, heads, head_dim),
        "angles": torch.randn(*tokens, rng.choice([1, heads]), pairs),
        "decay": rng.choice(["heavy_tail", "softplus"]),
        **{name: value for name, value in optional.items() if rng.random() < 0.6},
        **(states if seed % 2 else {}),
    }


@pytest.fixture
def only_the_shortcut(monkeypatch):
    scan = mamba3_scan._scan
    shortcut = replace(scan.shortcut, length=lambda _: 40)
    monkeypatch.setattr(mamba3_scan, "_scan", replace(scan, segment=lambda: 0, shortcut=shortcut))


@pytest.mark.parametrize("seed", range(16))
def test_gradients_are_those_of_the_float64_reference(seed, only_the_shortcut, torch_device):
    assert_like_the_reference(mamba3_scan, problem(seed), torch_device, 5e-5)


@pytest.mark.parametrize(
    ("name", "value"), [("dt", -200), ("dt", -20), ("dt", 30), ("A", -1e6), ("A", 3000)]
)
@pytest.mark.parametrize("decay", ["heavy_tail", "softplus"])
def test_decays_near_0_and_1_leave_the_gradients_right(
    name, value, decay, only_the_shortcut, torch_device
):
    arguments = problem(3, 30) | {"decay": decay, "A_floor": 0.0}
    arguments[name][:, ::3] = value
    assert_like_the_reference(mamba3_scan, arguments, torch_device, 2e-4)


def test_gradients_stay_close_through_a_long_segment_of_large_turns(torch_device):
    arguments = problem(5, 2100)
    arguments["angles"] += 3
    expected = gradients(mamba3_scan, arguments, "cpu", wide=True)
    for name, found in gradients(mamba3_scan, arguments, torch_device).items():
        assert (found - expected[name]).norm() <= 1e-3 * expected[name].norm(), name


@pytest.mark.parametrize("change", [{"decay": "none"}, {"interleaved": False}])
def test_what_it_declines_is_still_differentiated(change, torch_device):
    arguments = problem(1, 9) | change
    arguments["A"] = arguments["A"].clamp(max=0)
    arguments["A"][:, 4] = 0
    assert_like_the_reference(mamba3_scan, arguments, torch_device, 5e-5)
