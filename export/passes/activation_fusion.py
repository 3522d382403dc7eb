"""Move an activation into the `DepthwiseConv` or `DirectionalConv1d` before it."""

import onnx_ir as ir

from ssmrt.export.passes.activations import activation_of
from ssmrt.export.passes.editing import OUR, nodes_of, replace, set_attributes


def fuse_activations(model: ir.Model) -> None:
    for conv in nodes_of(model, OUR + "DepthwiseConv", OUR + "DirectionalConv1d"):
        activation, result = activation_of(conv.outputs[0])
        is_known = activation == "silu" or (
            activation != "none" and conv.op_type == "DepthwiseConv"
        )
        if is_known and conv.attributes.get_string("activation", "none") == "none":
            set_attributes(conv, activation=activation)
            replace(result, conv.outputs[0])
