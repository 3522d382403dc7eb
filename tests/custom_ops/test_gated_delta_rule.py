import math

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.custom_ops.backends import (
    EAGER_CUDA,
    check,
    on,
    on_each_host,
    on_each_implementation,
    on_every_backend,
)
from tests.custom_ops.batches import (
    CHUNK_EDGES,
    batches,
    cases,
    dense,
    packed,
    sizes,
    some_examples,
)
from tests.custom_ops.calls import BF16, FP32, TOLERANCES, assert_close
from tests.custom_ops.one_node import ELEMENT_TYPES
from tests.custom_ops.problems import gated_delta_rule


def repeated_key(beta, **options):
    """One key through whole chunks, with no decay: the worst case for the triangular system."""
    call = gated_delta_rule(dense(1, 130), 2, 1, 32, 16, raw=False, **options)
    k, g = call.inputs["k"], call.inputs["g"]
    same = k[:, :1].expand_as(k).contiguous()
    return call.replace(k=same, g=torch.zeros_like(g), beta=torch.full((1, 130, 2), beta))


def unbounded_gates(**options):
    """Gates that forget everything, each followed by slow decays that must stay exact."""
    call = gated_delta_rule(dense(1, 150), 2, 2, 24, 20, raw=False, **options)
    g = call.inputs["g"].clone()
    g[:, 3::37] *= 1e5
    g[:, 70:90, ..., 0] = -60
    g[:, 100, ..., -1] = -math.inf
    return call.replace(g=g)


def zero_keys():
    """The norm's factor is then 1000, which must not take large values out of fp16's range."""
    call = gated_delta_rule(dense(1, 100), 2, 2, 32, 32)
    k = call.inputs["k"].clone()
    k[:, ::3] = 0
    return call.replace(k=k, v=300 * call.inputs["v"])


HARD_CASES = {
    "repeated_key": lambda: repeated_key(0.95),
    "repeated_key_reflected": lambda: repeated_key(1.9),
    "repeated_key_kda": lambda: repeated_key(0.95, per_channel=True),
    "unbounded_gates": unbounded_gates,
    "unbounded_gates_kda": lambda: unbounded_gates(per_channel=True),
    "odd_sizes": lambda: gated_delta_rule(dense(2, 37), 6, 3, 5, 3, beta_scale=2.0),
    "odd_sizes_kda": lambda: gated_delta_rule(dense(2, 67), 4, 2, 19, 6, per_channel=True),
    "as_given": lambda: gated_delta_rule(dense(2, 20), raw=False, normalize=False, scale=0.7),
    "olmo_hybrid": lambda: gated_delta_rule(dense(1, 70), 2, 2, 96, 192, beta_scale=2.0),
}


@on_every_backend
@cases(
    **{name: case for name, case in HARD_CASES.items() if "reflected" not in name},
    ones=lambda: gated_delta_rule(dense(1, 1), 1, 1, 1, 1),
    bare=lambda: gated_delta_rule(dense(2, 33, "none"), without=("dt_bias",)),
    chunk_edges=lambda: gated_delta_rule(packed(*CHUNK_EDGES[:9]), 2, 1, 32, 16),
    qwen3_5_mixed=lambda: gated_delta_rule(packed(1, 67, 0, 1, 7, 2), 2, 1, 128, 128),
    qwen3_5_decode=lambda: gated_delta_rule(packed(1, 1, 1), 4, 4, 128, 128),
    kimi_linear=lambda: gated_delta_rule(packed(35, 1), 2, 2, 128, 128, per_channel=True),
    wide=lambda: gated_delta_rule(packed(19, 1), 1, 1, 300, 261),
)
def test_matches_the_reference(backend, call):
    check(backend, call)


@on_every_backend
def test_a_repeated_key_with_beta_near_two(backend):
    """The recurrence multiplies an error by 1 / (2 - beta), such as an operand's rounding."""
    call = HARD_CASES["repeated_key_reflected"]()
    for dtype in backend.dtypes:
        is_rounded = backend.device == "cuda" and dtype != FP32
        check(backend, call, [dtype], at_least=3 * TOLERANCES[dtype] * is_rounded)


@on_every_backend
@some_examples
@given(st.data())
def test_matches_the_reference_on_any_shape(backend, data):
    draw = data.draw
    key_heads = draw(st.integers(1, 3))
    call = gated_delta_rule(
        draw(batches),
        heads=key_heads * draw(st.integers(1, 3)),
        key_heads=key_heads,
        key_dim=draw(sizes(16, 64, most=40)),
        value_dim=draw(sizes(16, 64, most=70)),
        per_channel=draw(st.booleans()),
        raw=draw(st.booleans()),
        normalize=draw(st.booleans()),
    )
    check(backend, call, [draw(st.sampled_from(backend.dtypes))])


