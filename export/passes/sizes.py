"""Comparing sizes that are formulas, by trying them on large primes.

Two formulas of PyTorch's symbols that agree there are equal, bar a coincidence that the check of
the finished file would catch.
"""

import math
import zlib
from collections.abc import Sequence
from functools import cache

import onnx_ir as ir
import sympy

from ssmrt.export.passes.editing import Size


def probe(size: Size, trial: int = 0) -> int | None:
    """The value of `size` in one of several trials, or None if it is not known."""
    if isinstance(size, int):
        return size
    return None if size.value is None else _evaluate(size.value, trial)


@cache
def _evaluate(formula: str, trial: int) -> int | None:
    size = ir.SymbolicDim(formula)
    try:
        value = size.evaluate({name: _prime(name, trial) for name in size.free_symbols()})
    except ValueError:
        return None
    return value if isinstance(value, int) else None


def _prime(symbol: str, trial: int) -> int:
    return int(sympy.nextprime(10**6 + zlib.crc32(f"{symbol} {trial}".encode()) % 10**8))


def difference(first: Size, second: Size) -> int | None:
    """`first - second`, if that is the same whatever the inputs' sizes."""
    found = set()
    for trial in range(2):
        a, b = probe(first, trial), probe(second, trial)
        found.add(None if a is None or b is None else a - b)
    return found.pop() if len(found) == 1 else None


def volume(shape: Sequence[Size]) -> int:
    """A stand-in for the number of elements, good for telling which tensor is larger."""
    return math.prod(probe(size) or 1 for size in shape)


def reshape_groups(
    before: Sequence[Size], after: Sequence[Size]
) -> list[tuple[list[int], list[int]]] | None:
    """The runs of axes that a reshape turns into one another. Axes of size 1 are in none."""
    sides = [[(axis, probe(n)) for axis, n in enumerate(s) if n != 1] for s in (before, after)]
    groups = []
    while any(sides):
        runs: tuple[list[int], list[int]] = ([], [])
        products = [1, 1]
        while not runs[0] or products[0] != products[1]:
            side = int(products[0] > products[1])
            if not sides[side]:
                return None
            axis, size = sides[side].pop(0)
            if not size:
                return None
            runs[side].append(axis)
            products[side] *= size
        groups.append(runs)
    return groups
