import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from ssmrt import custom_ops as ops
from tests.custom_ops.backends import check, on_each_implementation, on_every_backend
from tests.custom_ops.batches import (
    CHUNK_EDGES,
    batches,
    cases,
    dense,
    packed,
    sizes,
    some_examples,
    subsets,
)
from tests.custom_ops.calls import FP16, FP32, Call, assert_close
from tests.custom_ops.problems import ssd_scan


def strong_decay(*shape):
    """A few huge steps, each followed by slow decays that must stay exact."""
    call = ssd_scan(dense(1, 150), *shape)
    dt = call.inputs["dt"].clone()
    dt[:, 3::37] = 40
    A = -torch.logspace(-2, 2.5, dt.shape[-1])
    return call.replace(dt=dt, A=A, x=call.inputs["x"] / F.softplus(dt).clamp(min=1)[..., None])


@on_every_backend
@cases(
    odd_sizes=lambda: ssd_scan(dense(2, 37), 6, 3, 5, 3),
    ones=lambda: ssd_scan(dense(1, 1), 1, 1, 1, 1),
    bare=lambda: ssd_scan(dense(2, 65, "none"), without=("D", "z", "dt_bias")),
    D_per_channel=lambda: ssd_scan(packed(9, 70), 2, 64, 64, 1, D_per_channel=True),
    step_given=lambda: ssd_scan(packed(20, 1), dt_softplus=False),
    step_limited=lambda: ssd_scan(packed(70, 1), 2, 64, 128, 1, dt_min=0.03, dt_max=0.2),
    chunk_edges=lambda: ssd_scan(packed(*CHUNK_EDGES), 2, 32, 64, 1),
    reverse_dense=lambda: ssd_scan(dense(2, 70), 2, 16, 16, 1, reverse=True),
    reverse_packed=lambda: ssd_scan(packed(1, 400, 0, 5, 2), 1, 64, 64, 1, reverse=True),
    dense_256=lambda: ssd_scan(dense(2, 256), 2, 16, 16, 2),
    strong_decay=lambda: strong_decay(4, 5, 7, 1),
    strong_decay_published=lambda: strong_decay(3, 64, 128, 1),
    mamba2_130m=lambda: ssd_scan(dense(1, 130, "none"), 24, 64, 128, 1, without=("z",)),
    mamba2_130m_decode=lambda: ssd_scan(packed(1, 1, 1), 24, 64, 128, 1, without=("z",)),
    mamba2_mixed=lambda: ssd_scan(packed(1, 257, 0, 1, 64, 2), 3, 64, 128, 1),
    granite=lambda: ssd_scan(packed(129, 1), 4, 32, 128, 1, without=("z",)),
    falcon_h1=lambda: ssd_scan(packed(67, 1), 2, 128, 256, 1),
    nemotron_h=lambda: ssd_scan(packed(1, 66), 8, 80, 128, 4, without=("z",)),
    zamba2=lambda: ssd_scan(dense(2, 70), 4, 64, 64, 2),
    wide=lambda: ssd_scan(packed(35, 1), 1, 261, 300, 1),
    long=lambda: ssd_scan(dense(1, 1100), 1, 64, 128, 1),
)
def test_matches_the_reference(backend, call):
    check(backend, call)


@on_every_backend
@some_examples
@given(st.data())
def test_matches_the_reference_on_any_shape(backend, data):
    draw = data.draw
    groups = draw(st.integers(1, 3))
    call = ssd_scan(
        draw(batches),
        heads=groups * draw(st.integers(1, 3)),
        head_dim=draw(sizes(16, 32, 64, most=70)),
        d_state=draw(sizes(16, 64, 128, most=40)),
        groups=groups,
        D_per_channel=draw(st.booleans()),
        dt_softplus=draw(st.booleans()),
        dt_max=draw(st.sampled_from([math.inf, 0.1])),
        without=draw(subsets("D", "z", "dt_bias")),
    )
    check(backend, call, [draw(st.sampled_from(backend.dtypes))])


@on_each_implementation
@pytest.mark.parametrize("length", [1, 2])
@pytest.mark.parametrize(
    ("limit", "steps"),
    [((0.0, math.inf), (math.log1p(math.exp(-12)), math.log1p(math.exp(5)))), ((0.01, 0.05),) * 2],
)
def test_the_step_is_biased_then_softplussed_then_limited(backend, length, limit, steps):
    ones = torch.ones(1, length, 2, 1)
    call = Call(
        ops.ssd_scan,
        {"x": ones, "A": torch.zeros(2), "B": ones, "C": ones, "dt_min": limit[0]}
        | {"dt": torch.tensor([-13.0, 4.0]).expand(1, length, 2), "dt_bias": torch.ones(2)}
        | {"dt_max": limit[1]},
    )
    assert backend.run(call)["y"][0, 0].flatten().tolist() == pytest.approx(steps, rel=1e-5)


@on_each_implementation
def test_a_slow_decay_survives_thousands_of_single_steps_in_fp16(backend):
    whole = ssd_scan(dense(1, 4096, "none"), 1, 16, 16, 1, without=("D", "z", "dt_bias"))
    whole = whole.replace(dt=torch.ones(1, 4096, 1), dt_softplus=False)
    whole = whole.replace(A=torch.tensor([math.log(0.9999)])).to(FP16)
    x, B, C = (whole.inputs[name].split(1, dim=1) for name in "xBC")
    step = whole.replace(x=x[0], B=B[0], C=C[0], dt=whole.inputs["dt"][:, :1])
    step = step.replace(state=torch.zeros(1, 1, 16, 16))
    with backend.bound(step, in_place=True) as (launch, inputs, outputs):
        for token in zip(x, B, C, strict=True):
            for name, values in zip("xBC", token, strict=True):
                inputs[name].copy_(values)
            launch()
    state = outputs["state"].result("state")
    assert state.dtype == FP32
    assert_close(state, whole.expected["state"], 2**-10)


def test_the_reference_is_the_recurrence():
    call = ssd_scan(dense(2, 9), 4, 3, 5, 2, dt_min=0.02, dt_max=0.3)
    x, dt, A, B, C, D, z, dt_bias, S = (u.double().numpy() for u in call.inputs.values())
    y = np.empty_like(x)
    for b, t, h in np.ndindex(dt.shape):
        step = np.clip(np.logaddexp(0, dt[b, t, h] + dt_bias[h]), 0.02, 0.3)
        S[b, h] = np.exp(step * A[h]) * S[b, h] + step * np.outer(x[b, t, h], B[b, t, h // 2])
        y[b, t, h] = S[b, h] @ C[b, t, h // 2] + D[h] * x[b, t, h]
    assert_close(call.expected["y"], torch.from_numpy(y * z / (1 + np.exp(-z))), 1e-12)
    assert_close(call.expected["state"], torch.from_numpy(S), 1e-12)
