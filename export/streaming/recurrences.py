"""The streaming rule of the ops that carry a state from step to step."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir
import sympy
from torch.fx import Node

from ssmrt.custom_ops import DOMAIN, OPS
from ssmrt.custom_ops.onnx.builder.tensor import Tensor, arange, maximum, minimum
from ssmrt.export.analysis.calls import arguments, op_name, value_of
from ssmrt.export.analysis.time_ops import Recurrence
from ssmrt.export.passes.editing import operand
from ssmrt.export.streaming.context import Context
from ssmrt.export.streaming.editor import choose, typed
from ssmrt.export.streaming.signal import Signal, clipped


@dataclass(frozen=True)
class _Slot:
    """Where an ONNX node takes a state and gives it back."""

    node: ir.Node
    kind: str
    input: int
    output: int
    dtype: ir.DataType
    shape: list[sympy.Expr]


def recurrence(context: Context, node: Node, op: Recurrence) -> Signal:
    """The op sees only steps that exist, since any others would enter its state."""
    clock, inputs = context.clock, context.flow.signals(node)
    ready, rate = context.flow.ready(node), context.flow.rate(node)
    seen = {x: context.steps(x, ready, ready) for x in inputs}
    context.remembered.append(inputs[0])
    like = seen[inputs[0]]
    if not clock.is_buffered and not ready:
        data = {x: signal.data for x, signal in seen.items()}
        return context.result(node, 0, 0, _run(context, node, op, data, like.axis, None))

    start, size = clock.start(rate, ready), clock.size(like.shape[like.axis])
    first, stop = clipped(0 - start, 0, size - 1), clock.fresh * rate
    if clock.is_buffered:
        stop = minimum(stop, clock.length(node) - start)
    has_steps, stop = stop > first, maximum(stop, first + 1)  # no op takes an empty input

    def existing(shape: list[sympy.Expr]) -> list[int | str]:
        declared = clock.declared(shape)
        declared[like.axis] = f"steps_of_{node.name}"
        return declared

    data = {
        x: typed(signal.data.narrow(like.axis, first, stop), existing(signal.shape))
        for x, signal in seen.items()
    }
    y = _run(context, node, op, data, like.axis, has_steps)
    typed(y, existing(context.shape(node)))
    places = clipped(arange(size) - first, 0, stop - first - 1)
    return context.result(node, ready, ready, y.take(places, like.axis))


def _run(
    context: Context,
    node: Node,
    op: Recurrence,
    data: dict[Node, Tensor],
    axis: int,
    has_steps: Tensor | None,
) -> Tensor:
    if op_name(node) == "cumsum":
        (x,) = data.values()
        return _running_sum(context, node, x, axis)
    context.feed(node, data)
    for slot in list(_slots(context, node, axis)):
        made, past = slot.node, context.past(slot.kind, slot.dtype, slot.shape)
        if (given := operand(made, slot.input)) is not None and not op.starts_at_zero:
            start = Tensor(given, slot.dtype, past.shape)
            past = typed(
                choose(context.clock.is_first, start, past), context.clock.declared(slot.shape)
            )
        made.resize_inputs(max(len(made.inputs), slot.input + 1))
        made.resize_outputs(max(len(made.outputs), slot.output + 1))
        made.replace_input_with(slot.input, past.value)
        final = Tensor(made.outputs[slot.output], slot.dtype, past.shape)
        if not final.value.name:
            final.value.name = f"{node.name}.{slot.kind}"
        if has_steps is not None and (final.value.uses() or final.value.is_graph_output()):
            readers = list(final.value.uses())
            latest = typed(choose(has_steps, final, past), context.clock.declared(slot.shape))
            context.redirect(final.value, latest.value, readers)
        context.present(final)
    if node not in context.translation.values:  # the model uses only the final state
        return context.zeros(ir.DataType.FLOAT, [sympy.S.One] * len(context.shape(node)))
    return context.traced(node)


def _running_sum(context: Context, node: Node, x: Tensor, axis: int) -> Tensor:
    """In float64, as PyTorch's: after some hours, a total in fp32 would stop growing."""
    dtype, shape = context.traced(node).dtype, context.shape(node)
    wide = ir.DataType.DOUBLE if dtype.is_floating_point() else ir.DataType.INT64
    shape[axis] = sympy.S.One
    sums = x.to(dtype).to(wide).cumsum(axis) + context.past("sum", wide, shape)
    context.present(sums.narrow(axis, -1, None))
    return sums.to(dtype)


def _slots(context: Context, node: Node, axis: int) -> Iterator[_Slot]:
    formulas = context.flow.formulas
    for made in context.translation.nodes[node]:
        if made.domain == DOMAIN:
            declared = OPS[made.op_type]
            for index, (name, kind) in enumerate(declared.states.items(), 1):
                dtype, shape = made.outputs[index].dtype, formulas.shape(value_of(node)[index])
                assert dtype is not None
                yield _Slot(made, kind, declared.inputs.index(name), index, dtype, shape)
        elif made.op_type in ("GRU", "LSTM"):  # one node for each layer
            dtype = context.traced(arguments(node)["input"]).dtype
            shape = [sympy.S.One, *formulas.shape(value_of(node)[1])[1:]]
            kinds = ("hidden", "cell") if made.op_type == "LSTM" else ("hidden",)
            for index, kind in enumerate(kinds):
                yield _Slot(made, kind, 5 + index, 1 + index, dtype, shape)
        elif made.op_type == "Scan":
            shape = context.shape(node)
            del shape[axis]
            yield _Slot(made, "scan", 0, 0, context.traced(node).dtype, shape)
