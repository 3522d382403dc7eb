"""The nodes that compute, each repeated on channels-last parts for every direction that it serves.

A node that treats each token alone commutes with the order, and passes it on. A scan or a causal
convolution takes the order as an attribute.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ssmrt.custom_ops import OPS
from ssmrt.custom_ops.core.orders import MOST_DIRECTIONS, REVERSED
from ssmrt.export.passes.causal_convs import causal_filter
from ssmrt.export.passes.editing import (
    OUR,
    Attribute,
    add_state_output,
    constant,
    folded,
    insert,
    integers,
    kind,
    named_input,
    operand,
    readers,
    shape_of,
    source,
)
from ssmrt.export.passes.regions import ELEMENTWISE
from ssmrt.export.passes.token_orders.layout import (
    CELL,
    Cells,
    Layout,
    NotFollowedError,
    Role,
    is_same_axis,
    require,
)
from ssmrt.export.passes.token_orders.movement import Rule, as_output, first
from ssmrt.export.passes.token_orders.parts import Parts

Index = tuple[int, ...]


def _attributes(node: ir.Node) -> dict[str, Attribute]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def _weights(value: ir.Value | None) -> NDArray[Any]:
    if (array := folded(value)) is None:
        raise NotFollowedError
    return array


def _by_rows(
    parts: Parts,
    given: Sequence[Layout],
    axis: int,
    width: int,
    make: Callable[..., ir.Value],
    groups: int = 1,
) -> Layout:
    """Applies `make(index, order, *tensors)` to each group of features along `axis`.

    `index` is that of the cells on the other axes, and then of the group.
    """
    require(not given[0].roles(axis))
    require(all(all(map(is_same_axis, x.axes, given[0].axes)) for x in given))
    rows = [np.moveaxis(x.cells, axis, -1) for x in given]
    others = rows[0].shape[:-1]
    require(math.prod(others) * groups <= MOST_DIRECTIONS)
    rows = [row.reshape(*others, groups, -1) for row in rows]
    cells = np.empty((*others, groups, width), CELL)
    for index in np.ndindex(*others, groups):
        cells[index] = parts.layer([row[index] for row in rows], width, partial(make, index))
    return given[0].with_cells(np.moveaxis(cells.reshape(*others, -1), -1, axis))


def _combine(parts: Parts, cells: Sequence[Cells], make: Callable[..., ir.Value]) -> Cells:
    """Applies `make(places, order, *tensors)` to each set of places that one part can hold."""
    flat = [each.reshape(-1) for each in cells]
    keys = np.stack([each[field] for field in ("order", "part") for each in flat], 1)
    # A cell that occurs again, in a copy of a direction, starts a set of its own.
    whole = np.concatenate([keys, np.stack([each["channel"] for each in flat], 1)], 1)
    same = np.unique(whole, axis=0, return_inverse=True)[1].reshape(-1)
    ranked, copy = np.argsort(same, kind="stable"), np.empty_like(same)
    copy[ranked] = np.arange(len(same)) - np.searchsorted(same[ranked], same[ranked])
    sets = np.unique(np.column_stack([keys, copy]), axis=0, return_inverse=True)[1].reshape(-1)
    require(sets.max() < 4 * MOST_DIRECTIONS)
    result = np.empty(len(sets), CELL)
    for places in (np.flatnonzero(sets == number) for number in range(sets.max() + 1)):
        rows = [each[places] for each in flat]
        result[places] = parts.layer(rows, len(places), partial(make, places))
    return result.reshape(cells[0].shape)


def _elementwise(parts: Parts, node: ir.Node, inputs: Sequence[Layout | None]) -> list[Layout]:
    given = [x for x in inputs if x is not None]
    widest = max(given, key=lambda x: x.cells.size)
    require(len(as_output(node, widest).axes) == len(widest.axes))
    for x in given:
        require(len(x.axes) == len(widest.axes))
        for axis, (own, wide) in enumerate(zip(x.axes, widest.axes, strict=True)):
            require(is_same_axis(own, wide) or not (own or widest.roles(axis)))
    shape = widest.cells.shape
    constants = {i: constant(value) for i, value in enumerate(node.inputs) if inputs[i] is None}
    varying = {i: array for i, array in constants.items() if array is not None and array.ndim}
    for array in varying.values():
        require(all(n == 1 or not widest.roles(~back) for back, n in enumerate(array.shape[::-1])))

    def make(places: NDArray[Any], _: int, *tensors: ir.Value) -> ir.Value:
        operands, remaining = list(node.inputs), iter(tensors)
        for i, x in enumerate(inputs):
            if x is not None:
                operands[i] = next(remaining)
            elif i in varying:
                operands[i] = parts.constant(np.broadcast_to(varying[i], shape).reshape(-1)[places])
        dtype = node.outputs[0].dtype
        return parts.emit(node.op_type, operands, len(places), _attributes(node), dtype)

    cells = _combine(parts, [np.broadcast_to(x.cells, shape) for x in given], make)
    return [Layout(widest.axes, cells)]


def _reduce(parts: Parts, node: ir.Node, inputs: Sequence[Layout | None]) -> list[Layout]:
    x, axes = first(inputs), integers(operand(node, 1))
    if not axes or len(axes) > 1 or x.roles(axes[0]):
        raise NotFollowedError
    axis, count = axes[0], x.cells.shape[axes[0]]

    def over_channels(_: Index, __: int, tensor: ir.Value) -> ir.Value:
        return parts.emit(node.op_type, [tensor, parts.constant([-1])], 1)

    def over_directions(places: NDArray[Any], _: int, *tensors: ir.Value) -> ir.Value:
        total = reduce(lambda a, b: parts.emit("Add", [a, b], len(places)), tensors)
        if node.op_type == "ReduceSum" or total.dtype is None:
            return total
        divisor = parts.constant(np.array(count, total.dtype.numpy()))
        return parts.emit("Div", [total, divisor], len(places))

    if count > MOST_DIRECTIONS or x.cells.size // count <= 1:
        return [as_output(node, _by_rows(parts, [x], axis, 1, over_channels))]
    terms = np.split(x.cells, count, axis)
    return [as_output(node, x.with_cells(_combine(parts, terms, over_directions)))]


def _linear(
    parts: Parts, x: ir.Value, weight: NDArray[Any], bias: NDArray[Any] | None = None
) -> ir.Value:
    """weight: (inputs, outputs)."""
    y = parts.emit("MatMul", [x, parts.constant(weight)], weight.shape[1])
    return y if bias is None else parts.emit("Add", [y, parts.constant(bias)], len(bias))


def _matmul(parts: Parts, node: ir.Node, inputs: Sequence[Layout | None]) -> list[Layout]:
    is_left = inputs[0] is not None
    x, stored = first(inputs[not is_left :]), source(node, is_left)
    weight = _weights(stored)
    require(2 <= weight.ndim <= len(x.axes))
    batch_sizes = weight.shape[-3::-1]
    require(all(n in (1, x.cells.shape[-3 - back]) for back, n in enumerate(batch_sizes)))
    matrices = weight if is_left else weight.swapaxes(-1, -2)
    each = np.broadcast_to(matrices, (*x.cells.shape[:-2], *matrices.shape[-2:]))

    def make(index: Index, _: int, tensor: ir.Value) -> ir.Value:
        if is_left and weight.ndim == 2:  # the directions share it
            return parts.emit("MatMul", [tensor, stored], weight.shape[1])
        return _linear(parts, tensor, each[index[:-2]])

    return [_by_rows(parts, [x], -1 if is_left else -2, each.shape[-1], make)]


def _gemm(parts: Parts, node: ir.Node, inputs: Sequence[Layout | None]) -> list[Layout]:
    attributes, weight = node.attributes, _weights(node.inputs[1])
    weight = weight.T if attributes.get_int("transB", 0) else weight
    bias = _weights(node.inputs[2]) if operand(node, 2) else None
    require(
        not attributes.get_int("transA", 0) and (bias is None or bias.shape == weight.shape[1:])
    )
    require(attributes.get_float("alpha", 1.0) == attributes.get_float("beta", 1.0) == 1)

    def make(_: Index, __: int, tensor: ir.Value) -> ir.Value:
        return _linear(parts, tensor, weight, bias)

    return [_by_rows(parts, [first(inputs)], -1, weight.shape[1], make)]


def _pointwise_conv(parts: Parts, node: ir.Node, inputs: Sequence[Layout | None]) -> list[Layout]:
    attributes, weight = node.attributes, _weights(node.inputs[1])
    require(all(n == 1 for n in (*weight.shape[2:], *attributes.get_ints("strides", ()))))
    require(not any(attributes.get_ints("pads", ())))
    groups = attributes.get_int("group", 1)
    weights = weight.reshape(groups, -1, weight.shape[1])
    biases = _weights(node.inputs[2]).reshape(groups, -1) if operand(node, 2) else [None] * groups

    def make(index: Index, _: int, tensor: ir.Value) -> ir.Value:
        return _linear(parts, tensor, weights[index[-1]].T, biases[index[-1]])

    return [_by_rows(parts, [first(inputs)], 1, weights.shape[1], make, groups)]


def _norm(parts: Parts, node: ir.Node, inputs: Sequence[Layout | None]) -> list[Layout]:
    given = [x for x in inputs if x is not None]
    rank, width = len(given[0].axes), given[0].cells.shape[-1]
    require(len(node.outputs) == 1 and node.attributes.get_int("axis", -1) in (-1, rank - 1))
    attributes = {name: value for name, value in _attributes(node).items() if name != "axis"}

    def make(_: Index, __: int, *tensors: ir.Value) -> ir.Value:
        remaining = iter(tensors)
        pairs = zip(node.inputs, inputs, strict=True)
        operands = [value if x is None else next(remaining) for value, x in pairs]
        return parts.emit(kind(node), operands, width, attributes)

    return [_by_rows(parts, given, -1, width, make)]


def _causal_conv(parts: Parts, node: ir.Node, inputs: Sequence[Layout | None]) -> list[Layout]:
    x, found = first(inputs), causal_filter(node)
    if found is None:
        raise NotFollowedError
    time, channels = (1, 2) if node.attributes.get_int("channels_last", 0) else (2, 1)
    require([factor.role for factor in x.axes[time]] == [Role.TOKENS])
    groups = len(np.unique(np.moveaxis(x.cells, channels, -1)[0, 0]["order"]))
    require(len(found.weight) % groups == 0)
    width = len(found.weight) // groups

    def make(index: Index, order: int, tensor: ir.Value) -> ir.Value:
        own = slice(index[-1] * width, (index[-1] + 1) * width)
        weights = [parts.constant(array[own]) for array in (found.weight, found.bias)]
        options: dict[str, Attribute] = {
            "orders": [order ^ found.order],
            "activation": found.activation,
        }
        return parts.emit(OUR + "DirectionalConv1d", [tensor, *weights], width, options)

    return [_by_rows(parts, [x], channels, width, make, groups)]


def _scan(
    parts: Parts,
    node: ir.Node,
    inputs: Sequence[Layout | None],
    groups: int,
    make: Callable[..., ir.Value],
) -> list[Layout]:
    """Applies `make(group, order, tensors by name)` to each copy of the batch and each group."""
    op, x = OPS[node.op_type], first(inputs)
    require(not any(node.inputs[op.inputs.index("state") :]) and readers(node.outputs[1]) == [])
    given = {name: u for name, u in zip(op.inputs, inputs, strict=False) if u is not None}
    require(given.keys() == {name for name in op.row_axes if named_input(node, name)})
    require(x.roles(0) in ([], [Role.BATCH]) and [f.role for f in x.axes[1]] == [Role.TOKENS])
    require(all(all(map(is_same_axis, u.axes[:2], x.axes[:2])) for u in given.values()))
    copies, backwards = len(x.cells), REVERSED * node.attributes.get_int("reverse", 0)
    require(copies * groups <= MOST_DIRECTIONS)

    def direction(group: int, order: int, *tensors: ir.Value) -> ir.Value:
        return make(group, order ^ backwards, dict(zip(given, tensors, strict=True)))

    rows = [u.cells.reshape(copies * groups, -1) for u in given.values()]
    width = rows[0].shape[1]
    results = [
        parts.layer([row[i] for row in rows], width, partial(direction, i % groups))
        for i in range(copies * groups)
    ]
    parts.scan_orders.append([int(cells["order"][0]) for cells in results])
    return [Layout(x.axes, np.stack(results).reshape(x.cells.shape))]


def _selective_scan(parts: Parts, node: ir.Node, inputs: Sequence[Layout | None]) -> list[Layout]:
    groups = first(inputs[3:]).cells.shape[-2]
    names = [name for name in ("A", "D", "dt_bias") if named_input(node, name)]
    weights = {name: np.split(_weights(named_input(node, name)), groups) for name in names}
    softplus = node.attributes.get_int("dt_softplus", 1)

    def make(group: int, order: int, tensors: dict[str, ir.Value]) -> ir.Value:
        tensors |= {name: parts.constant(each[group]) for name, each in weights.items()}
        operands = [tensors.get(name) for name in OPS["DirectionalScan"].inputs]
        options: dict[str, Attribute] = {"orders": [order], "dt_softplus": softplus}
        return parts.emit(OUR + "DirectionalScan", operands, len(weights["A"][0]), options)

    return _scan(parts, node, inputs, groups, make)


def _ssd_scan(parts: Parts, node: ir.Node, inputs: Sequence[Layout | None]) -> list[Layout]:
    names = OPS["SSDScan"].inputs

    def make(_: int, order: int, tensors: dict[str, ir.Value]) -> ir.Value:
        require(order in (0, REVERSED))
        operands = list(node.inputs)
        for name, tensor in tensors.items():
            row = shape_of(source(node, names.index(name)))[2:]
            operands[names.index(name)] = parts.reshape(
                tensor, [parts.token_sizes[0], parts.length, *row]
            )
        options = _attributes(node) | {"reverse": int(order == REVERSED)}
        assert parts.before is not None and operands[0] is not None
        y = insert(parts.before, kind(node), operands, options, shape=shape_of(operands[0]))
        add_state_output(y, [parts.token_sizes[0], *shape_of(node.outputs[1])[1:]])
        return parts.reshape(y, shape_of(tensors["x"]))

    return _scan(parts, node, inputs, 1, make)


SCANS: dict[str, Rule] = {OUR + "SelectiveScan": _selective_scan, OUR + "SSDScan": _ssd_scan}
COMBINATIONS: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(("ReduceMean", "ReduceSum"), _reduce),
}
LAYERS: dict[str, Rule] = {
    **dict.fromkeys(("LayerNormalization", OUR + "RMSNorm"), _norm),
    "Conv": _pointwise_conv,
    "Gemm": _gemm,
    "MatMul": _matmul,
    OUR + "DepthwiseConv": _causal_conv,
}
