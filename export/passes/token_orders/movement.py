"""What the nodes that only move data do to a layout."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from ssmrt.custom_ops.core.orders import BY_COLUMNS, MIRRORED, REVERSED
from ssmrt.export.passes.editing import constant, integers, kind, operand, shape_of
from ssmrt.export.passes.flip_removal import flipped_axes
from ssmrt.export.passes.regions import RESHAPES
from ssmrt.export.passes.sizes import is_equal, ratio, size_held
from ssmrt.export.passes.token_orders.layout import (
    LOST,
    Axis,
    Cells,
    Factor,
    Layout,
    NotFollowedError,
    Role,
    is_same_axis,
    require,
    reshaped,
    size_of,
)
from ssmrt.export.passes.token_orders.parts import Parts

Rule = Callable[[Parts, ir.Node, Sequence[Layout | None]], list[Layout]]
"""Takes a layout for each input that holds tokens, and gives one for each output."""

_END = 2**31 - 1  # a bound from here on means the end of any axis
_SWAPPED = {Role.LINES: Role.IN_LINE, Role.IN_LINE: Role.LINES}


def first(inputs: Sequence[Layout | None]) -> Layout:
    if inputs[0] is None:
        raise NotFollowedError
    return inputs[0]


def as_output(node: ir.Node, layout: Layout, index: int = 0) -> Layout:
    """`layout` in the shape that the graph gives this output."""
    require(node.outputs[index].shape is not None)
    return reshaped(layout.factors, layout.cells, shape_of(node.outputs[index]))


def _relabelled(parts: Parts, layout: Layout, by_rows: int, by_columns: int) -> Cells:
    """Toggles flags of the cells' orders, for a node that acts on the layout's lines."""
    sizes = {factor.role: factor.size for factor in layout.factors}
    lines = sizes[Role.LINES], sizes[Role.IN_LINE]
    parts.grid = parts.grid or lines
    fits_rows, fits_columns = (all(map(is_equal, lines, parts.grid[::step])) for step in (1, -1))
    cells, orders = layout.cells.copy(), layout.cells["order"]
    is_by_columns = orders & BY_COLUMNS > 0
    fits = np.where(is_by_columns, fits_columns, fits_rows) & (orders != LOST)
    cells["order"] = np.where(fits, orders ^ np.where(is_by_columns, by_columns, by_rows), LOST)
    return cells


def _transpose(parts: Parts, node: ir.Node, inputs: Sequence[Layout | None]) -> list[Layout]:
    x, order = first(inputs), list(node.attributes.get_ints("perm", ()))
    require(order)
    axes, cells = tuple(x.axes[axis] for axis in order), x.cells
    if [f.role for axis in axes for f in axis if f.role in _SWAPPED] == [Role.IN_LINE, Role.LINES]:
        cells = _relabelled(parts, x, BY_COLUMNS, BY_COLUMNS)
        axes = tuple(tuple(Factor(_SWAPPED.get(f.role, f.role), f.size) for f in a) for a in axes)
    return [Layout(axes, cells.transpose(order))]


def _flip(parts: Parts, x: Layout, axis: int) -> Layout:
    upside_down, roles = REVERSED | MIRRORED, x.roles(axis)
    if roles == [Role.TOKENS]:
        cells = x.cells.copy()
        cells["order"] = np.where(cells["order"] == LOST, LOST, cells["order"] ^ REVERSED)
    elif roles == [Role.LINES]:
        cells = _relabelled(parts, x, upside_down, MIRRORED)
    elif roles == [Role.IN_LINE]:
        cells = _relabelled(parts, x, MIRRORED, upside_down)
    else:
        require(not roles)
        cells = x.cells
    return Layout(x.axes, np.flip(cells, axis))


def _copies_in(node: ir.Node, x: Layout, axis: int, index: int = 0) -> int:
    """How many of the axis's features an output takes, each with all its other factors."""
    require(node.outputs[index].shape is not None)
    inner = size_of([factor for factor in x.axes[axis] if factor.role is not Role.FEATURE])
    count = ratio(shape_of(node.outputs[index])[axis], inner)
    if not count:
        raise NotFollowedError
    return count


