"""Make zero padding at the start of time a state: in a stream, the steps before stand in for it.

This runs after the other passes, which fuse such padding into the convolutions that it serves.
"""

import re
from collections.abc import Collection

import onnx_ir as ir

from ssmrt.export.passes.editing import (
    OUR,
    insert,
    insert_constant,
    integers,
    kind,
    named_input,
    nodes_of,
    operand,
    replace,
    set_attributes,
    set_input,
    shape_of,
    source,
)

_CAUSAL_CONV = OUR + "CausalConv1d"
_LAST = 2**63 - 1


def expose_padding(model: ir.Model, time: Collection[str]) -> list[tuple[ir.Value, ir.Value]]:
    """Returns each state's past and present, which are yet to be made an input and an output.

    `time` has the symbols of the sizes that grow with a piece's length.
    """
    states = []
    for node in nodes_of(model, _CAUSAL_CONV, "Conv", OUR + "DepthwiseConv", "Pad"):
        sizes = enumerate(shape_of(source(node)))
        axis = next((i for i, size in sizes if {*re.findall(r"\w+", str(size))} & {*time}), None)
        if kind(node) == _CAUSAL_CONV:
            if axis == 1 and not named_input(node, "state"):
                present = node.outputs[1]
                set_input(node, "state", past := ir.Value(type=present.type, shape=present.shape))
                states.append((past, present))
        elif axis is not None and (reach := _take_padding(node, axis)):
            states.append(_prepend_past(node, axis, reach))
    return states


def _prepend_past(node: ir.Node, time: int, reach: int) -> tuple[ir.Value, ir.Value]:
    x = source(node)
    tail, joined = list(shape_of(x)), list(shape_of(x))
    tail[time], joined[time] = reach, ir.SymbolicDim(None)
    past = ir.Value(type=x.type, shape=ir.Shape(tail))
    seen = insert(node, "Concat", [past, x], {"axis": time}, shape=joined)
    bounds = [insert_constant(node, [n]) for n in (-reach, _LAST, time)]
    node.replace_input_with(0, seen)
    present = insert(node, "Slice", [seen, *bounds], shape=tail)
    if kind(node) == "Pad" and not any(integers(node.inputs[1]) or ()):
        seen.shape = node.outputs[0].shape
        replace(node.outputs[0], seen)
    return past, present


def _take_padding(node: ir.Node, axis: int) -> int:
    """Remove the padding at the start of `axis`, and return how long it was."""
    if kind(node) == "Pad":  # padding along time is a constant for every axis
        pads, place = ([] if operand(node, 3) else integers(node.inputs[1]) or []), axis
    else:
        pads = list(node.attributes.get_ints("pads", ()))
        place = axis - (1 if node.attributes.get_int("channels_last", 0) else 2)
    if not 0 <= place < len(pads) // 2 or pads[place] <= 0:
        return 0
    reach, pads[place] = pads[place], 0
    if kind(node) == "Pad":
        node.replace_input_with(1, insert_constant(node, pads))
    else:
        set_attributes(node, pads=pads)
    return reach
