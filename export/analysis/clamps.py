"""Sizes that PyTorch clamps for a short signal, such as `Max(0, length - 2)` for `x[:-2]`."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import sympy

_LONG = 1 << 40
_FAR_APART = 1 << 16  # two sizes that differ by more for a long signal grow at different rates


class Clamps:
    """`scales` has the symbols that are multiples of the signal's length."""

    def __init__(self, scales: Mapping[sympy.Symbol, int], example: int) -> None:
        self._scales, self._example = scales, example
        self.removed = cache(self._removed)

    def shortest(self, sizes: Iterable[sympy.Expr]) -> int:
        """The least length at which `removed` changes none of the values of `sizes`."""
        clamped = [size for size in set(sizes) if self.removed(size) != size]

        def is_long_enough(length: int) -> bool:
            return all(self._at(n, length) == self._at(self.removed(n), length) for n in clamped)

        return 1 + bisect_left(range(1, self._example), True, key=is_long_enough)

    def _removed(self, size: Any) -> Any:
        """`size` without the clamps that affect neither the example nor any longer signal."""
        if not size.args:
            return size
        operands = [self.removed(operand) for operand in size.args]
        if type(size).__name__ in ("Min", "Max"):
            long = [self._at(operand, _LONG) for operand in operands]
            if all(value.is_Integer for value in long):
                order = sorted(long, reverse=type(size).__name__ == "Max")
                chosen = operands[long.index(order[0])]
                holds = self._at(chosen, self._example) == self._at(size, self._example)
                if holds and abs(order[0] - order[1]) > _FAR_APART:
                    return chosen
        return size if operands == list(size.args) else size.func(*operands)

    def _at(self, size: Any, length: int) -> Any:
        return size.xreplace({s: sympy.Integer(n * length) for s, n in self._scales.items()})
