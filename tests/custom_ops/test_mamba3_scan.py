import numpy as np
import pytest
import torch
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
from tests.custom_ops.calls import FP32, Call, assert_close
from tests.custom_ops.problems import mamba3_scan

RECORDINGS = [f"siso_0{n}" for n in (0, 2, 4, 5, 6)] + [f"mimo_0{n}" for n in (0, 2, 6, 9)]


def strong_decay(*shape):
    """A few huge decays, each followed by slow ones that must stay exact."""
    call = mamba3_scan(dense(1, 100), *shape)
    A, dt = call.inputs["A"].clone(), call.inputs["dt"].clone()
    A[:, 3::37], dt[:, 3::37] = 3000, 2
    return call.replace(A=A, dt=dt)


def many_turns():
    """The angles pass 4000 radians, where a sum that is not wrapped drifts by about 3e-3."""
    call = mamba3_scan(dense(1, 1500), 1, 16, 16, 1, 1, 8)
    return call.replace(dt=call.inputs["dt"] + 3.5, angles=call.inputs["angles"] + 2)


@on_every_backend
@cases(
    odd_sizes=lambda: mamba3_scan(dense(2, 37), 6, 3, 7, 3, 1, 3),
    odd_sizes_mimo=lambda: mamba3_scan(packed(35, 1, 4), 4, 5, 11, 2, 3, 2, normed=True),
    ones=lambda: mamba3_scan(dense(1, 1), 1, 1, 2, 1, 1, 1),
    bare=lambda: mamba3_scan(dense(2, 65, "none"), without=("D", "z", "dt_bias")),
    no_rotation=lambda: mamba3_scan(packed(5, 18), pairs=0),
    softplus=lambda: mamba3_scan(packed(20, 1), decay="softplus", A_floor=0.05),
    decay_given=lambda: mamba3_scan(packed(20, 1), decay="none", angles_per_head=True),
    mimo_of_rank_1=lambda: mamba3_scan(packed(20, 1), mimo=True),
    rank_without_weights=lambda: mamba3_scan(packed(20, 1), rank=2, mimo=False),
    chunk_edges=lambda: mamba3_scan(packed(*CHUNK_EDGES[:12]), 2, 32, 64, 1, 1, 16),
    chunk_edges_mimo=lambda: mamba3_scan(packed(*CHUNK_EDGES[:7]), 2, 32, 64, 1, 4, 16),
    strong_decay=lambda: strong_decay(2, 64, 128, 1, 1, 32),
    siso=lambda: mamba3_scan(packed(1, 130, 0, 2), 4, 64, 128, 1, 1, 32),
    siso_decode=lambda: mamba3_scan(packed(1, 1, 1), 24, 64, 128, 1, 1, 32),
    siso_normed=lambda: mamba3_scan(packed(66, 1), 2, 64, 128, 1, 1, 64, normed=True, eps=0.1),
    mimo=lambda: mamba3_scan(packed(1, 70, 0, 2), 4, 64, 128, 1, 4, 32),
    mimo_decode=lambda: mamba3_scan(packed(1, 1, 1), 24, 64, 128, 1, 4, 32),
    mimo_normed=lambda: mamba3_scan(dense(2, 33), 4, 64, 128, 2, 2, 64, normed=True),
    wide=lambda: mamba3_scan(packed(19, 1), 1, 261, 300, 1, 9, 70, normed=True),
)
def test_matches_the_reference(backend, call):
    check(backend, call)


@on_every_backend
@cases(many_turns=many_turns)
def test_angles_stay_accurate_over_many_turns(backend, call):
    check(backend, call, [FP32], at_least=3e-4)  # pi in fp32 is off by 3e-8: 1e-4 over those turns


