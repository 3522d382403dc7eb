"""Standard nodes against onnxruntime's own kernels, and the reasons for leaving a graph."""

import numpy as np
import pytest

from ssmrt.runtime import DeviceError, InputError, Session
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

END = np.iinfo(np.int64).max

TAKEN = {
    "gemm": lambda g: [g.linear(g.x, 16, 21, bias=True)],
    "gemm_by_inputs": lambda g: [g.Gemm(g.x, g.weight(16, 5), g.weight(1, 5))],
    "gemm_onto_tokens": lambda g: [g.Gemm(g.x, g.weight(16, 16), g.x)],
    "matmul": lambda g: [g.MatMul(g.x, g.weight(16, 7))],
    "matmul_of_a_view": lambda g: [g.MatMul(g.split(g.x, 3, 13)[1], g.weight(13, 7))],
    "functions": lambda g: [g.Relu(g.x), g.Sigmoid(g.x), g.Gelu(g.x)],
    "gelu_tanh": lambda g: [g.Gelu(g.Mul(g.x, np.float32(3)), approximate="tanh")],
    "constants_on_either_side": lambda g: [g.Add(g.weight(16), g.Mul(g.weight(1, 1), g.x))],
    "equal_split": lambda g: g.Split(g.x, axis=1, num_outputs=3, outputs=3),
    "slices": lambda g: [g.Slice(g.x, [-5], [END], [-1]), g.Slice(g.x, [2], [-3], [1], [1])],
    "split_of_heads": lambda g: g.Split(g.Reshape(g.x, [-1, 4, 4]), [1, 3], axis=1, outputs=2),
    "reshape_that_infers": lambda g: [g.Reshape(g.Relu(g.x), [0, 2, -1])],
    "concat": lambda g: [g.Concat(g.Relu(g.x), g.split(g.x, 9, 7)[1], g.x, axis=-1)],
    "output_twice": lambda g: [y := g.Relu(g.x), g.Identity(y)],
    "norm_of_strided_heads": lambda g: [g.norm(g.Reshape(g.split(g.x, 4, 12)[1], [-1, 3, 4]), 4)],
    "strided_residual": lambda g: g.norm(g.Relu(half := g.split(g.x, 8, 8)[1]), 8, residual=half),
}


@pytest.mark.parametrize("name", TAKEN)
def test_nodes_give_what_onnxruntime_gives(name, device, tmp_path):
    graph = Graph()
    path = graph.save(tmp_path / "g.onnx", *TAKEN[name](graph))
    for tokens in (FEW, MANY):
        feeds = graph.feeds(tokens)
        assert_close(run(path, device, feeds), run(path, "cpu", feeds))


def test_no_tokens_give_no_rows(device, tmp_path):
    graph = Graph()
    path = graph.save(tmp_path / "g.onnx", graph.Relu(graph.linear(graph.norm(graph.x, 16), 16, 5)))
    assert run(path, device, graph.feeds(0))[0].shape == (0, 5)


def test_splits_and_reshapes_cost_no_step(device, tmp_path):
    graph = Graph()
    x, gate = graph.split(graph.x, 8, 8)
    x = graph.Reshape(graph.Reshape(x, [-1, 2, 4]), [-1, 8])
    path = graph.save(tmp_path / "g.onnx", graph.norm(x, 8, gate=gate))
    assert compiled(path, device).many_tokens.steps == {"RMSNorm": 1}


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=str)
def test_casts_are_numpys_on_every_value_and_tie(dtype, device, tmp_path):
    def cast(values, to):
        graph = Graph(256, values.dtype)
        path = graph.save(tmp_path / "g.onnx", graph.Cast(graph.x, to=onnx_type(to)), dtype=to)
        return run(path, device, {"x": values.reshape(-1, 256)})[0].ravel().astype(np.float64)

    with np.errstate(all="ignore"):
        every = np.arange(2**16, dtype=np.uint16).view(dtype)
        wide = every.astype(FP32)
        every[np.abs(wide) < 2e-38] = wide[np.abs(wide) < 2e-38] = 0  # fp32 denormals are flushed
        np.testing.assert_array_equal(cast(every, FP32), wide)
        ties = ((wide.astype(np.float64) + np.roll(wide, -1)) / 2).astype(FP32)
        ties[np.abs(ties) < 2e-38] = 0
        for values in (ties, ties * np.float32(1.00001), wide * np.float32(1.0003)):
            np.testing.assert_array_equal(cast(values, dtype), values.astype(dtype).astype(FP32))


