"""Move between `CausalConv1d` and the `DepthwiseConv` that computes the same thing.

Only the general op can change its layout or run backwards, so the layout passes see that one.
The causal op has the faster kernel and carries state, so the file gets it wherever it fits.
One that looks ahead and not back becomes a `DirectionalConv1d`.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ssmrt.custom_ops.core.orders import REVERSED
from ssmrt.export.passes.editing import (
    OUR,
    Attribute,
    add_state_output,
    constant,
    has_shapes,
    insert,
    insert_constant,
    kind,
    nodes_of,
    operand,
    readers,
    replace,
    shape_of,
    source,
)


@dataclass(frozen=True)
class CausalFilter:
    """A convolution that looks back along one order of the tokens."""

    order: int
    weight: NDArray[Any]
    """(channels, width); the last tap meets the current token."""
    bias: NDArray[Any]
    activation: str


def causal_filter(node: ir.Node, *, last: bool = False) -> CausalFilter | None:
    """What `node` computes, if it is one. With `last`, its channels must be the last axis."""
    if kind(node) not in (OUR + "DepthwiseConv", OUR + "DirectionalConv1d") or not has_shapes(node):
        return None
    weight, attributes = constant(node.inputs[1]), node.attributes
    activation = attributes.get_string("activation", "none")
    if weight is None or weight.ndim != 2 or activation not in ("none", "silu"):
        return None
    channels, width = weight.shape
    bias = constant(node.inputs[2]) if operand(node, 2) else np.zeros(channels, np.float32)
    channels_last = attributes.get_int("channels_last", 0)
    is_last = node.op_type == "DirectionalConv1d" or channels_last
    if bias is None or (last and not is_last):
        return None
    if shape_of(source(node))[-1 if is_last else 1] != channels:
        return None
    if node.op_type == "DirectionalConv1d":
        return CausalFilter(attributes.get_ints("orders", [0])[0], weight, bias, activation)
    steps = [*attributes.get_ints("strides", ()), *attributes.get_ints("dilations", ())]
    pads = list(attributes.get_ints("pads", ()))
    if width == 1 or any(step != 1 for step in steps) or sorted(pads) != [0, width - 1]:
        return None
    if pads[0]:
        return CausalFilter(0, weight, bias, activation)
    return CausalFilter(REVERSED, np.flip(weight, 1), bias, activation)


def generalise_causal_convs(model: ir.Model) -> None:
    for node in nodes_of(model, OUR + "CausalConv1d"):
        weight, (y, state) = constant(node.inputs[1]), node.outputs
        if weight is None or any(node.inputs[3:]) or readers(state) != []:
            continue
        activation = node.attributes.get_string("activation", "none")
        attributes: dict[str, Attribute] = {
            "pads": [weight.shape[1] - 1, 0],
            "channels_last": 1,
            "activation": activation,
        }
        general = insert(node, OUR + "DepthwiseConv", node.inputs, attributes, shape=shape_of(y))
        replace(y, general)


def specialise_causal_convs(model: ir.Model) -> None:
    for node in nodes_of(model, OUR + "DepthwiseConv"):
        if (found := causal_filter(node, last=True)) is None:
            continue
        shape, attributes = shape_of(node.outputs[0]), {"activation": found.activation}
        if found.order == REVERSED:
            inputs = [source(node), insert_constant(node, found.weight), *node.inputs[2:]]
            options: dict[str, Attribute] = {**attributes, "orders": [REVERSED]}
            y = insert(node, OUR + "DirectionalConv1d", inputs, options, shape=shape)
        else:
            y = insert(node, OUR + "CausalConv1d", node.inputs, attributes, shape=shape)
            add_state_output(y, [shape[0], found.weight.shape[1] - 1, shape[-1]])
        replace(node.outputs[0], y)
