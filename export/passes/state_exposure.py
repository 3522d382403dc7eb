"""Make whatever looks back along time take its past as an input, and give its present back.

That is the state of each scan, and the last steps of whatever is padded at the start: in a stream,
they stand in the place of the padding.
"""

import re
from collections.abc import Collection

import onnx_ir as ir

from ssmrt.custom_ops import OPS
from ssmrt.export.errors import ExportError
from ssmrt.export.passes.editing import (
    OUR,
    Size,
    insert,
    insert_constant,
    integers,
    kind,
    named_input,
    nodes_of,
    operand,
    set_attributes,
    set_input,
    shape_of,
    source,
)
from ssmrt.export.passes.sizes import ratio
from ssmrt.export.tracing.source_lines import at, node_line

_STATES = {OUR + op.op_type: op.states for op in OPS.values() if op.states and not op.is_paged}
_LAST = 2**63 - 1

Ends = dict[str, tuple[ir.Value, ir.Value]]
"""The past and the present of a node's states, by their kinds."""


def expose_state(model: ir.Model, time: Collection[str]) -> None:
    """Add `past.<n>.<kind>` and `present.<n>.<kind>`, whose first axis is the input's batch.

    `time` has the symbols of the sizes that grow with a piece's length.
    """
    graph, count = model.graph, 0
    for node in nodes_of(model, *_STATES, "Conv", OUR + "DepthwiseConv", "Pad"):
        sizes = enumerate(shape_of(source(node)))
        axis = next((i for i, size in sizes if {*re.findall(r"\w+", str(size))} & {*time}), None)
        if axis is None:
            continue
        states = _carry_state(node, axis) if kind(node) in _STATES else _carry_padding(node, axis)
        for name, ends in states.items():
            past, present = _batch_first(node, *ends, batch=shape_of(graph.inputs[0])[0])
            past.name, present.name = f"past.{count}.{name}", f"present.{count}.{name}"
            graph.inputs.append(past)
            graph.outputs.append(present)
        count += bool(states)
    graph.sort()


def _batch_first(
    node: ir.Node, past: ir.Value, present: ir.Value, batch: Size
) -> tuple[ir.Value, ir.Value]:
    """A model may scan several rows of each item, one for each frequency say. They get an axis."""
    rows, *rest = shape_of(past)
    per_item = ratio(rows, batch)
    if per_item == 1:
        return past, present
    fixed = [size for size in rest if isinstance(size, int)]
    if per_item is None or len(fixed) < len(rest):
        raise ExportError(
            f"the state of the {node.op_type}{at(node_line(node))} has the shape {past.shape}, "
            "which is not a fixed size for each item of the batch; put the batch first there, "
            "and leave only the batch and time in dynamic_shapes"
        )
    outer = ir.Value(type=past.type, shape=ir.Shape([batch, per_item, *rest]))
    flat, split = insert_constant(node, [-1, *fixed]), insert_constant(node, [-1, per_item, *fixed])
    past.replace_all_uses_with(insert(node, "Reshape", [outer, flat], shape=shape_of(past)))
    return outer, insert(node, "Reshape", [present, split], shape=shape_of(outer))


def _carry_state(node: ir.Node, time: int) -> Ends:
    if time != 1:  # it runs along another axis, such as frequency, anew at each step
        return {}
    states = {}
    for (name, label), present in zip(_STATES[kind(node)].items(), node.outputs[1:], strict=True):
        if named_input(node, name):
            raise ExportError(
                f"the {node.op_type}{at(node_line(node))} has its own starting state, and a stream "
                "starts from zero; pass the state through forward() and export without stream=True"
            )
        past = ir.Value(type=present.type, shape=present.shape)
        set_input(node, name, past)
        states[label] = (past, present)
    return states


def _carry_padding(node: ir.Node, time: int) -> Ends:
    reach = _take_padding(node, time)
    if not reach:
        return {}
    x = source(node)
    tail, joined = list(shape_of(x)), list(shape_of(x))
    tail[time], joined[time] = reach, ir.SymbolicDim(None)
    past = ir.Value(type=x.type, shape=ir.Shape(tail))
    seen = insert(node, "Concat", [past, x], {"axis": time}, shape=joined)
    bounds = [insert_constant(node, [n]) for n in (-reach, _LAST, time)]
    node.replace_input_with(0, seen)
    return {"conv": (past, insert(node, "Slice", [seen, *bounds], shape=tail))}


def _take_padding(node: ir.Node, axis: int) -> int:
    """Remove the padding at the start of `axis`, and return how long it was."""
    if kind(node) == "Pad":
        pads, place = integers(node.inputs[1]), axis
        if pads is None or operand(node, 3):
            raise ExportError(
                f"the padding{at(node_line(node))} depends on a free size, so a stream cannot "
                "carry it; leave only the batch and time in dynamic_shapes"
            )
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