@on_every_backend
@some_examples
@given(st.data())
def test_matches_the_reference_on_any_shape(backend, data):
    draw = data.draw
    groups, d_state = draw(st.integers(1, 2)), draw(sizes(16, 64, 128, most=40))
    call = mamba3_scan(
        draw(batches),
        heads=groups * draw(st.integers(1, 3)),
        head_dim=draw(sizes(16, 32, 64, most=70)),
        d_state=d_state,
        groups=groups,
        rank=draw(st.sampled_from([1, 1, 2, 3, 4])),
        pairs=draw(st.sampled_from([d_state // 4, d_state // 2, d_state // 3])),
        mimo=draw(st.booleans()),
        angles_per_head=draw(st.booleans()),
        decay=draw(st.sampled_from(["heavy_tail", "softplus", "none"])),
        interleaved=draw(st.booleans()),
        without=draw(subsets("D", "z", "dt_bias", "mimo_x", "mimo_z", "mimo_o")),
    )
    check(backend, call, [draw(st.sampled_from(backend.dtypes))])


def recorded(shared, name):
    arrays = np.load(shared / f"real/mamba3_kernels/{name}.npz")
    found = {key.removeprefix("kw_"): torch.from_numpy(arrays[key]) for key in arrays}
    siso = name.startswith("siso")
    arguments = {"x": found["V"], "z": found["Z"], "D": found["D"], "angles": found["Angles"]}
    arguments |= {"dt": found["DT"].mT, "A": found["ADT"].mT, "trap": found["Trap"].mT}
    for ours, theirs in (("B", "K"), ("C", "Q")):
        m, bias = found[theirs], found[f"{theirs}_bias"]
        arguments |= {ours: m[:, :, None] if siso else m}
        arguments |= {f"{ours}_bias": bias[:, None] if siso else bias}
    for ours, theirs in (("x", "V"), ("z", "Z"), ("o", "Out")):
        arguments[f"mimo_{ours}"] = found.get(f"MIMO_{theirs}")
    return Call(ops.mamba3_scan, arguments | {"decay": "none", "interleaved": siso}), found["out"]


@on_each_implementation
@pytest.mark.parametrize("name", RECORDINGS)
def test_matches_recordings_of_the_official_kernels(backend, shared, name):
    call, y = recorded(shared, name)
    assert_close(backend.run(call)["y"], y, 1 / 32)  # they were made in bf16


@pytest.mark.parametrize("name", RECORDINGS)
def test_the_reference_matches_recordings_of_the_official_kernels(shared, name):
    call, y = recorded(shared, name)
    assert_close(call.expected["y"], y, 0.01)


@pytest.mark.parametrize("decay", ["heavy_tail", "softplus"])
@pytest.mark.parametrize("interleaved", [False, True])
def test_the_reference_is_the_recurrence(decay, interleaved):
    call = mamba3_scan(
        dense(1, 7),
        4,
        3,
        8,
        2,
        2,
        2,
        normed=True,
        decay=decay,
        A_floor=0.15,
        interleaved=interleaved,
    )
    given = {name: u.double().numpy() for name, u in call.inputs.items()}
    first, second = ([0, 2], [1, 3]) if interleaved else ([0, 1], [4, 5])

    def rotated(m, theta):
        turned = (m[:, first] + 1j * m[:, second]) * np.exp(1j * theta)
        m[:, first], m[:, second] = turned.real, turned.imag
        return m

    y = np.empty_like(given["x"])
    for h in range(4):
        theta, S = given["angle_state"][0, h], given["state"][0, h]
        mimo_x, mimo_z, mimo_o = (given[f"mimo_{part}"][h] for part in "xzo")
        U = (given["x_state"][0, h] * mimo_x).T @ given["k_state"][0, :, h]
        for t in range(7):
            x, z, dt, A, trap = (given[name][0, t, h] for name in ("x", "z", "dt", "A", "trap"))
            step, share = np.logaddexp(0, dt + given["dt_bias"][h]), 1 / (1 + np.exp(-trap))
            rate = np.logaddexp(0, A) if decay == "softplus" else 1 + A if A >= 0 else 1 / (1 - A)
            theta = theta + np.pi * np.tanh(given["angles"][0, t, 0]) * step
            k, q = (rotated(given[m][0, t, :, h // 2] + given[f"{m}_bias"][h], theta) for m in "BC")
            S = np.exp(-max(rate, 0.15) * step) * (S + (1 - share) * step * U)
            U = (x * mimo_x).T @ k
            S = S + share * step * U
            o = q @ S.T + given["D"][h] * x * mimo_x
            o *= given["norm_weight"][h] / np.sqrt((o**2).mean(-1, keepdims=True) + 1e-5)
            y[0, t, h] = (mimo_o * o * z * mimo_z / (1 + np.exp(-z * mimo_z))).sum(0)
        assert_close(call.expected["state"][0, h], torch.from_numpy(S), 1e-12)
    assert_close(call.expected["y"], torch.from_numpy(y), 1e-12)