@cases(**HARD_CASES)
def test_the_plain_chunked_path_matches_the_reference(call, monkeypatch):
    monkeypatch.setattr("ssmrt.custom_ops.core.native.has_kernels_for", lambda _: False)
    for name, got in call.named(call.op(**call.inputs, **call.attributes)).items():
        assert_close(got, call.expected[name], name=name)


@on(EAGER_CUDA)
@cases(
    many_chunks=lambda: gated_delta_rule(dense(2, 700), 4, 2, 128, 128),
    no_decay=lambda: gated_delta_rule(dense(1, 600), 2, 2, 64, 72, A=torch.zeros(2)),
    mixed=lambda: gated_delta_rule(packed(1, 300, 0, 64, 1, 129, 2, 65), 3, 3, 96, 192),
    zero_keys=zero_keys,
    pooled=lambda: gated_delta_rule(packed(900, 130), 2, 1, 64, 64, beta_scale=2.0),
)
def test_tensor_core_kernels_match_the_reference(backend, call):
    assert any("chunked_sm80" in way for way, _ in backend.runs(call.to(BF16)))
    check(backend, call)


@on_each_host
def test_nan_in_one_sequence_does_not_reach_its_neighbours(backend):
    call = gated_delta_rule(packed(70, 70, 70), 2, 2, 32, 32).to(BF16)
    poisoned = {name: call.inputs[name].clone() for name in ("q", "k", "v", "g", "beta")}
    for rows in poisoned.values():
        rows[70:140] = math.nan
    check(backend, call.replace(**poisoned), [BF16])


@cases(**HARD_CASES)
def test_the_reference_is_the_recurrence(call):
    """In the papers' form: S = (I - beta k k^T) diag(decay) S + beta k v^T, on a K x V state."""
    given, options = {n: x.double().numpy() for n, x in call.inputs.items()}, call.attributes
    q, k, v, g, beta = (given[name] for name in ("q", "k", "v", "g", "beta"))
    S, y, size = given["state"].swapaxes(-1, -2), np.empty_like(v), k.shape[-1]
    for b, t, h in np.ndindex(beta.shape):
        query, key = (u[b, t, h * k.shape[2] // v.shape[2]] for u in (q, k))
        if options.get("normalize", True):
            query, key = (u / math.sqrt(u @ u + 1e-6) for u in (query, key))
        gate, rate = g[b, t, h], beta[b, t, h]
        if "A" in given:
            gate = given["A"][h] * np.logaddexp(0, gate + given["dt_bias"][h])
            rate = options.get("beta_scale", 1) / (1 + math.exp(-rate))
        transition = (np.eye(size) - rate * np.outer(key, key)) * np.exp(gate)
        S[b, h] = transition @ S[b, h] + rate * np.outer(key, v[b, t, h])
        y[b, t, h] = options.get("scale", size**-0.5) * query @ S[b, h]
    assert_close(call.expected["y"], torch.from_numpy(y), 1e-12)
    assert_close(call.expected["state"], torch.from_numpy(S).mT, 1e-12)


@on_each_implementation
@pytest.mark.parametrize("per_channel", [False, True])
def test_matches_onnxruntimes_gated_delta_net(backend, per_channel):
    pytest.importorskip("onnxruntime", "1.32", reason="its GatedDeltaNet for CPUs is recent")
    call = gated_delta_rule(packed(70, 1, 9, state="rows"), 4, 2, 96, 192, per_channel=per_channel)
    given = call.inputs | {"A_log": (-call.inputs["A"]).log()}
    names = ("q", "k", "v", "offsets", "g", "beta", "state", "A_log", "dt_bias")
    inputs = [ir.val(n, ELEMENT_TYPES[given[n].dtype], list(given[n].shape)) for n in names]
    outputs = [ir.val(name, ELEMENT_TYPES[FP32]) for name in ("y", "new_state")]
    options = {"gate_activation": "softplus", "beta_activation": "sigmoid", "qk_l2_norm": 1}
    node = ir.node("GatedDeltaNet", inputs, options, domain="com.microsoft", outputs=outputs)
    opsets = {"": 20, "com.microsoft": 1}
    graph = ir.Graph(inputs, outputs, nodes=[node], opset_imports=opsets, name="peer")
    model = ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString()
    session = ort.InferenceSession(model, providers=["CPUExecutionProvider"])
    expected = session.run(None, {name: given[name].numpy() for name in names})
    for (name, got), theirs in zip(backend.run(call).items(), expected, strict=True):
        assert_close(got, torch.from_numpy(theirs), name=name)
