"""Remove the transposes between channels-first code and channels-last ops."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from ssmrt.export.passes import regions
from ssmrt.export.passes.editing import (
    OUR,
    Size,
    constant,
    discard,
    has_shapes,
    insert,
    insert_constant,
    integers,
    kind,
    operand,
    set_attributes,
    shape_of,
    source,
)
from ssmrt.export.passes.regions import ELEMENTWISE, RESHAPES, Variant, is_data
from ssmrt.export.passes.sizes import reshape_groups

Order = tuple[int, ...]
"""Axis i of the result is axis `order[i]` of the input."""

T = TypeVar("T")
Rule = Callable[[ir.Node, ir.Value, Order], Variant[Order] | None]


def remove_transposes(model: ir.Model) -> None:
    regions.minimise(model.graph, _Transposes())


class _Transposes:
    def made_by(self, node: ir.Node) -> Order | None:
        is_transpose = kind(node) == "Transpose" and has_shapes(node)
        return tuple(node.attributes.get_ints("perm", ())) or None if is_transpose else None

    def inverse(self, move: Order) -> Order:
        return _inverse(move)

    def effect(self, move: Order, value: ir.Value) -> Hashable:
        shape = _padded(value, len(move))
        order = [axis for axis in move if shape[axis] != 1]
        return None if order == sorted(order) else tuple(order)

    def variant(self, node: ir.Node, value: ir.Value, move: Order) -> Variant[Order] | None:
        rule = _RULES.get(kind(node))
        return rule(node, value, move) if rule and len(shape_of(value)) == len(move) else None

    def moved_shape(self, move: Order, value: ir.Value) -> ir.Shape:
        return ir.Shape(_pick(_padded(value, len(move)), move))

    def apply(self, move: Order, value: ir.Value, before: ir.Node) -> ir.Value:
        shape = _padded(value, len(move))
        if (array := constant(value)) is not None:
            padded = np.expand_dims(array, tuple(range(len(move) - array.ndim)))
            return insert_constant(before, padded.transpose(move))
        if missing := len(move) - len(shape_of(value)):
            axes = insert_constant(before, range(missing))
            value = insert(before, "Unsqueeze", [value, axes], shape=shape)
        result = _pick(shape, move)
        if (producer := value.producer()) and (earlier := self.made_by(producer)):
            value, move = source(producer), _pick(earlier, move)
        if list(move) == sorted(move):
            return value
        return insert(before, "Transpose", [value], {"perm": move}, shape=result)


def _pick(items: Sequence[T], order: Order) -> tuple[T, ...]:
    return tuple(items[axis] for axis in order)


def _inverse(order: Order) -> Order:
    return tuple(order.index(axis) for axis in range(len(order)))


def _padded(value: ir.Value, rank: int) -> tuple[Size, ...]:
    return (1,) * (rank - len(shape_of(value))) + shape_of(value)


def _new_axis(order: Order, axis: int) -> int:
    return order.index(axis % len(order))


def _alike(
    node: ir.Node, order: Order, adapt: Callable[[], None] = lambda: None, inputs: int = 1
) -> Variant[Order]:
    """The first `inputs` inputs and every output take the same order."""
    outputs = dict.fromkeys(range(len(node.outputs)), order)
    return Variant(dict.fromkeys(range(inputs), order), outputs, adapt)


def _set_constant(node: ir.Node, index: int, values: Sequence[int]) -> None:
    old = node.inputs[index]
    node.replace_input_with(index, insert_constant(node, values))
    discard(old)


def _elementwise(node: ir.Node, _: ir.Value, order: Order) -> Variant[Order] | None:
    given = {index: value for index, value in enumerate(node.inputs) if value is not None}
    if len(shape_of(node.outputs[0])) != len(order) or any(v.shape is None for v in given.values()):
        return None
    varying = [index for index, value in given.items() if any(n != 1 for n in shape_of(value))]
    return Variant(dict.fromkeys(varying, order), {0: order})


def _along_axis(node: ir.Node, value: ir.Value, order: Order) -> Variant[Order] | None:
    inputs = len(node.inputs) if node.op_type == "Concat" else 1
    if any(source(node, index).shape is None for index in range(inputs)):
        return None
    if node.op_type != "Concat" and not is_data(node, value):
        return None
    axis = _new_axis(order, node.attributes.get_int("axis", 0))
    return _alike(node, order, lambda: set_attributes(node, axis=axis), inputs)


def _along_axes(node: ir.Node, value: ir.Value, order: Order) -> Variant[Order] | None:
    index = 3 if node.op_type == "Slice" else 1
    axes = integers(operand(node, index))
    if not axes or not is_data(node, value) or not node.attributes.get_int("keepdims", 1):
        return None
    return _alike(
        node, order, lambda: _set_constant(node, index, [_new_axis(order, a) for a in axes])
    )


def _pad(node: ir.Node, value: ir.Value, order: Order) -> Variant[Order] | None:
    pads, rank = integers(node.inputs[1]), len(order)
    is_plain = node.attributes.get_string("mode", "constant") == "constant" and not operand(node, 3)
    if not pads or not is_plain or not is_data(node, value):
        return None
    moved = _pick(pads[:rank], order) + _pick(pads[rank:], order)
    return _alike(node, order, lambda: _set_constant(node, 1, moved))


def _size(node: ir.Node, value: ir.Value, order: Order) -> Variant[Order] | None:
    start = node.attributes.get_int("start", 0)
    if value is not node.inputs[0] or shape_of(node.outputs[0]) != (1,):
        return None
    axis = _new_axis(order, start)
    return Variant({0: order}, {}, lambda: set_attributes(node, start=axis, end=axis + 1))


def _select(node: ir.Node, value: ir.Value, order: Order) -> Variant[Order] | None:
    if value is not node.inputs[0] or len(shape_of(node.outputs[0])) != len(order) - 1:
        return None
    axis = node.attributes.get_int("axis", 0) % len(order)
    rest = tuple(other - (other > axis) for other in order if other != axis)
    return Variant({0: order}, {0: rest}, lambda: set_attributes(node, axis=order.index(axis)))


def _matmul(node: ir.Node, value: ir.Value, order: Order) -> Variant[Order] | None:
    """`weight @ x` on channels-first data is `x @ weight.T` on channels-last data."""
    weight, x = constant(node.inputs[0]), source(node, 1)
    if weight is None or weight.ndim != 2 or x.shape is None or len(x.shape) != len(order):
        return None
    if order[-1] != len(order) - 2 or value is node.inputs[0]:
        return None

    def swap() -> None:
        node.replace_input_with(0, node.inputs[1])
        node.replace_input_with(1, insert_constant(node, weight.T))

    return Variant({1: order}, {0: order}, swap)


def _pointwise(node: ir.Node, value: ir.Value, order: Order) -> Variant[Order] | None:
    """A 1x1 convolution on channels-first data is a linear layer on channels-last data."""
    weight, bias, attributes = constant(node.inputs[1]), operand(node, 2), node.attributes
    if weight is None or order != _to_channels_last(len(order)) or not is_data(node, value):
        return None
    ones = [*weight.shape[2:], *attributes.get_ints("strides", ()), attributes.get_int("group", 1)]
    if any(n != 1 for n in ones) or any(attributes.get_ints("pads", ())):
        return None

    def make_linear() -> None:
        filters = node.inputs[1]
        operands = [source(node), insert_constant(node, weight.reshape(weight.shape[:2]).T)]
        if bias is not None:
            shape = _pick(shape_of(node.outputs[0]), order)
            operands = [insert(node, "MatMul", operands, shape=shape), bias]
        node.op_type = "MatMul" if bias is None else "Add"
        attributes.clear()
        node.resize_inputs(2)
        for index, given in enumerate(operands):
            node.replace_input_with(index, given)
        discard(filters)

    return _alike(node, order, make_linear)


def _to_channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def _depthwise(node: ir.Node, value: ir.Value, order: Order) -> Variant[Order] | None:
    to_last = _to_channels_last(len(order))
    if node.attributes.get_int("channels_last", 0) or order != to_last or not is_data(node, value):
        return None
    return _alike(node, order, lambda: set_attributes(node, channels_last=1))


def _reshape(node: ir.Node, value: ir.Value, order: Order) -> Variant[Order] | None:
    if not is_data(node, value):
        return None
    x, y = source(node), node.outputs[0]
    across = _across_reshape(shape_of(value), shape_of(y if value is x else x), order)
    if across is None:
        return None
    x_order, y_order = (order, across) if value is x else (across, order)
    if node.op_type == "Reshape":
        target = integers(node.inputs[1])
        if not node.attributes.get_int("allowzero", 0) and (target is None or 0 in target):
            return None  # a zero copies the size of the axis at its own position

        def adapt() -> None:
            indices = insert_constant(node, y_order)
            moved = insert(node, "Gather", [node.inputs[1], indices], shape=[len(y_order)])
            node.replace_input_with(1, moved)

        return Variant({0: x_order}, {0: y_order}, adapt)

    axes = integers(operand(node, 1))
    longer = x_order if node.op_type == "Squeeze" else y_order
    if not axes:
        return None
    # The shorter side's own axes of size 1 must follow the longer side.
    kept = [axis for axis in longer if axis not in {a % len(longer) for a in axes}]
    shorter = tuple(sorted(kept).index(axis) for axis in kept)
    x_order, y_order = (longer, shorter) if node.op_type == "Squeeze" else (shorter, longer)
    new_axes = [_new_axis(longer, axis) for axis in axes]
    return Variant({0: x_order}, {0: y_order}, lambda: _set_constant(node, 1, new_axes))


def _across_reshape(known: Sequence[Size], other: Sequence[Size], order: Order) -> Order | None:
    """The order of `other` that holds the same bytes as `known` in `order`."""
    groups = reshape_groups(known, other)
    if not groups:
        return None
    groups.sort(key=lambda group: order.index(group[0][0]))
    if [axis for run, _ in groups for axis in run] != [a for a in order if known[a] != 1]:
        return None
    result = [axis for _, run in groups for axis in run]
    # An axis of size 1 may go anywhere. Most often it is a batch, or a group before its channels.
    for axis in (axis for axis, size in enumerate(other) if size == 1):
        follower = next((a for a in range(axis, len(other)) if other[a] != 1), None)
        is_batch = all(size == 1 for size in other[:axis])
        place = axis if is_batch or follower is None else result.index(follower)
        result.insert(place, axis)
    return tuple(result)


_RULES: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(("Concat", "Split"), _along_axis),
    **dict.fromkeys(("Slice", "ReduceMax", "ReduceMean", "ReduceSum"), _along_axes),
    "Conv": _pointwise,
    "Gather": _select,
    "MatMul": _matmul,
    "Pad": _pad,
    "Shape": _size,
    OUR + "DepthwiseConv": _depthwise,
}
