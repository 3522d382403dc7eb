"""Graphs whose every axis is free, and checking them against onnxruntime's own kernels."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

from ssmrt.runtime import Session

OPSET = 21


class Tensor(str):
    """The name of a value, with the shape and type that it has for the example inputs."""

    def __new__(cls, name, shape, dtype):
        tensor = super().__new__(cls, name)
        tensor.shape, tensor.dtype = tuple(shape), np.dtype(dtype)
        return tensor

    @property
    def rank(self):
        return len(self.shape)


def onnx_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Net:
    """Methods named like nodes add one. Arrays and lists among their inputs become initializers."""

    def __init__(self, seed=0, dtype=np.float32, opset=OPSET):
        self.random, self.dtype, self.opset = np.random.default_rng(seed), np.dtype(dtype), opset
        self.nodes, self.constants, self.feeds, self.types = [], {}, {}, {}

    def input(self, *shape, values=None):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = self.normal(*shape) if values is None else np.asarray(values)
        return self._declare(name, self.feeds[name])

    def normal(self, *shape):
        return np.asarray(self.random.standard_normal(shape)).astype(self.dtype)

    def weight(self, *shape, fan_in=None):
        fan_in = fan_in or max(np.prod(shape[1:]), 1)
        return np.asarray(self.normal(*shape) / np.sqrt(fan_in)).astype(self.dtype)

    def number(self, value):
        return np.array(value, self.dtype)

    def constant(self, value):
        name = f"c{len(self.constants)}"
        value = np.asarray(value, np.int64 if isinstance(value, list | int) else None)
        self.constants[name] = numpy_helper.from_array(value, name)
        return self._declare(name, value)

    def linear(self, x, width):
        product = self.MatMul(x, self.weight(x.shape[-1], width, fan_in=x.shape[-1]))
        return self.Add(product, self.normal(width))

    def conv(self, x, channels, taps=1, group=1, **attributes):
        space = x.rank - 2
        weight = self.weight(channels, x.shape[1] // group, *[taps] * space)
        attributes.setdefault("pads", [taps // 2] * 2 * space)
        return self.Conv(x, weight, self.normal(channels), group=group, **attributes)

    def ours(self, op_type, like, *inputs, **attributes):
        """A node of ai.ssmrt, whose outputs are like these tensors."""
        node = self._node(op_type, inputs, len(like), domain="ai.ssmrt", **attributes)
        pairs = zip(node.output, like, strict=True)
        return [self._declare(name, np.empty(t.shape, t.dtype)) for name, t in pairs]

    def __getattr__(self, op_type):
        def add(*inputs, outputs=1, **attributes):
            node = self._node(op_type, inputs, outputs, **attributes)
            schema = onnx.defs.get_schema(op_type, self.opset)
            try:
                types = onnx.shape_inference.infer_node_outputs(
                    schema, node, self.types, {n: self.constants[n] for n in self._small(node)}
                )
            except Exception:
                self.nodes.pop()
                raise
            self.types |= types
            results = [self._tensor(name) for name in node.output]
            return results[0] if outputs == 1 else results

        return add

    def save(self, path, *outputs, has_ranks=True):
        def declare(name, rank=None):
            shape = None if rank is None else [None] * rank
            return helper.make_tensor_value_info(
                name, self.types[name].tensor_type.elem_type, shape
            )

        ours = [name for node in self.nodes if node.domain for name in node.output]
        graph = helper.make_graph(
            self.nodes,
            "net",
            [declare(name, x.ndim if has_ranks else None) for name, x in self.feeds.items()],
            [declare(name) for name in dict.fromkeys(outputs)],
            list(self.constants.values()),
            value_info=[declare(name) for name in ours if name not in outputs],
        )
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [helper.make_opsetid("ai.ssmrt", 1)] if ours else []
        onnx.save(helper.make_model(graph, ir_version=10, opset_imports=opsets), path)
        return path

    def _small(self, node):
        return [n for n in node.input if n in self.constants and self.constants[n].ByteSize() < 256]

    def _node(self, op_type, inputs, outputs, **attributes):
        names = [f"{op_type}{len(self.types)}_{part}" for part in range(outputs)]
        inputs = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(op_type, inputs, names, **attributes))
        return self.nodes[-1]

    def _declare(self, name, array):
        self.types[name] = helper.make_tensor_type_proto(onnx_type(array.dtype), array.shape)
        return self._tensor(name)

    def _tensor(self, name):
        described = self.types[name].tensor_type
        shape = [
            size.dim_value if size.HasField("dim_value") else -1 for size in described.shape.dim
        ]
        return Tensor(name, shape, helper.tensor_dtype_to_np_dtype(described.elem_type))


def open_module(path, device, **options):
    options = {"front_end": "module", "least_nodes": 1, **options}
    return Session(path, ",".join([device, *(f"{k}={v}" for k, v in options.items())]), 1)


def stock(path, feeds):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return ort.InferenceSession(path, options, ["CPUExecutionProvider"]).run(None, feeds)


def assert_same(actual, expected, tolerance=1e-4):
    for name, ours, theirs in zip(actual, actual.values(), expected, strict=True):
        assert (name, ours.dtype, ours.shape) == (name, theirs.dtype, theirs.shape)
        if theirs.dtype.kind in "iub":
            np.testing.assert_array_equal(ours, theirs, name)
            continue
        ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        size = max(np.abs(theirs[np.isfinite(theirs)]).max(initial=0), 1)
        np.testing.assert_allclose(ours, theirs, 0, tolerance * size, err_msg=name)


def check(net, outputs, path, device, tolerance=1e-4, reference=stock, **options):
    """Launches, captures and replays the graph. Returns what the provider made of it."""
    net.save(path, *outputs)
    expected = reference(path, net.feeds)
    with open_module(path, device, **options) as session:
        for _ in range(4):
            feeds = {name: array.copy() for name, array in net.feeds.items()}
            assert_same(session.run(feeds), expected, tolerance)
        return session._backend.compiled
