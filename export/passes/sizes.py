"""Comparing sizes that are formulas of PyTorch's symbols.

Two sizes count as equal only if algebra shows it. Trying values proves nothing: `Min(64, length)`
is 64 at every large length. An unknown size equals no size, not even another unknown one.
"""

import math
import re
import zlib
from collections.abc import Sequence
from functools import cache

import onnx_ir as ir
import sympy

from ssmrt.export.passes.editing import Size, integers, made_by, source

_SYMBOL = re.compile(r"\b[A-Za-z_]\w*\b(?!\()")


def difference(first: Size, second: Size) -> int | None:
    """`first - second`, if that is the same whatever the inputs' sizes."""
    return _integer(_formula(first) - _formula(second))


def is_equal(first: Size, second: Size) -> bool:
    estimate = probe(first)
    if estimate is None or estimate != probe(second):
        return False
    return first == second or difference(first, second) == 0


def product(sizes: Sequence[Size]) -> Size:
    factors = [size for size in sizes if size != 1]
    if all(isinstance(size, int) for size in factors):
        return volume(factors) if 0 not in factors else 0
    if len(factors) == 1:
        return factors[0]
    is_known = all(probe(size) is not None for size in factors)
    return ir.SymbolicDim("*".join(f"({size})" for size in factors) if is_known else None)


def size_held(value: ir.Value | None) -> Size:
    """The one integer in `value`, as far as the nodes that compute it tell."""
    if (known := integers(value)) and len(known) == 1:
        return known[0]
    if view := made_by(value, "Reshape", "Squeeze", "Unsqueeze"):
        return size_held(view.inputs[0])
    if (node := made_by(value, "Shape")) and (shape := source(node).shape) is not None:
        sizes = shape.dims[node.attributes.get_int("start", 0) : node.attributes.get_int("end")]
        return sizes[0] if len(sizes) == 1 else ir.SymbolicDim(None)
    if node := made_by(value, "Add", "Sub", "Mul", "Div"):
        first, second = (size_held(given) for given in node.inputs)
        # Div rounds towards zero, and so does // on what is not negative.
        if None not in (probe(first), probe(second)) and (
            node.op_type != "Div" or (_formula(first) / _formula(second)).is_nonnegative
        ):
            sign = {"Add": "+", "Sub": "-", "Mul": "*", "Div": "//"}[node.op_type]
            return ir.SymbolicDim(f"({first}){sign}({second})")
    return ir.SymbolicDim(None)


def ratio(first: Size, second: Size) -> int | None:
    """`first / second`, if that is the same whole number whatever the inputs' sizes."""
    return _integer(_formula(first) / _formula(second))


def same_shape(first: ir.Value, second: ir.Value) -> bool:
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return False
    return all(difference(a, b) == 0 for a, b in zip(first.shape, second.shape, strict=True))


def probe(size: Size) -> int | None:
    """The value of `size` when every symbol is a large prime. It is an estimate, not a proof."""
    if isinstance(size, int):
        return size
    return None if size.value is None else _at_primes(size.value)


def volume(shape: Sequence[Size]) -> int:
    """An estimate of the number of elements, good for telling which tensor is larger."""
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
        # The estimates only proposed these runs.
        if _integer(_product(before, runs[0]) - _product(after, runs[1])) != 0:
            return None
        groups.append(runs)
    return groups


def _product(shape: Sequence[Size], axes: Sequence[int]) -> sympy.Expr:
    return sympy.Mul(*(_formula(shape[axis]) for axis in axes))


def _integer(formula: sympy.Expr) -> int | None:
    simplest = formula if formula.is_Integer else sympy.expand(formula)
    return int(simplest) if simplest.is_Integer else None


def _formula(size: Size) -> sympy.Expr:
    if isinstance(size, int):
        return sympy.Integer(size)
    return sympy.Dummy() if size.value is None else _parsed(size.value)


@cache
def _parsed(text: str) -> sympy.Expr:
    """A function that sympy does not know stays a function of which nothing is known."""
    names = _SYMBOL.findall(text)
    symbols = {name: sympy.Symbol(name, integer=True, nonnegative=True) for name in names}
    try:
        return sympy.parse_expr(text, symbols)
    except (SyntaxError, TypeError, ValueError):
        return sympy.Symbol(text)


@cache
def _at_primes(text: str) -> int | None:
    formula = _parsed(text)
    primes = {
        symbol: sympy.Integer(sympy.nextprime(10**6 + zlib.crc32(symbol.name.encode()) % 10**8))
        for symbol in formula.free_symbols
    }
    return _integer(formula.xreplace(primes))
