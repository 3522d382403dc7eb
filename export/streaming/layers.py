"""The streaming rule of each op that reads a bounded stretch of time.

A rule asks for the steps of its input that the final steps of its result need.
"""

from dataclasses import replace

import onnx_ir as ir
import sympy
from torch.fx import Node

from ssmrt.custom_ops.onnx.builder import tensor as build
from ssmrt.custom_ops.onnx.builder.tensor import INT64, Tensor, constant, maximum, minimum, vector
from ssmrt.export.analysis.calls import arguments, op_name, value_of
from ssmrt.export.analysis.time_ops import (
    Excerpt,
    Interpolation,
    OverlapAdd,
    Overwrite,
    Positions,
    Shift,
    Window,
    spatial_option,
)
from ssmrt.export.passes.editing import set_attributes, shape_of, source
from ssmrt.export.streaming.context import Context
from ssmrt.export.streaming.editor import choose, typed
from ssmrt.export.streaming.signal import Signal, clipped

_ONNX_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge"}
_PADDING_OPS = ("Conv", "DepthwiseConv", "MaxPool", "AveragePool")


def window(context: Context, node: Node, op: Window) -> Signal:
    (x,) = context.flow.signals(node)
    is_unfold = op_name(node) == "im2col"
    hi = op.ready(context.flow.ready(x)) if is_unfold else context.flow.ready(node)
    lo = min(hi, 0)
    first, last = (step * op.stride - op.padding for step in (lo, hi - 1))
    seen = context.steps(x, first, last + op.span)
    end = context.end_of(x) if op.reads_past_end else None
    seen = seen.padded(op.fill, start=op.padding > 0, length=end)
    if is_unfold:
        steps = context.flow.rate(node) * op.stride // seen.rate
        result = context.signal(node, seen.data, lo * steps, hi * steps)
        return result.reshaping(_unfolded(seen.data, node, op.place))
    if op_name(node) == "slice":
        return context.result(node, lo, hi, seen.data.narrow(seen.axis, 0, None, op.stride))
    context.feed(node, {x: seen.data})
    for made in context.translation.made(node, *_PADDING_OPS):
        _set_padding(made, op.place, 0, 0)
    result = context.result(node, lo, hi)
    if op_name(node).startswith("avg_pool"):
        return _with_own_divisors(result, node, op, end)
    return result


