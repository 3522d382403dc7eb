"""Laying the tokens of a grid out in the order of each direction, and putting them back."""

from collections.abc import Sequence

from ssmrt.custom_ops.core.orders import BY_COLUMNS, MIRRORED, REVERSED
from ssmrt.custom_ops.onnx.builder.tensor import FLOAT, Size, Tensor, arange, concat, inverse


class Directions:
    """For the tokens of x: (batch, length, channels) or (batch, rows, columns, channels)."""

    def __init__(self, x: Tensor, orders: Sequence[int]) -> None:
        self.count = len(orders)
        self._sizes = [x.measure(axis) for axis in range(x.rank - 1)]
        self._batch, columns = self._sizes[0], self._sizes[-1]
        rows: Size = self._sizes[1] if x.rank == 4 else 1
        self._length = columns * rows
        positions = arange(self._length)

        def walk(order: int) -> Tensor:
            at = self._length - 1 - positions if order & REVERSED else positions
            size = rows if order & BY_COLUMNS else columns
            line = at // size
            row, column = (line, at - line * size)[:: -1 if order & BY_COLUMNS else 1]
            return row * columns + (columns - 1 - column if order & MIRRORED else column)

        self._tokens = concat([walk(order).unsqueeze(1) for order in orders], 1)
        self._rows = self._tokens * self.count + arange(self.count)

    def arrange(self, u: Tensor, width: Size) -> Tensor:
        """(batch, *grid, width or directions * width) as fp32 (batch, length, directions, width)."""
        copies = u.size(-1) // width
        rows = self._tokens * copies + arange(self.count) * copies // self.count
        return u.to(FLOAT).reshape(self._batch, self._length * copies, width).take(rows, 1)

    def restore(self, u: Tensor, width: Size) -> Tensor:
        """(batch, length, directions * width) as (batch, *grid, directions, width)."""
        rows = u.reshape(self._batch, self._length * self.count, width)
        return rows.take(inverse(self._rows.reshape(-1)), 1).reshape(
            *self._sizes, self.count, width
        )

    def joined(self, u: Tensor, width: Size) -> Tensor:
        """(batch, length, directions, width) as (batch, length, directions * width)."""
        return u.reshape(self._batch, self._length, width * self.count)
