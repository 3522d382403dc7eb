"""Each rule against the unfused program, and both against onnxruntime's nodes one by one."""

import math

import numpy as np
import pytest

from ssmrt.runtime import DeviceError, Session
from tests.runtime.provider.graphs import (
    BF16,
    FEW,
    FP16,
    FP32,
    MANY,
    Graph,
    assert_close,
    compiled,
    onnx_type,
    run,
)


def project(g, x=None, features=16, bias=True):
    return g.linear(x or g.x, 16, features, bias)


def gate_second_half(g):
    up, gate = g.split(project(g, features=26), 13, 13)
    return [g.Mul(up, g.Gelu(gate))]


def norm_with_residual(g):
    y, total = g.norm(g.x, 16, residual=g.Relu(g.x))
    return [project(g, y), total]


def sum_read_by_the_projection(g):
    y, total = g.norm(g.x, 16, residual=g.x)
    return [g.Add(project(g, y), total)]


def shared_weight(g):
    weight = g.constant(g.weight(16, 16))
    first, second = g.Gemm(g.x, weight, transB=1), project(g, bias=False)
    return [g.Gemm(g.Add(first, second), weight, transB=1)]


MATCHES = {
    "silu": ("activations", lambda g: [g.silu(g.x)]),
    "relu2": ("activations", lambda g: [g.Mul(u := g.Relu(g.x), u)]),
    "three_in_a_row": ("chains", lambda g: [g.Add(g.x, g.Mul(g.Gelu(g.x), np.float32(0.3)))]),
    "into_a_concat": ("chains", lambda g: [g.Concat(g.x, g.Relu(g.x), axis=1)]),
    "qkv": ("siblings", lambda g: [g.norm(project(g), 16, gate=g.Add(project(g), project(g)))]),
    "transposed": ("siblings", lambda g: [g.Add(*(g.MatMul(g.x, g.weight(16, 8)) for _ in "ab"))]),
    "product_into_a_concat": ("stores", lambda g: [g.Concat(g.x, project(g), axis=1)]),
    "gate_up": ("gates", lambda g: [g.Mul(g.silu(project(g)), project(g))]),
    "up_gate": ("gates", gate_second_half),
    "activation": ("epilogues", lambda g: [g.Relu(project(g))]),
    "residual": ("epilogues", lambda g: [g.Add(g.x, project(g))]),
    "norm": ("norms", lambda g: [project(g, g.norm(g.x, 16, eps=0.5))]),
    "norm_with_residual": ("norms", norm_with_residual),
    "gated_norm": ("norms", lambda g: [project(g, g.norm(g.x, 16, gate=g.Relu(g.x)))]),
}

NEAR_MISSES = {
    "sigmoid_of_another": ("activations", lambda g: [g.Mul(g.Relu(g.x), g.Sigmoid(g.x))]),
    "two_functions": ("chains", lambda g: [g.Sigmoid(g.Relu(g.x))]),
    "function_after_a_sum": ("chains", lambda g: [g.Relu(g.Add(g.x, g.x))]),
    "also_an_output": ("chains", lambda g: [u := g.Relu(g.x), g.Add(u, g.x)]),
    "shared_weight": ("siblings", shared_weight),
    "one_bias": ("siblings", lambda g: [g.Add(project(g), project(g, bias=False))]),
    "part_of_a_product": ("epilogues", lambda g: [g.Relu(g.split(project(g), 9, 7)[0])]),
    "layer_norm": ("norms", lambda g: [project(g, g.norm(g.x, 16, subtract_mean=1))]),
    "norm_with_bias": ("norms", lambda g: [project(g, g.norm(g.x, 16, bias=g.weight(16)))]),
    "groups": ("norms", lambda g: [project(g, g.norm(g.x, 16, group_size=4))]),
    "gate_last": ("norms", lambda g: [project(g, g.norm(g.x, 16, gate=g.x, norm_before_gate=1))]),
    "sum_read_early": ("norms", sum_read_by_the_projection),
}


def assert_agrees_with_cpu(graph, path, *devices):
    for tokens in (FEW, MANY):
        expected = run(path, "cpu", graph.feeds(tokens))
        for device in devices:
            assert_close(run(path, device, graph.feeds(tokens)), expected)


@pytest.mark.parametrize("case", MATCHES)
def test_a_rule_saves_steps_and_keeps_the_result(case, device, tmp_path):
    (rule, build), graph = MATCHES[case], Graph()
    path = graph.save(tmp_path / "g.onnx", *build(graph))
    fused, without, unfused = (
        compiled(path, device + option).few_tokens
        for option in ("", f",without={rule}", ",without=all")
    )
    assert rule in fused.fusions and rule not in without.fusions and not unfused.fusions
    assert sum(fused.steps.values()) < sum(unfused.steps.values())
    assert_agrees_with_cpu(graph, path, device, f"{device},without={rule}", f"{device},without=all")


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_a_rule_leaves_what_only_resembles_its_pattern(case, device, tmp_path):
    (rule, build), graph = NEAR_MISSES[case], Graph()
    path = graph.save(tmp_path / "g.onnx", *build(graph))
    assert rule not in compiled(path, device).few_tokens.fusions
    assert_agrees_with_cpu(graph, path, device)