def overlap_add(context: Context, node: Node, op: OverlapAdd) -> Signal:
    (x,) = context.flow.signals(node)
    hi = context.flow.ready(node)
    lo = min(hi, 0)
    stop = -(-(hi + op.crop) // op.stride)
    first = min(-((op.span - 1 - lo - op.crop) // op.stride), (lo + op.crop) // op.stride, stop)
    seen = context.steps(x, first, stop).padded(0, start=True, length=context.end_of(x))
    before = lo + op.crop - first * op.stride
    after = (stop - 1) * op.stride + op.span - op.crop - hi
    if op_name(node) == "col2im":
        folded = _folded(seen, node, op).narrow(2 + op.place, before, -after or None)
        return context.result(node, lo, hi, folded)
    context.feed(node, {x: seen.data})
    (made,) = context.translation.made(node, "ConvTranspose")
    rank = len(_set_padding(made, op.place, before, max(after, 0))) // 2
    added = list(made.attributes.get_ints("output_padding", ())) or [0]
    added *= rank // len(added)
    added[op.place] = max(-after, 0)
    set_attributes(made, output_padding=added)
    return context.result(node, lo, hi)


def shift(context: Context, node: Node, op: Shift) -> Signal:
    """Zero padding and slicing only renumber the steps. A later rule takes those that it needs."""
    (x,) = context.flow.signals(node)
    hi, added = context.flow.ready(node), context.flow.growth_at_end(node, op)
    lo, end = min(hi, 0), context.end_of(x) if added > 0 else None
    first, stop = lo - op.before, hi - op.before
    if op.mode != "constant":
        seen = context.steps(x, first if end is None else min(first, stop - 1 - added), stop)
        moved = _with_edges(seen, op.mode, end)
    elif op.value or op.prefix or op.suffix:
        moved = context.steps(x, first, stop).padded(op.value, start=op.before > 0, length=end)
        if op.prefix:
            index = moved.indices()
            moved = moved.filled(index < 0, _joined(context, op.prefix, index + op.before, moved))
        if op.suffix and end is not None:
            index = moved.indices() - end
            moved = moved.filled(index >= 0, _joined(context, op.suffix, index, moved))
    else:
        moved = context.varying(x)
        if end is not None and moved.hi > stop:  # whether these steps exist is not yet known
            context.remembered.append(x)
            moved = moved.between(min(moved.lo, stop), stop)
        moved = moved.padded(0, start=op.before > 0, length=end)
    is_zero_padding = op.mode == "constant" and not op.value and not op.prefix
    moved = replace(moved.shifted(op.before), run=sympy.Integer(moved.rate))
    if not is_zero_padding:
        moved = replace(moved, has_zeros_before=False)
    return _with_other_padding(context, node, op, moved)


def overwrite(context: Context, node: Node, op: Overwrite) -> Signal:
    whole, part = (arguments(node)[name] for name in ("self", "src"))
    hi = context.flow.ready(node)
    lo = min(hi, 0)
    written = context.steps(part, lo - op.start, hi - op.start)
    is_written, end = written.indices() >= 0, context.end_of(part)
    if end is not None:
        is_written = is_written & (written.indices() < end)
    data = choose(written.along(is_written), written.data, context.steps(whole, lo, hi).data)
    return context.result(node, lo, hi, data)


def interpolation(context: Context, node: Node, op: Interpolation) -> Signal:
    (x,) = context.flow.signals(node)
    hi, stop = context.flow.ready(node), context.flow.ready(x)
    lo = min(hi, 0)
    seen = context.steps(x, (lo - op.factor // 2) // op.factor, stop)
    if op.factor > 1:
        seen = _with_edges(seen, "replicate", context.end_of(x))
    context.feed(node, {x: seen.data}, sympy.Rational(stop - seen.lo, seen.rate))
    return context.result(node, seen.lo * op.factor, stop * op.factor).between(lo, hi)


def positions(context: Context, node: Node, op: Positions) -> Signal:
    """Steps outside the whole get the nearest position in it, as they may index a table."""
    clock, hi, rate = context.clock, context.flow.ready(node), context.flow.rate(node)
    index = clock.indices(rate, min(hi, 0), hi)
    if (end := context.end_of(node)) is not None:
        index = minimum(index, end - 1)
    index = maximum(index, 0) + clock.uncounted * rate
    if isinstance(op.start, float) or isinstance(op.step, float):
        index = index.to(ir.DataType.DOUBLE)
    values = (index * op.step + op.start).to(context.traced(node).dtype)
    return context.result(node, min(hi, 0), hi, values)


def excerpt(context: Context, node: Node, op: Excerpt) -> Tensor:
    (x,) = context.flow.signals(node)
    clock, ready = context.clock, context.flow.ready(x)
    offsets = constant(range(op.start, op.start + op.count), INT64)
    if op.start >= 0:
        seen = context.steps(x, min(ready, 0), ready)
        steps = seen.at(offsets)
    elif clock.is_buffered:
        seen = context.steps(x, min(ready, 0) + op.start, ready)
        done = clock.start(seen.rate, ready) + clock.fresh * seen.rate
        steps = seen.at(minimum(done, clock.length(x)) + offsets)
    else:
        seen = context.steps(x, min(op.start + context.flow.rate(x), 0), 0)
        steps = seen.data.take(offsets, seen.axis)
    steps = steps.squeeze(seen.axis) if op_name(node) == "select" else steps
    if op.start >= 0:
        context.remembered.append(x)
        steps = choose(
            clock.is_first, steps, context.past("first", steps.dtype, context.shape(node))
        )
        context.present(steps)
    return typed(steps, clock.declared(context.shape(node)))


def _set_padding(node: ir.Node, place: int, before: int, after: int) -> list[int]:
    """Along one spatial axis of a convolution or a pooling. Returns all the pads."""
    kernel = (
        node.attributes.get_ints("kernel_shape")
        or shape_of(source(node, 1))[1 if node.domain else 2 :]
    )
    pads = list(node.attributes.get_ints("pads", ())) or [0] * 2 * len(kernel)
    pads[place], pads[place + len(kernel)] = before, after
    set_attributes(node, pads=pads)
    return pads


def _with_own_divisors(means: Signal, node: Node, op: Window, end: Tensor | None) -> Signal:
    """`means` are over whole windows. At the signal's edges, PyTorch may count fewer steps."""
    args = arguments(node)
    counted_padding = op.padding if args["count_include_pad"] else 0
    is_cut_at_start = counted_padding < op.padding
    if args.get("divisor_override") or not (is_cut_at_start or args["ceil_mode"]):
        return means
    first = means.indices(-(-op.padding // op.stride)) * op.stride - op.padding
    stop = first + op.span if end is None else minimum(first + op.span, end + counted_padding)
    counts = maximum(stop - maximum(first, -counted_padding), 1).to(means.data.dtype)
    return means.holding(means.data * means.along(op.span / counts))


def _with_edges(signal: Signal, mode: str, end: Tensor | None) -> Signal:
    """With the steps outside the whole tensor taken from inside it, as `F.pad` takes them."""
    index = signal.indices()
    if mode == "reflect":
        index = build.node("Abs", index)
        index = index if end is None else minimum(index, (end - 1) * 2 - index)
    else:
        index = maximum(index, 0) if end is None else clipped(index, 0, end - 1)
    return replace(signal, has_zeros_before=False).holding(signal.at(index))


def _joined(context: Context, parts: tuple[Node, ...], index: Tensor, like: Signal) -> Tensor:
    """The steps at `index` of some tensors of fixed length, laid end to end."""
    joined = build.concat([context.traced(part).to(like.data.dtype) for part in parts], like.axis)
    length = sum(int(context.shape(part)[like.axis]) for part in parts)
    return joined.take(clipped(index, 0, length - 1), like.axis)


def _with_other_padding(context: Context, node: Node, op: Shift, signal: Signal) -> Signal:
    """`F.pad` may also pad the other axes."""
    rank = len(signal.sizes)
    pads: list[build.Size] = [0 for _ in range(2 * rank)]
    last = value_of(node).dim() - 1
    for place, amount in enumerate(arguments(node).get("pad", ())):
        axis = last - place // 2
        if axis != signal.axis:
            pads[axis + place % 2 * rank] = context.clock.size(context.flow.formulas.of(amount))
    if all(isinstance(pad, int) and pad == 0 for pad in pads):
        return signal
    value = constant(op.value, signal.data.dtype) if op.value else None
    data = build.node("Pad", signal.data, vector(pads), value, mode=_ONNX_MODES[op.mode])
    result = context.result(node, signal.lo, signal.hi, data)
    return replace(result, has_zeros_before=signal.has_zeros_before)


def _unfolded(x: Tensor, node: Node, time: int) -> Tensor:
    """`F.unfold` without padding along time, as (batch, channels, taps, rows, columns)."""
    args, taps = arguments(node), [x.unsqueeze(2)]
    if padding := spatial_option(args, "padding", 1 - time):
        taps = [taps[0].pad(4 - time, padding, padding)]
    for place in range(2):
        size, gap, stride = (
            spatial_option(args, name, place) for name in ("kernel_size", "dilation", "stride")
        )
        if size > 1 or stride > 1:
            bounds = [(tap * gap, (tap + 1 - size) * gap or None) for tap in range(size)]
            taps = [each.narrow(3 + place, *ends, stride) for each in taps for ends in bounds]
    return build.concat(taps, 2)


def _folded(signal: Signal, node: Node, op: OverlapAdd) -> Tensor:
    """`F.fold` without padding."""
    args = arguments(node)
    size: list[build.Size] = [1, 1]
    size[op.place] = signal.clock.size((signal.shape[2] - 1) * op.stride + op.span)
    kernel, dilations, strides = (
        tuple(spatial_option(args, name, place) for place in range(2))
        for name in ("kernel_size", "dilation", "stride")
    )
    inputs = (signal.data, vector(size), vector(kernel))
    return build.node("Col2Im", *inputs, rank=4, dilations=dilations, strides=strides)
