"""The functions that `attach_bodies` adds, as parts of a file."""

from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from onnx_ir.passes.common import InlinePass
from onnxruntime.capi.onnxruntime_pybind11_state import Fail
from packaging.version import Version

from ssmrt.custom_ops import DOMAIN, OPS
from ssmrt.custom_ops.onnx import OPSET, attach_bodies
from ssmrt.runtime.native.library import library_path
from tests.custom_ops import problems
from tests.custom_ops.backends import PORTABLE, check
from tests.custom_ops.batches import cases, dense, packed
from tests.custom_ops.calls import BF16, FP16, FP32, TOLERANCES, assert_close
from tests.custom_ops.one_node import bare_model, portable_model

CALLS = {
    "ssd_scan": lambda: problems.ssd_scan(packed(70, 1)),
    "ssd_scan_dense": lambda: problems.ssd_scan(dense(2, 70, "none"), without=("D",)),
    "selective_scan": lambda: problems.selective_scan(packed(9, 1)),
    "selective_scan_dense": lambda: problems.selective_scan(dense(2, 9, "none"), reverse=True),
    "directional_scan": lambda: problems.directional_scan((2, 3, 4)),
    "directional_conv1d": lambda: problems.directional_conv1d((2, 9)),
    "mamba3_scan": lambda: problems.mamba3_scan(packed(9, 1)),
    "mamba3_scan_dense": lambda: problems.mamba3_scan(dense(2, 40), rank=2, normed=True),
    "gated_delta_rule": lambda: problems.gated_delta_rule(packed(70, 1)),
    "gated_delta_rule_dense": lambda: problems.gated_delta_rule(dense(2, 40), per_channel=True),
    "causal_conv1d": lambda: problems.causal_conv1d(packed(9, 1)),
    "causal_conv1d_dense": lambda: problems.causal_conv1d(dense(2, 9)),
    "rms_norm": lambda: problems.rms_norm(3, 12, group_size=4),
    "attention": lambda: problems.attention(packed(9, 1), causal=True),
    "attention_dense": lambda: problems.attention(dense(2, 9), mask_shape=(2, 1, 9, 9), window=3),
    "cached_attention": lambda: problems.cached_attention([(5, 9), (3, 1)]),
    "moe": lambda: problems.moe((9,), groups=2),
    "quantized_linear": lambda: problems.quantized_linear((2, 3)),
    "quantized_embedding": lambda: problems.quantized_embedding((2, 3), bits=4),
    "quantized_moe": lambda: problems.quantized_moe((9,), bits=4),
    "depthwise_conv": lambda: problems.depthwise_conv(4, (9,), (3,), channels_last=True),
}


# docs/backends.md says which of these each back end lacks. Look a new one up before adding it.
STANDARD_OPS = {
    "Abs", "Add", "And", "Cast", "Clip", "Concat", "Constant", "Conv", "Cos", "CumSum",
    "DequantizeLinear", "Div", "Equal", "Erf", "Exp", "Expand", "Flatten", "Floor", "Gather",
    "GatherElements", "GatherND", "Gemm", "Greater", "GreaterOrEqual", "HardSwish", "Identity",
    "If", "IsNaN", "Less", "Log", "Loop", "MatMul", "Max", "Min", "Mod", "Mul", "Pad", "Range",
    "ReduceMean", "ReduceSum", "Relu", "Reshape", "ScatterElements", "ScatterND", "Shape",
    "Sigmoid", "Sin", "Slice", "Softmax", "Softplus", "Sqrt", "Squeeze", "Sub", "Tanh", "TopK",
    "Transpose", "Unsqueeze", "Where",
}  # fmt: skip
# onnxruntime folds BitwiseXor, so no provider sees it.
FOR_MATMUL_N_BITS = {"BitwiseXor", "MatMulNBits", "Split"}


def rounding(call):
    """MatMulNBits rounds its inputs as our kernels do. Only `quantized_linear`'s lose nothing."""
    return 3e-2 if call.op.op_type == "QuantizedMoE" else 0


def test_every_op_is_covered():
    assert {make().op.op_type for make in CALLS.values()} == OPS.keys()


def inlined_model(call):
    model = portable_model(call, standard_only=True)
    InlinePass()(model)
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    assert not model.functions
    assert all(node.domain == "" for node in model.graph.all_nodes())
    return model


def sizeless_model(call):
    """Nothing is known of the inputs but their ranks, and a depthwise convolution's channels."""
    model = bare_model(call)
    if call.op.op_type != "DepthwiseConv":
        for value in model.graph.inputs:
            value.shape = ir.Shape([None] * len(value.shape))
    attach_bodies(model)
    return model


@cases(**CALLS)
def test_the_file_passes_the_checker(call):
    for dtype in (FP32, FP16, BF16):
        for standard_only, others in ((True, set()), (False, FOR_MATMUL_N_BITS)):
            model = portable_model(call.to(dtype), standard_only=standard_only)
            onnx.checker.check_model(ir.to_proto(model), full_check=True)
            (function,) = model.functions.values()
            assert {node.op_type for node in function.all_nodes()} <= STANDARD_OPS | others


