"""Make the graph of a whole signal compute the next few frames of it."""

import math
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import onnx_ir as ir
import sympy
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch.fx import Node

from ssmrt.custom_ops.onnx.builder.tensor import maximum, minimum, scalar
from ssmrt.export.analysis import time_ops
from ssmrt.export.analysis.axis_flow import FILLS, Along, is_tensor, takes_all
from ssmrt.export.analysis.calls import arguments, op_name
from ssmrt.export.streaming import layers
from ssmrt.export.streaming.context import Context
from ssmrt.export.streaming.editor import editing, typed
from ssmrt.export.streaming.recurrences import recurrence
from ssmrt.export.streaming.signal import Signal

_SIZED_RESHAPES = ("view", "view_copy", "_unsafe_view", "reshape")
_RULES: dict[type, Callable[[Context, Node, Any], Signal]] = {
    time_ops.Window: layers.window,
    time_ops.OverlapAdd: layers.overlap_add,
    time_ops.Shift: layers.shift,
    time_ops.Overwrite: layers.overwrite,
    time_ops.Interpolation: layers.interpolation,
    time_ops.Positions: layers.positions,
    time_ops.Recurrence: recurrence,
}


def run_on_frames(model: ir.Model, context: Context) -> None:
    """No pass may have run on `model`, as the rules find their nodes through PyTorch's graph."""
    causality = context.clock.causality
    context.input_shapes = [value.shape for value in model.graph.inputs]
    _forget_lengths(model.graph, {symbol.name for symbol in context.flow.scales})
    with editing(model):
        for node in causality.nodes:
            _rewrite(context, node)
        for index, node in enumerate(causality.outputs):
            if node in context.signals:
                model.graph.outputs[index] = _output(context, node, index)
    RemoveUnusedNodesPass()(model)


def _forget_lengths(graph: ir.Graph, symbols: set[str]) -> None:
    """The declared sizes along time are the whole signal's. The rules declare those of a run."""
    for node in graph.all_nodes():
        for value in node.outputs:
            if value.shape is not None:
                value.shape = ir.Shape(
                    [None if symbols & {*re.findall(r"\w+", str(n))} else n for n in value.shape]
                )


def _rewrite(context: Context, node: Node) -> None:
    flow, name = context.flow, op_name(node)
    op = flow.ops.get(node)
    if isinstance(op, time_ops.Excerpt):
        old = context.translation.values[node]
        context.redirect(old, layers.excerpt(context, node, op).value, list(old.uses()))
    elif op is not None:
        context.signals[node] = _RULES[type(op)](context, node, op)
    elif not isinstance(flow.flows[node], Along):
        if name in (*FILLS, "sym_size", "sym_numel"):
            _without_reading_shapes(context, node)
    elif node.op == "placeholder":
        context.signals[node] = context.result(node, 0, 0)
    elif name == "getitem":
        (results,) = node.all_input_nodes
        signal = context.signals[results]
        if results not in flow.ops:
            lo, hi = (n * flow.rate(node) // signal.rate for n in (signal.lo, signal.hi))
            signal = context.result(node, lo, hi)
        context.signals[node] = signal
    elif context.translation.is_alias(node) or (name == "slice" and takes_all(arguments(node))):
        context.signals[node] = context.signals[node.all_input_nodes[0]]
    else:
        context.signals[node] = _stepwise(context, node)


def _stepwise(context: Context, node: Node) -> Signal:
    """An op that keeps steps apart. It gets the same steps of each input, those that all have."""
    flow, rate = context.flow, context.flow.rate(node)
    inputs = {each: context.signals[each] for each in flow.signals(node)}
    varying = [signal for signal in inputs.values() if signal.run is not None]
    if varying:
        grid = math.gcd(rate, *(signal.rate for signal in varying))
        hi = Fraction(min(signal.hi * grid // signal.rate for signal in varying), grid)
    else:
        hi = Fraction(0 if flow.layout(node)[0].run is None else flow.ready(node), rate)
    lo = min(hi, Fraction(0))
    data = {
        each: context.steps(each, int(lo * signal.rate), int(hi * signal.rate)).data
        for each, signal in inputs.items()
    }
    result = context.signal(
        node,
        next(iter(data.values())) if data else context.traced(node),
        int(lo * rate),
        int(hi * rate),
    )
    if op_name(node) in _SIZED_RESHAPES and all(map(context.clock.can_measure, result.shape)):
        return result.reshaping(data[node.all_input_nodes[0]])
    if op_name(node) in FILLS:
        _without_reading_shapes(context, node, result.shape)
    context.feed(node, data, sympy.Rational(hi - lo))
    return result.holding(context.traced(node)) if is_tensor(node) else result


def _without_reading_shapes(
    context: Context, node: Node, shape: list[sympy.Expr] | None = None
) -> None:
    """A tensor of which only the shape is read may not exist in a stream, or not in that shape."""
    flow, clock = context.flow, context.clock
    models = [each for each in node.all_input_nodes if is_tensor(each)]
    if not models or (models[0].op == "placeholder" and shape is None):
        return
    if is_tensor(node):
        shape = context.shape(node) if shape is None else shape
        if all(map(clock.can_measure, shape)):
            stand_in = context.zeros(context.traced(models[0]).dtype, shape)
            context.translation.feed(node, {models[0]: stand_in.value})
    elif node in context.translation.values and clock.can_measure(flow.formulas.of(node)):
        old = context.translation.values[node]
        new = typed(scalar(clock.size(flow.formulas.of(node))), [])
        context.redirect(old, new.value, list(old.uses()))


def _output(context: Context, node: Node, index: int) -> ir.Value:
    """The steps that became final in this run."""
    clock, ready = context.clock, min(context.flow.ready(node), 0)
    signal = context.steps(node, ready, ready)
    if not clock.is_buffered:
        return signal.data.value
    start = clock.start(signal.rate, ready)
    stop = maximum(minimum(clock.fresh * signal.rate, clock.length(node) - start), 0)
    shape = clock.declared(signal.shape)
    shape[signal.axis] = f"ready_{index}" if index else "ready"
    return typed(signal.data.narrow(signal.axis, maximum(0 - start, 0), stop), shape).value
