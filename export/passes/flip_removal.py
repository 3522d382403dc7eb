"""Turn flip, scan, flip into one scan that runs backwards."""

from collections.abc import Callable, Hashable

import numpy as np
import onnx_ir as ir

from ssmrt.custom_ops import OPS
from ssmrt.export.passes import regions
from ssmrt.export.passes.editing import (
    OUR,
    constant,
    has_shapes,
    insert,
    insert_constant,
    integers,
    kind,
    named_input,
    operand,
    set_attributes,
    shape_of,
    source,
)
from ssmrt.export.passes.regions import ELEMENTWISE, RESHAPES, Variant, is_data
from ssmrt.export.passes.sizes import reshape_groups

Rule = Callable[[ir.Node, ir.Value, int], Variant[int] | None]
"""Takes the flipped axis counted from the end, as broadcasting counts: -1 is the last."""

_BEFORE_FIRST = -(2**63)


def remove_flips(model: ir.Model) -> None:
    regions.minimise(model.graph, _Flips())


def flipped_axes(node: ir.Node) -> list[int]:
    """The axes that `node` reverses, counted from the end, if that is all it does."""
    if kind(node) != "Slice" or not has_shapes(node):
        return []
    starts, ends, axes, steps = (integers(operand(node, index)) for index in range(1, 5))
    if axes and starts == steps == [-1] * len(axes) and ends == [_BEFORE_FIRST] * len(axes):
        return [_from_end(axis, source(node)) for axis in axes]
    return []


class _Flips:
    def made_by(self, node: ir.Node) -> int | None:
        axes = flipped_axes(node)
        return axes[0] if len(axes) == 1 else None

    def inverse(self, move: int) -> int:
        return move

    def effect(self, move: int, value: ir.Value) -> Hashable:
        return move if _varies(value, move) else None

    def variant(self, node: ir.Node, value: ir.Value, move: int) -> Variant[int] | None:
        rule = _RULES.get(kind(node))
        return rule(node, value, move) if rule else None

    def moved_shape(self, move: int, value: ir.Value) -> ir.Shape:
        return ir.Shape(shape_of(value))

    def apply(self, move: int, value: ir.Value, before: ir.Node) -> ir.Value:
        if (array := constant(value)) is not None:
            return insert_constant(before, np.flip(array, move))
        if (producer := value.producer()) and self.made_by(producer) == move:
            return source(producer)
        bounds = [insert_constant(before, [n]) for n in (-1, _BEFORE_FIRST, move, -1)]
        return insert(before, "Slice", [value, *bounds], shape=shape_of(value))


def _from_end(axis: int, value: ir.Value) -> int:
    return axis if axis < 0 else axis - len(shape_of(value))


def _varies(value: ir.Value, axis: int) -> bool:
    return len(shape_of(value)) >= -axis and shape_of(value)[axis] != 1


def _elementwise(node: ir.Node, _: ir.Value, axis: int) -> Variant[int] | None:
    given = {index: value for index, value in enumerate(node.inputs) if value is not None}
    if any(value.shape is None for value in given.values()):
        return None
    inputs = {index: axis for index, value in given.items() if _varies(value, axis)}
    return Variant(inputs, dict.fromkeys(range(len(node.outputs)), axis))


def _norm(node: ir.Node, value: ir.Value, axis: int) -> Variant[int] | None:
    first = _from_end(node.attributes.get_int("axis", -1), source(node))
    return _elementwise(node, value, axis) if axis < first else None


def _along_other_axes(node: ir.Node, value: ir.Value, axis: int) -> Variant[int] | None:
    if node.op_type in ("Concat", "Split"):
        axes: list[int] | None = [node.attributes.get_int("axis", 0)]
    else:
        axes = integers(operand(node, 3 if node.op_type == "Slice" else 1))
    if not axes or axis in [_from_end(other, source(node)) for other in axes]:
        return None
    if node.op_type == "Concat":
        return _elementwise(node, value, axis)
    if not is_data(node, value) or not node.attributes.get_int("keepdims", 1):
        return None
    return Variant({0: axis}, dict.fromkeys(range(len(node.outputs)), axis))


def _size(node: ir.Node, value: ir.Value, axis: int) -> Variant[int] | None:
    return Variant({0: axis}, {}) if value is node.inputs[0] else None


def _matmul(node: ir.Node, value: ir.Value, axis: int) -> Variant[int] | None:
    for data, summed in ((0, -1), (1, -2)):
        weight, x = source(node, 1 - data), source(node, data)
        is_matrix = weight.shape is not None and len(weight.shape) == 2
        is_batch = x.shape is not None and len(x.shape) >= 2
        if is_matrix and is_batch and axis != summed and value is not weight:
            return Variant({data: axis}, {0: axis}) if constant(weight) is not None else None
    return None


def _relabel(node: ir.Node, value: ir.Value, axis: int) -> Variant[int] | None:
    """A transpose or a reshape that keeps the axis whole."""
    x, y = source(node), node.outputs[0]
    if node.op_type == "Transpose":
        pairs = [(old, new) for new, old in enumerate(node.attributes.get_ints("perm", ()))]
    else:
        groups = reshape_groups(shape_of(x), shape_of(y)) or []
        pairs = [(old[0], new[0]) for old, new in groups if len(old) == len(new) == 1]
    for old, new in ((_from_end(old, x), _from_end(new, y)) for old, new in pairs):
        if (value is x and axis == old) or (value is y and axis == new):
            return Variant({0: old}, {0: new})
    return None


def _scan(node: ir.Node, value: ir.Value, axis: int) -> Variant[int] | None:
    if named_input(node, "offsets"):
        return None
    op = OPS[node.op_type]
    inputs = {
        index: -1 - trailing
        for name, trailing in op.row_axes.items()
        if operand(node, index := op.inputs.index(name))
    }
    places = [
        (node.outputs[0], inputs[0]),
        *((source(node, i), time) for i, time in inputs.items()),
    ]
    if not any(value is place and axis == time for place, time in places):
        return None
    reverse = 1 - node.attributes.get_int("reverse", 0)
    return Variant(inputs, {0: inputs[0]}, lambda: set_attributes(node, reverse=reverse))


def _depthwise(node: ir.Node, value: ir.Value, axis: int) -> Variant[int] | None:
    weight = constant(node.inputs[1])
    if weight is None or not is_data(node, value):
        return None
    axes = weight.ndim - 1
    space = axis + axes + node.attributes.get_int("channels_last", 0)
    if not 0 <= space < axes or node.attributes.get_ints("strides", [1] * axes)[space] != 1:
        return None

    def mirror() -> None:
        pads = list(node.attributes.get_ints("pads", [0] * 2 * axes))
        pads[space], pads[axes + space] = pads[axes + space], pads[space]
        set_attributes(node, pads=pads)
        node.replace_input_with(1, insert_constant(node, np.flip(weight, 1 + space)))

    return Variant({0: axis}, {0: axis}, mirror)


_RULES: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys((*RESHAPES, "Transpose"), _relabel),
    **dict.fromkeys(("Concat", "Split", "Slice", "ReduceMean", "ReduceSum"), _along_other_axes),
    **dict.fromkeys(("LayerNormalization", OUR + "RMSNorm"), _norm),
    "MatMul": _matmul,
    "Shape": _size,
    OUR + "DepthwiseConv": _depthwise,
    OUR + "SelectiveScan": _scan,
    OUR + "SSDScan": _scan,
}