def _slice(parts: Parts, node: ir.Node, inputs: Sequence[Layout | None]) -> list[Layout]:
    x = first(inputs)
    if flipped := flipped_axes(node):
        for axis in flipped:
            x = _flip(parts, x, axis)
        return [x]
    starts, ends, axes = (integers(operand(node, index)) for index in (1, 2, 3))
    steps = integers(node.inputs[4]) if operand(node, 4) else [1]
    if not axes or len(axes) > 1 or not steps or steps[0] < 1:
        raise NotFollowedError
    axis, available = axes[0], x.cells.shape[axes[0]]
    if starts and ends and not x.roles(axis):
        taken = range(available)[starts[0] : ends[0] : steps[0]]
    else:  # of a batch that holds several directions: the output's size gives the other bound
        require(steps == [1] and x.roles(axis) == [Role.BATCH])
        count = _copies_in(node, x, axis)
        start = available - count if ends and ends[0] >= _END else _start(parts, node)
        taken = range(start, start + count)
        require(start >= 0 and taken.stop <= available)
    return [x.with_cells(x.cells.take(taken, axis))]


def _start(parts: Parts, node: ir.Node) -> int:
    """The start of a slice, as a multiple of the batch's size."""
    count = None if parts.batch is None else ratio(size_held(node.inputs[1]), parts.batch)
    if count is None:
        raise NotFollowedError
    return count


def _split(parts: Parts, node: ir.Node, inputs: Sequence[Layout | None]) -> list[Layout]:
    x, axis = first(inputs), node.attributes.get_int("axis", 0)
    require(x.roles(axis) in ([], [Role.BATCH]))
    counts = [_copies_in(node, x, axis, index) for index in range(len(node.outputs))]
    return [x.with_cells(cells) for cells in np.split(x.cells, np.cumsum(counts)[:-1], axis)]


def _gather(parts: Parts, node: ir.Node, inputs: Sequence[Layout | None]) -> list[Layout]:
    x, indices = first(inputs), constant(node.inputs[1])
    axis = node.attributes.get_int("axis", 0)
    if indices is None or x.roles(axis):
        raise NotFollowedError
    return [as_output(node, x.with_cells(x.cells.take(indices.reshape(-1), axis)))]


def _concat(parts: Parts, node: ir.Node, inputs: Sequence[Layout | None]) -> list[Layout]:
    axis, given = node.attributes.get_int("axis", 0), [x for x in inputs if x is not None]
    require(len(given) == len(inputs) and given[0].roles(axis) in ([], [Role.BATCH]))

    def others(x: Layout) -> tuple[Axis, ...]:
        return x.with_cells(x.cells.take([0], axis)).axes

    require(all(all(map(is_same_axis, others(x), others(given[0]))) for x in given))
    return [given[0].with_cells(np.concatenate([x.cells for x in given], axis))]


def _repeat(parts: Parts, node: ir.Node, inputs: Sequence[Layout | None]) -> list[Layout]:
    """Tile, or an Expand that keeps the rank."""
    x, shape = first(inputs), node.outputs[0].shape
    require(shape is not None and len(shape) == len(x.axes))
    times = [
        ratio(size, size_of(axis)) or 0 for size, axis in zip(shape or (), x.axes, strict=True)
    ]
    require(all(times))
    return [x.with_cells(np.tile(x.cells, times))]


def _reshape(parts: Parts, node: ir.Node, inputs: Sequence[Layout | None]) -> list[Layout]:
    return [as_output(node, first(inputs))]


def token_inputs(node: ir.Node) -> Sequence[ir.Value | None]:
    """The inputs of a moving node that are its data."""
    return node.inputs if kind(node) == "Concat" else node.inputs[:1]


MOVEMENT: dict[str, Rule] = {
    **dict.fromkeys((*RESHAPES, "Flatten"), _reshape),
    **dict.fromkeys(("Expand", "Tile"), _repeat),
    "Concat": _concat,
    "Gather": _gather,
    "Slice": _slice,
    "Split": _split,
    "Transpose": _transpose,
}
