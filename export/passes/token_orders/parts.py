"""The channels-last tensors that cells refer to. Their nodes are made only once they are wanted.

A part is (batch, length, channels), or (batch, rows, columns, channels) once some node has treated
the tokens as a grid. Its tokens are always in their own places.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import numpy as np
import onnx_ir as ir

from ssmrt.custom_ops.core.orders import MOST_DIRECTIONS
from ssmrt.export.passes.editing import Attribute, Size, insert, insert_constant, shape_of
from ssmrt.export.passes.sizes import is_equal, product
from ssmrt.export.passes.token_orders.layout import (
    CELL,
    LOST,
    Cells,
    Factor,
    Layout,
    NotFollowedError,
    Role,
    features,
    require,
    reshaped,
)

_MOST_FEATURES = 1 << 16
_PLACES = {Role.BATCH: 0, Role.TOKENS: 1, Role.LINES: 1, Role.IN_LINE: 2, Role.FEATURE: 3}


class Parts:
    def __init__(self, length: Size, token_axes: int) -> None:
        """Where a root's sizes leave open which axes hold the tokens, `token_axes` picks."""
        self.length = length
        self.batch: Size | None = None
        self.grid: tuple[Size, Size] | None = None
        self.scan_orders: list[list[int]] = []
        """For each scan that was followed, the orders of its directions."""
        self.roots: list[ir.Value] = []
        self.measurable: list[ir.Value] = []
        """The other values whose shapes new nodes may read."""
        self.before: ir.Node | None = None
        """Where new nodes go."""
        self._token_axes = token_axes
        self._parts: list[Callable[[], ir.Value]] = []
        self._gathered: dict[bytes, ir.Value] = {}

    def root(self, value: ir.Value) -> Layout:
        """Make a part of a tensor from outside. Its sizes tell which axes hold the tokens."""
        require(value.shape is not None)
        shape = shape_of(value)
        spans = [(i, i + n) for i in range(len(shape)) for n in (1, 2) if i + n <= len(shape)]
        spans = [(i, j) for i, j in spans if i and is_equal(product(shape[i:j]), self.length)]
        spans = [(i, j) for i, j in spans if 1 not in shape[i:j]]
        require(spans and (self.batch is None or is_equal(shape[0], self.batch)))
        start, stop = spans[min(self._token_axes, len(spans) - 1)]
        before, after = product(shape[1:start]), product(shape[stop:])
        if not isinstance(before, int) or not isinstance(after, int):
            raise NotFollowedError
        require(0 < before * after <= _MOST_FEATURES)
        batch = [Factor(Role.BATCH, shape[0])] if shape[0] != 1 else []
        factors = [*batch, *features(before), Factor(Role.TOKENS, self.length), *features(after)]

        def build() -> ir.Value:
            inside = self._transposed(value, layout.factors, _channels_last(layout.factors))
            return self.reshape(inside, [*self.token_sizes, before * after])

        layout = reshaped(factors, self._add(before * after, 0, build), shape)
        self.batch = shape[0]
        self.roots.append(value)
        return layout

    def layer(self, rows: Sequence[Cells], width: int, make: Callable[..., ir.Value]) -> Cells:
        """The cells of `make(order, *tensors)`, with a tensor for each row of cells."""
        orders = np.unique(np.concatenate([row["order"] for row in rows]))
        require(len(orders) == 1)
        order = int(orders[0])
        return self._add(width, order, lambda: make(order, *map(self._gather, rows)))

    def materialise(self, layout: Layout, shape: Sequence[Size]) -> ir.Value:
        """The tensor that a settled layout describes."""
        y, factors = self._gather(layout.cells.reshape(-1)), layout.factors
        return self.reshape(self._transposed(y, _channels_last(factors), factors), shape)

    @property
    def token_sizes(self) -> list[Size]:
        assert self.batch is not None
        return [self.batch, *(self.grid or [self.length])]

    def emit(
        self,
        op: str,
        inputs: Sequence[ir.Value | None],
        width: int,
        attributes: Mapping[str, Attribute] | None = None,
        dtype: ir.DataType | None = None,
    ) -> ir.Value:
        """A node whose result is a part of `width` channels."""
        shape = [*self.token_sizes, width]
        return insert(self._place, op, inputs, attributes, shape=shape, dtype=dtype)

    def constant(self, values: Cells | Sequence[int]) -> ir.Value:
        return insert_constant(self._place, values)

    def reshape(self, value: ir.Value, shape: Sequence[Size]) -> ir.Value:
        old = shape_of(value)
        if len(old) == len(shape) and all(map(is_equal, old, shape)):
            return value
        inputs = [value, self.measure(shape)]
        return insert(self._place, "Reshape", inputs, {"allowzero": 1}, shape=shape)

    def measure(self, sizes: Sequence[Size]) -> ir.Value:
        """`sizes` as a tensor."""
        each = [self._measure(size) for size in sizes]
        if len(each) == 1:
            return each[0]
        return insert(self._place, "Concat", each, {"axis": 0}, shape=[len(each)])

    @property
    def _place(self) -> ir.Node:
        assert self.before is not None
        return self.before

    def _measure(self, size: Size) -> ir.Value:
        if isinstance(size, int):
            return self.constant([size])
        # Roots come first: reading the shape of any other tensor keeps its node alive.
        for values in (self.roots, self.measurable):
            axes = {n: (v, axis) for v in values[::-1] for axis, n in enumerate(shape_of(v))}
            for known, (value, axis) in axes.items():
                if is_equal(known, size):
                    span, int64 = {"start": axis, "end": axis + 1}, ir.DataType.INT64
                    return insert(self._place, "Shape", [value], span, shape=[1], dtype=int64)
            # It may be the product of two axes, or a few copies of the batch.
            for pair in itertools.combinations([*axes, *range(2, MOST_DIRECTIONS + 1)], 2):
                if is_equal(product(pair), size):
                    return insert(self._place, "Mul", [*map(self._measure, pair)], shape=[1])
        raise NotFollowedError

    def _add(self, width: int, order: int, build: Callable[[], ir.Value]) -> Cells:
        cells = np.empty(width, CELL)
        cells["part"], cells["channel"], cells["order"] = len(self._parts), range(width), order
        self._parts.append(cache(build))
        return cells

    def _gather(self, row: Cells) -> ir.Value:
        """A tensor with these cells as its channels."""
        require(LOST not in row["order"])
        key = row["part"].tobytes() + row["channel"].tobytes()
        if key not in self._gathered:
            runs = np.split(row, np.flatnonzero(np.diff(row["part"])) + 1)
            pieces = [self._channels(self._parts[run["part"][0]](), run["channel"]) for run in runs]
            self._gathered[key] = (
                self.emit("Concat", pieces, len(row), {"axis": -1}) if pieces[1:] else pieces[0]
            )
        return self._gathered[key]

    def _channels(self, part: ir.Value, channels: Cells) -> ir.Value:
        count, first = len(channels), int(channels[0])
        if (np.diff(channels) != 1).any():
            indices = self.constant(channels.astype(np.int64))
            return self.emit("Gather", [part, indices], count, {"axis": -1})
        if count == shape_of(part)[-1]:
            return part
        bounds = [self.constant([n]) for n in (first, first + count, -1)]
        return self.emit("Slice", [part, *bounds], count)

    def _transposed(
        self, value: ir.Value, held: Sequence[Factor], wanted: Sequence[Factor]
    ) -> ir.Value:
        """`value`, whose elements lie as the factors `held`, with those reordered as `wanted`."""
        order = [[id(factor) for factor in held].index(id(factor)) for factor in wanted]
        if order == sorted(order):
            return value
        lead = [] if any(factor.role is Role.BATCH for factor in held) else [1]
        value = self.reshape(value, [*lead, *(factor.size for factor in held)])
        order = [*range(len(lead)), *(len(lead) + axis for axis in order)]
        shape = [shape_of(value)[axis] for axis in order]
        return insert(self._place, "Transpose", [value], {"perm": order}, shape=shape)


def _channels_last(factors: Sequence[Factor]) -> list[Factor]:
    return sorted(factors, key=lambda factor: _PLACES[factor.role])