@pytest.mark.parametrize("dtype", [FP32, FP16, BF16], ids=str)
@pytest.mark.parametrize(("inputs", "features"), [(2568, 24), (1027, 13)])
@pytest.mark.parametrize("tokens", [1, 4, 7, 70])
def test_a_projection_is_numpys(dtype, inputs, features, tokens, device, tmp_path):
    graph = Graph(inputs, dtype)
    weight, bias = graph.weight(features, inputs), graph.weight(features)
    path = graph.save(tmp_path / "g.onnx", graph.Gemm(graph.x, weight, bias, transB=1))
    feeds = graph.feeds(tokens)
    expected = feeds["x"].astype(float) @ weight.astype(float).T + bias.astype(float)
    tolerance = {FP32: 1e-6, FP16: 1e-3, BF16: 8e-3}[dtype]
    assert_close(run(path, f"{device},few_tokens=8", feeds), [expected], tolerance)


@pytest.mark.parametrize("bad", [-1, 9, 2**32])
def test_a_lookup_checks_its_indices(bad, device, tmp_path):
    graph = Graph()
    table, ids = graph.weight(9, 4), graph.input("ids", np.int64, ["ids"])
    path = graph.save(tmp_path / "g.onnx", graph.Gather(table, ids), graph.Gather(graph.x, ids))
    feeds = graph.feeds(9)
    with Session(path, device) as session:
        with pytest.raises(InputError, match=f"ids holds {bad}"):
            session.run(feeds | {"ids": [1, bad]})
        found = session.run(feeds | {"ids": [8, 0, 8]}).values()
    assert_close(found, [table[[8, 0, 8]], feeds["x"][[8, 0, 8]]], 0)


def convolve(g, state, packed=True):
    offsets = [g.input("offsets", np.int32, ["edges"])] if packed else []
    return g.CausalConv1d(g.x, g.weight(16, 4), "", state, *offsets, domain="ai.ssmrt", outputs=2)


def pool(g):
    return g.input("pool", FP32, ["slots", 3, 16])


REFUSED = {
    "Softmax node .* no kernel for": lambda g: [g.Softmax(g.x)],
    "Gelu node .* domain com.microsoft": lambda g: [g.Gelu(g.x, domain="com.microsoft")],
    "Reshape node .* does not keep the first axis": lambda g: [g.Reshape(g.x, [-1, 8])],
    "axis other than the second": lambda g: g.Split(g.x, axis=0, num_outputs=2, outputs=2),
    "step other than 1": lambda g: [g.Slice(g.x, [0], [END], [1], [2])],
    "broadcasts along": lambda g: [g.Mul(g.x, g.split(g.x, 1, 15)[0])],
    "factor other than 1": lambda g: [g.Gemm(g.x, g.weight(16, 4), alpha=2.0)],
    "needs a constant matrix": lambda g: [g.MatMul(g.x, g.input("w", FP32, [16, 4]))],
    "counted by different inputs": lambda g: [g.Add(g.x, g.input("y", FP32, ["other", 16]))],
    "input 'y' has a free axis": lambda g: [g.Relu(g.input("y", FP32, ["batch", "length"]))],
    "dense batch": lambda g: convolve(g, pool(g), packed=False),
    "state that is not an input": lambda g: convolve(g, g.Relu(pool(g))),
    "pool 'pool' is read twice": lambda g: [*convolve(g, pool(g)), g.Relu("pool")],
    "result is not an output": lambda g: convolve(g, pool(g))[:1],
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_graph_that_is_not_taken_is_an_error_with_the_reason(reason, device, tmp_path):
    graph = Graph()
    path = graph.save(tmp_path / "g.onnx", *REFUSED[reason](graph))
    with pytest.raises(DeviceError, match=f"cannot take the graph, as .*{reason}"):
        Session(path, f"{device},front_end=language")
