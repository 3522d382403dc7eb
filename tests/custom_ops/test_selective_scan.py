import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ssmrt import custom_ops as ops
from tests.custom_ops.backends import check, on_every_backend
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
from tests.custom_ops.calls import Call, assert_close
from tests.custom_ops.problems import selective_scan


def strong_decay():
    """Trained models have rates down to -3e5 and steps from 1e-9 to 3."""
    call = selective_scan(dense(1, 70), 32, 16, 1)
    return call.replace(A=-torch.logspace(-3, 5.5, 16).expand(32, 16), dt=call.inputs["dt"] * 4 + 5)


@on_every_backend
@cases(
    odd_sizes=lambda: selective_scan(dense(2, 37), 21, 5, 3),
    ones=lambda: selective_scan(dense(1, 1), 1, 1, 1),
    bare=lambda: selective_scan(dense(2, 65, "none"), without=("D", "z", "dt_bias")),
    step_given=lambda: selective_scan(packed(20, 1), dt_softplus=False),
    chunk_edges=lambda: selective_scan(packed(*CHUNK_EDGES), 32, 16, 1),
    reverse_dense=lambda: selective_scan(dense(2, 67), 48, 16, 1, reverse=True),
    reverse_packed=lambda: selective_scan(packed(1, 257, 0, 33, 2), 40, 16, 2, reverse=True),
    strong_decay=strong_decay,
    mamba_130m=lambda: selective_scan(dense(1, 70, "none"), 1536, 16, 1),
    mamba_130m_decode=lambda: selective_scan(packed(1, 1, 1), 1536, 16, 1),
    mamba_mixed=lambda: selective_scan(packed(1, 130, 0, 1, 64, 2), 128, 16, 1),
    vim=lambda: selective_scan(dense(2, 197, "none"), 96, 16, 1, reverse=True),
    vmamba=lambda: selective_scan(dense(2, 49, "none"), 4 * 24, 1, 4, without=("z",)),
    mambavision=lambda: selective_scan(dense(3, 49, "none"), 160, 8, 1, without=("z",)),
    state_64=lambda: selective_scan(dense(2, 40), 128, 64, 1),
    wide=lambda: selective_scan(packed(35, 1), 5, 300, 1),
    long=lambda: selective_scan(dense(1, 1100), 16, 16, 1),
)
def test_matches_the_reference(backend, call):
    check(backend, call)


@on_every_backend
@some_examples
@given(st.data())
def test_matches_the_reference_on_any_shape(backend, data):
    draw = data.draw
    groups = draw(st.integers(1, 4))
    call = selective_scan(
        draw(batches),
        channels=groups * draw(sizes(16, 32, 64, most=70)),
        d_state=draw(sizes(8, 16, 32, most=40)),
        groups=groups,
        dt_softplus=draw(st.booleans()),
        reverse=draw(st.booleans()),
        without=draw(subsets("D", "z", "dt_bias")),
    )
    check(backend, call, [draw(st.sampled_from(backend.dtypes))])


def recorded(shared):
    arrays = np.load(shared / "real/mamba130m_scan/layer0.npz")
    found = {name: torch.from_numpy(arrays[name]) for name in arrays}
    x, dt, z, B, C = (found[name].mT for name in ("u", "delta", "z", "B", "C"))
    arguments = {"x": x, "dt": dt, "z": z, "B": B[:, :, None], "C": C[:, :, None]}
    arguments |= {"A": found["A"], "D": found["D_skip"], "dt_softplus": False}
    return Call(ops.selective_scan, arguments), found["out_f64"].mT, found["last_state_f64"]


@on_every_backend
def test_matches_a_recording_of_mamba_130m(backend, shared):
    call, y, state = recorded(shared)
    results = backend.run(call)
    assert (results["y"] - y).abs().max() < 1e-5
    assert (results["state"] - state).abs().max() < 1e-5


def test_the_reference_matches_a_recording_of_mamba_130m(shared):
    call, y, state = recorded(shared)
    assert_close(call.expected["y"], y, 1e-9)
    assert_close(call.expected["state"], state, 1e-9)


@pytest.mark.parametrize("reverse", [False, True])
def test_the_reference_is_the_recurrence(reverse):
    call = selective_scan(dense(2, 9), 6, 4, 2, reverse=reverse)
    x, dt, A, B, C, D, z, dt_bias, S = (u.double().numpy() for u in call.inputs.values())
    y = np.empty_like(x)
    for b, t, i in list(np.ndindex(x.shape))[:: -1 if reverse else 1]:
        step = np.logaddexp(0, dt[b, t, i] + dt_bias[i])
        S[b, i] = np.exp(step * A[i]) * S[b, i] + step * x[b, t, i] * B[b, t, i // 3]
        y[b, t, i] = S[b, i] @ C[b, t, i // 3] + D[i] * x[b, t, i]
    assert_close(call.expected["y"], torch.from_numpy(y * z / (1 + np.exp(-z))), 1e-12)
    assert_close(call.expected["state"], torch.from_numpy(S), 1e-12)
