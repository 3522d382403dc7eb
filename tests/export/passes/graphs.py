"""Small graphs written as text, and proof in stock onnxruntime that a pass kept their meaning."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnx_ir.passes.common import NameFixPass

from ssmrt.custom_ops.onnx import attach_bodies

HEADER = '<ir_version: 10, opset_import: ["" : 20, "ai.ssmrt" : 1]>\n'
SIZES = {"s0": 2, "s1": 7}
FLIP = {"minus": [-1], "first": [-(2**63)]}


def random(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def parse(text, **constants):
    proto = onnx.parser.parse_model(HEADER + text)
    proto.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()
    )
    return ir.from_proto(onnx.shape_inference.infer_shapes(proto, data_prop=True))


def session(model):
    model = ir.from_proto(ir.to_proto(model))
    attach_bodies(model)
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return ort.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])


def run(model):
    feeds = {
        value.name: random(*(SIZES.get(str(size), size) for size in value.shape)) + index / 8
        for index, value in enumerate(model.graph.inputs)
    }
    return session(model).run(None, feeds)


def rewritten(model, *passes):
    """Run the passes, check that no output changed, and count the ops that are left."""
    before = run(model)
    for rewrite in passes:
        rewrite(model)
    NameFixPass()(model)
    for actual, expected in zip(run(model), before, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)
    return Counter(node.op_type for node in model.graph if node.op_type != "Constant")


def only(model, op_type):
    (node,) = (node for node in model.graph if node.op_type == op_type)
    return node


SCAN = "y, state = ai.ssmrt.SelectiveScan<dt_softplus={}>(x, dt, A, B, B, D)"
SCAN_TYPES = "float[s0,s1,4] y, float[s0,4,3] state"
SCAN_WEIGHTS = {"A": -np.abs(random(4, 3)), "D": random(4)}
