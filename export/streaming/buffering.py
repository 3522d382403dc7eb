"""The outside of a stream's graph: its states, its clock, and pieces of any length.

A buffered stream keeps the input's steps until they complete a frame. A piece that completes none
still computes one, since no op takes an empty input, and then leaves every state as it was. At the
signal's end, the last step is repeated until everything that was held back has come out.
"""

from collections.abc import Iterator, Sequence
from functools import reduce

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from ssmrt.custom_ops.onnx.builder.control_flow import require
from ssmrt.custom_ops.onnx.builder.tensor import (
    BOOL,
    INT64,
    Tensor,
    arange,
    concat,
    constant,
    elementwise,
    maximum,
    minimum,
    node,
    scalar,
    where,
)
from ssmrt.export.analysis.causality import StatelessError
from ssmrt.export.passes.editing import shape_of
from ssmrt.export.passes.size_guard import MESSAGE_START, SizeArithmetic, guard_sizes
from ssmrt.export.passes.state_exposure import expose_padding
from ssmrt.export.sizes.dimensions import Axis
from ssmrt.export.streaming.context import Context
from ssmrt.export.streaming.editor import choose, editing, tensor, typed
from ssmrt.export.streaming.states import States
from ssmrt.runtime.format.conditions import Condition, Expression, Operation, Size
from ssmrt.runtime.format.stream_end import END, End

_ELAPSED = "stream.elapsed"


def expose_state(model: ir.Model, context: Context) -> None:
    """Add the inputs `past.*` and the outputs `present.*`, after the model's own."""
    graph, clock = model.graph, context.clock
    count = len(clock.causality.outputs)
    found = [
        (kind, past, present)
        for (kind, past), present in zip(context.states, graph.outputs[count:], strict=True)
    ]
    found += [("conv", *ends) for ends in expose_padding(model, clock.symbols)]
    if not found and not clock.readings:
        raise StatelessError
    del graph.outputs[count:]
    for value in (*clock.readings.values(), *(past for _, past in context.states)):
        graph.inputs.remove(value)

    with editing(model):
        framed = {
            axis: _take_over(graph, axis, context)
            for axis in clock.causality.axes
            if clock.is_buffered
        }
        states = States(graph, clock.causality.axes)
        readings = _run_clock(graph, context, states, framed) if clock.readings else {}
        for name, value in clock.readings.items():
            value.replace_all_uses_with(typed(readings[name], [1]).value)
        for index, (kind, past, value) in enumerate(found):
            present = Tensor(value, tensor(past).dtype, tensor(past).shape)
            if clock.is_buffered:
                present = choose(scalar(readings["fresh"]) > 0, present, tensor(past))
            states.add(f"{index}.{kind}", past, present)
    RemoveUnusedNodesPass()(model)
    if not clock.is_buffered and clock.causality.has_standard_recurrence:
        guard_sizes(model, list(_not_empty(graph, clock.causality.axes)))


def guard_whole(model: ir.Model, time: Sequence[Axis], conditions: Sequence[Condition]) -> None:
    """Make the last run of a buffered stream fail if the whole signal breaks a condition."""
    graph = model.graph
    inputs, outputs = ({v.name or "": v for v in ends} for ends in (graph.inputs, graph.outputs))
    scales = {(graph.inputs[axis.input].name, axis.index): axis.scale for axis in time}
    with editing(model):
        total, end = tensor(outputs[f"present.{_ELAPSED}"]), tensor(outputs[END.present])
        lengths = {
            size: typed(total * scales[size.input, size.axis], [None, 1]).value
            for condition in conditions
            for size in condition.sizes
            if (size.input, size.axis) in scales
        }
        arithmetic, checked = SizeArithmetic(inputs, lengths), end
        for condition in conditions:
            holds = Tensor(arithmetic.value(condition.test), BOOL, end.shape)
            faults = (node("Not", holds) & (end > 0)).reshape(-1)
            checked = require(faults, checked, f"{MESSAGE_START}{condition} of the whole signal")
        graph.extend(arithmetic.nodes)
        graph.outputs[graph.outputs.index(end.value)] = typed(checked, shape_of(end.value)).value
        end.value.name, checked.value.name = f"{END.name}.{len(graph)}", END.present


