import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from ssmrt import custom_ops as ops
from tests.custom_ops.backends import check, on_each_implementation, on_every_backend
from tests.custom_ops.batches import (
    cases,
    sizes,
    some_examples,
    subsets,
)
from tests.custom_ops.calls import Call, assert_close
from tests.custom_ops.problems import rms_norm


def far_from_zero():
    """E[x^2] - E[x]^2 would lose the variance."""
    call = rms_norm(3, 200, subtract_mean=True, without=("gate",))
    return call.replace(residual=call.inputs["residual"] + 100)


@on_every_backend
@cases(
    odd_sizes=lambda: rms_norm(2, 3, 37),
    one_element=lambda: rms_norm(1),
    no_tokens=lambda: rms_norm(0, 16),
    no_tokens_grouped=lambda: rms_norm(2, 0, 16, group_size=4),
    bare=lambda: rms_norm(5, 128, without=("weight", "bias", "residual", "gate")),
    block=lambda: rms_norm(70, 768, without=("bias", "gate")),
    gated=lambda: rms_norm(33, 1536, without=("bias", "residual")),
    gated_groups=lambda: rms_norm(3, 8192, group_size=1024, without=("bias", "residual")),
    norm_before_gate=lambda: rms_norm(2, 4, 3, 30, group_size=10, norm_before_gate=True, eps=0.1),
    layer_norm=lambda: rms_norm(9, 192, subtract_mean=True, without=("gate",)),
    layer_norm_groups=lambda: rms_norm(9, 96, subtract_mean=True, group_size=24),
    far_from_zero=far_from_zero,
    squares_past_fp16=lambda: rms_norm(2, 64, x=torch.full((2, 64), 3e4), without=("gate",)),
    zeros=lambda: rms_norm(2, 64, x=torch.zeros(2, 64), without=("residual",)),
    wide=lambda: rms_norm(2, 40001),
)
def test_matches_the_reference(backend, call):
    check(backend, call)


@on_every_backend
@some_examples
@given(st.data())
def test_matches_the_reference_on_any_shape(backend, data):
    draw = data.draw
    group_size, groups = draw(sizes(16, 64, 256, most=150)) + 2, draw(st.integers(1, 4))
    call = rms_norm(
        *draw(st.lists(st.integers(1, 5), max_size=3)),
        groups * group_size,
        group_size=draw(st.sampled_from([0, group_size])),
        norm_before_gate=draw(st.booleans()),
        subtract_mean=draw(st.booleans()),
        without=draw(subsets("weight", "bias", "residual", "gate")),
    )
    check(backend, call, [draw(st.sampled_from(backend.dtypes))])


@on_each_implementation
def test_each_group_has_its_own_scale(backend):
    x = torch.tensor([1.0, -2, 3, -4])
    y = backend.run(Call(ops.rms_norm, {"x": torch.cat([x, 100 * x]), "group_size": 4}))["y"]
    assert_close(y, (x / math.sqrt(7.5)).repeat(2))


@pytest.mark.parametrize("norm_before_gate", [False, True])
@pytest.mark.parametrize("subtract_mean", [False, True])
def test_the_reference_is_torchs_norm(norm_before_gate, subtract_mean):
    call = rms_norm(
        3,
        12,
        group_size=4,
        eps=0.01,
        norm_before_gate=norm_before_gate,
        subtract_mean=subtract_mean,
    )
    x, weight, bias, residual, gate = (u.double() for u in call.inputs.values())
    before, after = (1, F.silu(gate)) if norm_before_gate else (F.silu(gate), 1)
    norm = F.layer_norm if subtract_mean else F.rms_norm
    y = norm(((x + residual) * before).view(3, 3, 4), [4], eps=0.01).view(3, 12)
    assert_close(call.expected["y"], (y * weight + bias) * after, 1e-12)
    assert torch.equal(call.expected["sum"], x + residual)
