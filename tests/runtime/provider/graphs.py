"""Small graphs on one input `x` of (tokens, width), and running them on the provider."""

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

from ssmrt.runtime import Session

FP32, FP16, BF16 = (np.dtype(t) for t in (np.float32, np.float16, ml_dtypes.bfloat16))
FEW, MANY = 3, 37


def onnx_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    """Methods named like nodes add one. Arrays among their inputs become initializers."""

    def __init__(self, width=16, dtype=FP32, seed=0):
        self.dtype, self.random = dtype, np.random.default_rng(seed)
        self.nodes, self.constants, self.inputs = [], [], {}
        self.x = self.input("x", dtype, ["tokens", width])

    def input(self, name, dtype, shape):
        self.inputs[name] = np.dtype(dtype), shape
        return name

    def __getattr__(self, op_type):
        def add(*inputs, outputs=1, domain="", **attributes):
            names = [f"{op_type}{len(self.nodes)}_{part}" for part in range(outputs)]
            inputs = [v if isinstance(v, str) else self.constant(v) for v in inputs]
            self.nodes.append(helper.make_node(op_type, inputs, names, domain=domain, **attributes))
            return names[0] if outputs == 1 else names

        return add

    def constant(self, value):
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def weight(self, *shape, dtype=None):
        values = self.random.standard_normal(shape) / np.sqrt(shape[-1] if shape[1:] else 1)
        return np.asarray(values).astype(self.dtype if dtype is None else dtype)

    def linear(self, x, inputs, features, bias=False):
        biases = [self.weight(features)] if bias else []
        return self.Gemm(x, self.weight(features, inputs), *biases, transB=1)

    def upcast(self, x):
        return self.Cast(x, to=onnx_type(FP32))

    def split(self, x, *sizes):
        return self.Split(x, list(sizes), axis=-1, outputs=len(sizes))

    def silu(self, x):
        return self.Mul(x, self.Sigmoid(x))

    def norm(self, x, width, residual="", gate="", bias="", **attributes):
        inputs = x, self.weight(width, dtype=FP32), bias, residual, gate
        return self.RMSNorm(*inputs, domain="ai.ssmrt", outputs=2 if residual else 1, **attributes)

    def save(self, path, *outputs, dtype=None, shape=None, declared=None, **metadata):
        """`declared` has further outputs, each with its own type and shape."""

        def declare(name, dtype, shape):
            return helper.make_tensor_value_info(name, onnx_type(dtype), shape)

        graph = helper.make_graph(
            self.nodes,
            "graph",
            [declare(name, *described) for name, described in self.inputs.items()],
            [declare(name, dtype or self.dtype, shape) for name in outputs]
            + [declare(name, *described) for name, described in (declared or {}).items()],
            self.constants,
        )
        domains = {node.domain for node in self.nodes} | {""}
        opsets = [helper.make_opsetid(domain, 1 if domain else 21) for domain in domains]
        model = helper.make_model(graph, ir_version=10, opset_imports=opsets)
        helper.set_model_props(model, metadata)
        onnx.save(model, path)
        return path

    def feeds(self, tokens):
        dtype, shape = self.inputs["x"]
        values = np.random.default_rng(tokens).standard_normal([tokens, *shape[1:]])
        return {"x": values.astype(dtype)}


def run(path, device, feeds):
    with Session(path, device, 1) as session:
        return list(session.run(feeds).values())


def compiled(path, device):
    with Session(path, device, 1) as session:
        return session._backend.compiled


def assert_close(actual, expected, tolerance=2e-5):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape
        gap = ours.astype(np.float64) - theirs.astype(np.float64)
        assert np.linalg.norm(gap) <= tolerance * np.linalg.norm(theirs.astype(np.float64))