@cases(**CALLS)
def test_no_body_takes_a_view_of_a_size_or_of_a_cast_index(call):
    """On a GPU these cross between providers, and onnxruntime then frees a view too early."""
    (function,) = portable_model(call).functions.values()
    for node in function.all_nodes():
        if node.op_type in ("Flatten", "Reshape", "Squeeze", "Unsqueeze"):
            source = node.inputs[0].producer()
            assert not source or source.op_type != "Shape"
            assert not source or source.attributes.get_int("to") != ir.DataType.INT64


@cases(**CALLS)
def test_the_inlined_file_runs(call):
    check(replace(PORTABLE, model=inlined_model), call, [FP32])


@pytest.mark.cuda
@cases(**CALLS)
def test_the_body_runs_on_onnxruntimes_cuda_provider(call):
    for name, got in replace(PORTABLE, device="cuda").run(call).items():
        assert_close(got, call.expected[name], rounding(call) or TOLERANCES[FP32], name=name)


@cases(**CALLS)
def test_a_body_needs_no_fixed_sizes(call):
    check(replace(PORTABLE, model=sizeless_model), call, [FP32], at_least=rounding(call))


@cases(**CALLS)
def test_the_library_takes_the_node_over(call, tmp_path):
    options = ort.SessionOptions()
    options.register_custom_ops_library(library_path())
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "planned.onnx")
    model = ir.to_proto(portable_model(call)).SerializeToString()
    ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    (node,) = onnx.load(tmp_path / "planned.onnx").graph.node
    assert (node.domain, node.op_type) == (DOMAIN, call.op.op_type)


@pytest.mark.parametrize("name", ["ssd_scan_dense", "selective_scan_dense", "attention_dense"])
def test_a_body_does_not_depend_on_the_length_of_the_example(name):
    call = CALLS[name]().replace(mask=None)
    overloads = set()
    for length in (1, 16, 1024):
        model = bare_model(call)
        for value in model.graph.inputs:
            value.shape = ir.Shape([1, length, *value.shape[2:]])
        attach_bodies(model)
        overloads |= model.functions.keys()
    assert len(overloads) == 1


def norms():
    """Three norms in two variants, of which one is in a subgraph and one in another function."""
    text = f"""
        <ir_version: 9, opset_import: ["": {OPSET}, "{DOMAIN}": 1, "local": 1]>
        norms (float[n, 4] x, bool flag) => (float[n, 4] y) <float[n, 4] a> {{
            a = {DOMAIN}.RMSNorm <eps = 1.0> (x)
            y = If (flag) <
                then_branch = yes () => (float[n, 4] b) {{ b = {DOMAIN}.RMSNorm <eps = 1.0> (a) }},
                else_branch = no () => (float[n, 4] c) {{ c = local.Norm (a) }}
            >
        }}
        <domain: "local", opset_import: ["": {OPSET}, "{DOMAIN}": 1]>
        Norm (u) => (v) {{ v = {DOMAIN}.RMSNorm <eps = 3.0> (u) }}
    """
    return ir.from_onnx_text(text)


@pytest.mark.skipif(Version(ort.__version__) < Version("1.27"), reason="it ignores overloads")
def test_nodes_of_one_variant_share_a_function_wherever_they_are():
    model = norms()
    attach_bodies(model)
    attach_bodies(model)
    assert len({node.overload for node in model.graph.all_nodes() if node.domain == DOMAIN}) == 2
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    session = ort.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])
    for flag, eps in ((True, 1), (False, 3)):
        (y,) = session.run(None, {"x": np.ones((1, 4), np.float32), "flag": np.array(flag)})
        np.testing.assert_allclose(y, 0.5**0.5 / (0.5 + eps) ** 0.5, rtol=1e-6)


def test_a_runtime_that_ignores_overloads_fails_instead_of_mixing_them_up():
    model = norms()
    attach_bodies(model)
    last = list(model.functions.values())[-1]
    for node in model.graph.all_nodes():
        node.overload = last.overload if node.domain == DOMAIN else ""
    proto = ir.to_proto(model).SerializeToString()
    with pytest.raises(Fail, match=r"needs onnxruntime 1\.27 or later"):
        ort.InferenceSession(proto, providers=["CPUExecutionProvider"])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda model: setattr(model.graph.inputs[0], "shape", None), "input x .* no rank"),
        (lambda model: setattr(model.graph[0], "op_type", "Norm"), "has no op 'Norm'"),
        (lambda model: model.graph[0].attributes.add(ir.AttrInt64("axis", 1)), "attribute 'axis'"),
        (lambda model: model.opset_imports.update({"": 17}), "opset 18 or later"),
    ],
)
def test_a_node_that_can_have_no_body_is_refused(spoil, message):
    model = norms()
    InlinePass()(model)
    spoil(model)
    with pytest.raises(ValueError, match=message):
        attach_bodies(model)
