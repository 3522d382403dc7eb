"""Laying the tokens of a grid out in the order of each direction, and putting them back."""

from collections.abc import Callable, Sequence

from ssmrt.custom_ops.core.orders import BY_COLUMNS, MIRRORED, REVERSED
from ssmrt.custom_ops.onnx.builder.tensor import FLOAT, Size, Tensor, arange, concat


class Directions:
    """For the tokens of x: (batch, length, channels) or (batch, rows, columns, channels)."""

    def __init__(self, x: Tensor, orders: Sequence[int]) -> None:
        self.count = len(orders)
        self._orders = orders
        self._sizes = [x.measure(axis) for axis in range(x.rank - 1)]
        self._batch, self._columns = self._sizes[0], self._sizes[-1]
        self._rows: Size = self._sizes[1] if x.rank == 4 else 1
        self._length = self._columns * self._rows

    def arrange(self, u: Tensor, width: Size) -> Tensor:
        """From (batch, *grid, [directions *] width) to (batch, length, directions, width)."""
        copies = u.size(-1) // width
        rows = self._each(self._token_at) * copies + arange(self.count) * copies // self.count
        return u.to(FLOAT).reshape(self._batch, self._length * copies, width).take(rows, 1)

    def joined(self, u: Tensor, width: Size) -> Tensor:
        """From (batch, length, directions, width) to (batch, length, directions * width)."""
        return u.reshape(self._batch, self._length, width * self.count)

    def restore(self, u: Tensor, width: Size) -> Tensor:
        """From (batch, length, directions * width) to (batch, *grid, directions, width)."""
        rows = self._each(self._position_of) * self.count + arange(self.count)
        u = u.reshape(self._batch, self._length * self.count, width).take(rows, 1)
        return u.reshape(*self._sizes, self.count, width)

    def _each(self, index: Callable[[Tensor, int], Tensor]) -> Tensor:
        """(length, directions)."""
        return concat(
            [index(arange(self._length), order).unsqueeze(1) for order in self._orders], 1
        )

    def _token_at(self, position: Tensor, order: int) -> Tensor:
        at = self._length - 1 - position if order & REVERSED else position
        size = self._rows if order & BY_COLUMNS else self._columns
        row, column = (at // size, at - at // size * size)[:: -1 if order & BY_COLUMNS else 1]
        return row * self._columns + self._mirrored(column, order)

    def _position_of(self, token: Tensor, order: int) -> Tensor:
        row = token // self._columns
        column = self._mirrored(token - row * self._columns, order)
        at = column * self._rows + row if order & BY_COLUMNS else row * self._columns + column
        return self._length - 1 - at if order & REVERSED else at

    def _mirrored(self, column: Tensor, order: int) -> Tensor:
        return self._columns - 1 - column if order & MIRRORED else column
