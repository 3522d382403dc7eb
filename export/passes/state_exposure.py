"""Make the state of every scan and causal convolution an input and an output of the graph."""

import onnx_ir as ir

from ssmrt.custom_ops import OPS
from ssmrt.export.errors import ExportError
from ssmrt.export.passes.editing import (
    OUR,
    Size,
    constant,
    insert,
    insert_constant,
    kind,
    named_input,
    nodes_of,
    set_attributes,
    set_input,
    shape_of,
    source,
)
from ssmrt.export.passes.sizes import probe
from ssmrt.export.tracing.source_lines import at, node_line

_STATES = {OUR + name: op.states for name, op in OPS.items() if op.states and not op.is_paged}
_LAST = 2**63 - 1


def expose_state(model: ir.Model) -> None:
    """Add `past.<n>.<kind>` and `present.<n>.<kind>`, whose first axis is the input's batch."""
    graph, count = model.graph, 0
    for node in nodes_of(model, *_STATES, "Conv", OUR + "DepthwiseConv"):
        states = _carry_state(node) if kind(node) in _STATES else _carry_inputs(node)
        for name, ends in states.items():
            past, present = _batch_first(node, *ends, batch=shape_of(graph.inputs[0])[0])
            past.name, present.name = f"past.{count}.{name}", f"present.{count}.{name}"
            graph.inputs.append(past)
            graph.outputs.append(present)
        count += bool(states)
    if not count:
        raise ExportError(
            "the model has no scan and no causal convolution, so no state to stream with; "
            "export it without stream=True"
        )
    graph.sort()


def _batch_first(
    node: ir.Node, past: ir.Value, present: ir.Value, batch: Size
) -> tuple[ir.Value, ir.Value]:
    """A model may scan several rows of each item, one for each frequency say. They get an axis."""
    rows, *rest = shape_of(past)
    total, items = probe(rows), probe(batch)
    if total == items or not total or not items or total % items:
        return past, present
    fixed = [size for size in rest if isinstance(size, int)]
    outer = ir.Value(type=past.type, shape=ir.Shape([batch, total // items, *rest]))
    flat, split = (
        insert_constant(node, [-1, *fixed]),
        insert_constant(node, [-1, total // items, *fixed]),
    )
    past.replace_all_uses_with(insert(node, "Reshape", [outer, flat], shape=shape_of(past)))
    return outer, insert(node, "Reshape", [present, split], shape=shape_of(outer))


def _carry_state(node: ir.Node) -> dict[str, tuple[ir.Value, ir.Value]]:
    if node.attributes.get_int("reverse", 0):
        raise ExportError(
            f"the scan{at(node_line(node))} runs backwards, so it needs the whole input at once; "
            "export the model without stream=True"
        )
    states = {}
    for (name, label), present in zip(_STATES[kind(node)].items(), node.outputs[1:], strict=True):
        if named_input(node, name) or named_input(node, "offsets"):
            raise ExportError(
                f"the {node.op_type}{at(node_line(node))} has its own starting state or packed "
                "sequences, and a stream starts from zero; pass the state through forward() "
                "and export without stream=True"
            )
        past = ir.Value(type=present.type, shape=present.shape)
        set_input(node, name, past)
        states[label] = (past, present)
    return states


def _carry_inputs(conv: ir.Node) -> dict[str, tuple[ir.Value, ir.Value]]:
    """For any other 1-D convolution that is padded on the left alone: its last inputs pad it."""
    x, attributes = source(conv), conv.attributes
    weight, pads = constant(conv.inputs[1]), list(attributes.get_ints("pads", ()))
    if weight is None or len(pads) != 2 or attributes.get_ints("strides", [1])[0] != 1:
        return {}
    reach = (weight.shape[-1] - 1) * attributes.get_ints("dilations", [1])[0]
    if not reach or pads != [reach, 0]:
        return {}
    time = 1 if attributes.get_int("channels_last", 0) else 2
    tail, joined = list(shape_of(x)), list(shape_of(x))
    tail[time], joined[time] = reach, ir.SymbolicDim(None)
    past = ir.Value(type=x.type, shape=ir.Shape(tail))
    seen = insert(conv, "Concat", [past, x], {"axis": time}, shape=joined)
    bounds = [insert_constant(conv, [n]) for n in (-reach, _LAST, time)]
    conv.replace_input_with(0, seen)
    set_attributes(conv, pads=[0, 0])
    return {"conv": (past, insert(conv, "Slice", [seen, *bounds], shape=tail))}