@pytest.mark.parametrize("tokens", [FEW, MANY])
def test_logits_are_not_rounded_to_16_bits_on_their_way_to_fp32(tokens, device, tmp_path):
    graph = Graph(dtype=BF16)
    weight, feeds = graph.weight(40, 16), graph.feeds(tokens)
    logits = graph.Cast(graph.Gemm(graph.x, weight, transB=1), to=onnx_type(FP32))
    path = graph.save(tmp_path / "g.onnx", logits, dtype=FP32)
    assert_close(run(path, device, feeds), [feeds["x"].astype(float) @ weight.astype(float).T])


def sigmoid(u):
    return 1 / (1 + np.exp(-u))


FUNCTIONS = [  # as nodes, and in float64
    (lambda g, u: g.Sigmoid(u), sigmoid),
    (lambda g, u: g.silu(u), lambda u: u * sigmoid(u)),
    (lambda g, u: g.Relu(u), lambda u: np.maximum(u, 0)),
    (lambda g, u: g.Mul(r := g.Relu(u), r), lambda u: np.maximum(u, 0) ** 2),
    (lambda g, u: g.Gelu(u), lambda u: u / 2 * (1 + np.vectorize(math.erf)(u / math.sqrt(2)))),
    (
        lambda g, u: g.Gelu(u, approximate="tanh"),
        lambda u: u / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (u + 0.044715 * u**3))),
    ),
]


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(FP32, 1e-5), (FP16, 4e-3), (BF16, 3e-2)], ids=str
)
@pytest.mark.parametrize("width", [40, 1099])
@pytest.mark.parametrize("few_tokens", [0, 100])
def test_gated_layers_are_numpys_fused_or_not(
    dtype, tolerance, width, few_tokens, device, tmp_path
):
    """For each function: norm, a gated layer, a second layer and a residual."""
    g, hidden = Graph(width, dtype), 24
    shapes = [(hidden, width), (hidden,), (hidden, width), (hidden,), (width, hidden)]
    layers = [[g.weight(*shape) for shape in shapes] for _ in FUNCTIONS]
    outputs = []
    for (nodes, _), (gate, gate_bias, up, up_bias, down) in zip(FUNCTIONS, layers, strict=True):
        u = g.RMSNorm(g.x, "", "", "", g.x, domain="ai.ssmrt")
        gated = g.Mul(
            nodes(g, g.Gemm(u, gate, gate_bias, transB=1)), g.Gemm(u, up, up_bias, transB=1)
        )
        outputs.append(g.Add(g.x, g.Gemm(gated, down, transB=1)))
    path = g.save(tmp_path / "g.onnx", *outputs)

    with Session(path, f"{device},few_tokens={few_tokens}", 2) as session:
        assert session._backend.compiled.few_tokens.steps == {"Linear": 2 * len(FUNCTIONS)}
        for tokens in (1, 3, 7, 20, 70):
            x = g.feeds(tokens)["x"].astype(float)
            u = x * x * sigmoid(x)
            u /= np.sqrt(np.mean(u * u, -1, keepdims=True) + 1e-5)
            expected = []
            for (_, function), weights in zip(FUNCTIONS, layers, strict=True):
                gate, gate_bias, up, up_bias, down = (w.astype(float) for w in weights)
                expected.append(
                    x + function(u @ gate.T + gate_bias) * (u @ up.T + up_bias) @ down.T
                )
            assert_close(session.run(g.feeds(tokens)).values(), expected, tolerance)


def random_graph(seed):
    """Values are read by any number of later nodes, so lifetimes and patterns overlap freely."""
    g = Graph(seed=seed)
    values = [g.x]

    def pick():
        return values[-min(g.random.geometric(0.6), len(values))]

    def twice(combine):
        x = pick()
        return [combine(project(g, x), project(g, x))]

    layers = [
        lambda: [project(g, pick(), bias=g.random.random() < 0.5)],
        lambda: g.split(project(g, pick(), 32), 16, 16),
        lambda: twice(lambda a, b: g.Mul(g.silu(a), b)),
        lambda: [g.silu(pick())],
        lambda: [g.Gelu(pick())],
        lambda: [g.Mul(pick(), np.float32(0.7))],
        lambda: [g.Add(pick(), pick())],
        lambda: [g.Mul(g.Sigmoid(pick()), pick())],
        lambda: [g.Slice(g.Concat(pick(), pick(), axis=1), [8], [24], [1])],
        lambda: [g.norm(pick(), 16, gate=pick())],
        lambda: g.norm(pick(), 16, residual=pick())[::-1],
    ]
    for choice in g.random.integers(len(layers), size=14):
        values += layers[choice]()
    return g, list(dict.fromkeys([values[-1], values[-2], values[len(values) // 2]]))


def test_random_graphs_give_what_onnxruntime_gives(device, tmp_path):
    matched = set()
    for seed in range(25):
        graph, outputs = random_graph(seed)
        path = graph.save(tmp_path / "g.onnx", *outputs)
        assert_agrees_with_cpu(graph, path, device)
        matched |= compiled(path, device).few_tokens.fusions.keys()
    assert matched == {rule for rule, _ in MATCHES.values()}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (",without=norms+speed", "no fusion rule 'speed'; .* activations chains"),
        (",few_tokens=many", "few_tokens must be from 0 to 1024, not 'many'"),
        (",fast=1", "no option 'fast'"),
        (",replay", "name=value"),
        (":99", "no device .*; use .*host"),
    ],
)
def test_a_bad_option_is_named(options, message, device, tmp_path):
    graph = Graph()
    with pytest.raises(DeviceError, match=message):
        Session(graph.save(tmp_path / "g.onnx", graph.Relu(graph.x)), device + options)