def _not_empty(graph: ir.Graph, time: Sequence[Axis]) -> Iterator[Condition]:
    """On an empty input, onnxruntime's GRU aborts the process and a running sum loses its state."""
    for axis in time:
        piece = graph.inputs[axis.input]
        sizes: list[Expression] = [
            Size(piece.name or "", index, "the size")
            for index, size in enumerate(shape_of(piece))
            if not isinstance(size, int)
            and not (index == axis.index and axis.dimension.only_for_tracing)
        ]
        if sizes:
            product = reduce(lambda a, b: Operation("*", (a, b)), sizes)
            test = Operation(">", (product, 0))
            yield Condition("a piece that is not empty", "it has a recurrent layer", test)


def _take_over(graph: ir.Graph, axis: Axis, context: Context) -> ir.Value:
    """Put an input for a piece in the place of the one for whole frames, which is returned."""
    framed = graph.inputs[axis.input]
    piece = ir.Value(name=framed.name, type=framed.type, shape=context.input_shapes[axis.input])
    graph.inputs[axis.input] = piece
    return framed


def _run_clock(
    graph: ir.Graph, context: Context, states: States, framed: dict[Axis, ir.Value]
) -> dict[str, Tensor]:
    """Returns the clock's readings. Lengths are in units of the dimension of time."""
    clock, causality = context.clock, context.clock.causality
    frame, lead = causality.frame, causality.axes[0]
    length = _over(tensor(graph.inputs[lead.input]).measure(lead.index), lead.scale)
    if clock.is_buffered:
        ends = states.counter(END.name)
        states.present(ends)
        end = _shared(ends, "to end together")
        length = where(end.equals(End.BEFORE_PIECE), 0, length)
    elapsed = states.counter(_ELAPSED)
    states.present(elapsed + length)

    # onnxruntime's Min is wrong for int64 values past 2**31, which is 12 hours of audio.
    limit = clock.settled * frame
    phase = elementwise("Mod", elapsed, frame) + limit if frame > 1 else limit
    ages = where(elapsed < limit, elapsed, phase)
    if causality.reads_positions:
        before = _shared(elapsed, "to be at one position")
        uncounted = before - ages.take(constant(0, INT64))
        before, readings = before - uncounted, {"uncounted": _over(uncounted, frame)}
    else:
        before, readings = _shared(ages, "to be at one position"), {}
    if not clock.is_buffered:
        return readings | {"position": _over(before, frame)}

    def runnable(steps: Tensor) -> Tensor:
        frames = _over(steps, frame)
        return where(frames < causality.warm_up, 0, frames) if causality.warm_up > 1 else frames

    total, position = before + length, runnable(before)
    last = maximum(_over(total, frame) + causality.frames_to_flush, causality.warm_up)
    fresh = where(end > End.NOT_YET, last, runnable(total)) - position
    held, capacity = before - _times(position, frame), causality.warm_up * frame
    for axis, frames in framed.items():
        piece, shape = tensor(graph.inputs[axis.input]), list(shape_of(frames))
        shape[axis.index] = size = capacity * axis.scale
        past = ir.Value(type=frames.type, shape=ir.Shape(shape))
        seen = concat([tensor(past), piece], axis.index)
        places = arange(_times(maximum(fresh, 1), frame * axis.scale))
        places = minimum(
            places + (size - _times(held, axis.scale)), _times(length, axis.scale) + (size - 1)
        )
        taken = typed(seen.take(places, axis.index), shape_of(frames))
        frames.replace_all_uses_with(taken.value, replace_graph_outputs=True)
        states.add(f"stream.buffer{axis.input}", past, seen.narrow(axis.index, -size, None))
    return readings | {"position": position, "fresh": fresh, "total": total}


def _shared(counter: Tensor, rule: str) -> Tensor:
    """The value that all rows have."""
    first = counter.take(constant(0, INT64))
    differs = node("Not", counter.equals(first)).reshape(-1)
    return require(differs, first, f"{MESSAGE_START}the rows of a batch {rule}")


def _times(x: Tensor, factor: int) -> Tensor:
    return x if factor == 1 else x * factor


def _over(x: Tensor, divisor: int) -> Tensor:
    return x if divisor == 1 else x // divisor
