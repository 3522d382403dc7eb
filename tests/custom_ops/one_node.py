"""An ONNX model that is one call, laid out as an export would be."""

import onnx_ir as ir
import torch

from ssmrt.custom_ops import DOMAIN, VERSION
from ssmrt.custom_ops.onnx import OPSET, attach_bodies
from tests.custom_ops.calls import STATES

ELEMENT_TYPES = {
    torch.float32: ir.DataType.FLOAT,
    torch.float16: ir.DataType.FLOAT16,
    torch.bfloat16: ir.DataType.BFLOAT16,
    torch.uint8: ir.DataType.UINT8,
    torch.int32: ir.DataType.INT32,
    torch.bool: ir.DataType.BOOL,
}


def fixed_axes(call, name):
    """The axes of an input whose size the model states, or None if the input is a weight."""
    tensor, op_type = call.inputs[name], call.op.op_type
    axes = range(tensor.dim())
    if name in call.op.row_axes:
        return axes[-call.op.row_axes_in(call.inputs)[name] :]
    if name in STATES:
        return axes[1:]
    if op_type == "DepthwiseConv" and name == "x":
        return [axes[-1 if call.attributes.get("channels_last") else 1]]
    if name in ("x", "residual", "router_logits"):
        return axes[-1:]
    return [] if op_type == "Attention" or tensor.dtype == torch.int32 else None


def bare_model(call):
    """The model without a function for its node."""
    values, fed = {}, []
    for name, tensor in call.inputs.items():
        fixed = fixed_axes(call, name)
        sizes = [n if fixed is None or a in fixed else None for a, n in enumerate(tensor.shape)]
        values[name] = ir.val(name, ELEMENT_TYPES[tensor.dtype], sizes)
        if fixed is None:
            values[name].const_value = ir.tensor(tensor.contiguous(), name=name)
        else:
            fed.append(values[name])
    outputs = [
        ir.val(f"new_{name}", ELEMENT_TYPES[blank.dtype], [None] * blank.dim())
        for name, blank in call.blank_outputs().items()
    ]
    inputs = [values.get(name) for name in call.op.inputs]
    while inputs[-1] is None:
        inputs.pop()
    attributes = {name: value for name, value in call.attributes.items() if value != ()}
    node = ir.node(call.op.op_type, inputs, attributes, domain=DOMAIN, outputs=outputs, name="op")
    graph = ir.Graph(
        fed,
        outputs,
        nodes=[node],
        initializers=[value for value in values.values() if value.const_value is not None],
        opset_imports={"": OPSET, DOMAIN: VERSION},
        name="one_node",
    )
    return ir.Model(graph, ir_version=10)


def portable_model(call, *, standard_only=False):
    model = bare_model(call)
    attach_bodies(model, standard_only=standard_only)
    return model
