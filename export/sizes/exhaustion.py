"""Proving a rule by trying every size up to one past which nothing new can happen.

A formula of sums, constant multiples, minima, and quotients and remainders by constants is linear
on each class of remainders, once the size has outgrown its constants. So `n % 2 == 0` is shown to
imply `(n + 1) // 2 == n // 2`, which interval arithmetic cannot do.
"""

import math
from collections.abc import Sequence

import sympy

from ssmrt.export.sizes.rules import Rule

_MOST_SIZES = 4096
_DIVISIONS = ("FloorDiv", "CleanDiv", "Mod", "PythonMod")
_PIECEWISE_LINEAR = ("Add", "Min", "Max", "And", "Or", "Not")


def follows_from(rule: Rule, premises: Sequence[Rule]) -> bool:
    """Whether some dimension alone makes `rule` hold wherever the `premises` on it do."""
    for symbol in rule.formula.free_symbols:
        ways = (way for way in sympy.Or.make_args(rule.formula) if way.free_symbols == {symbol})
        claim = Rule(sympy.Or(*ways), rule.reason)
        if claim.formula is sympy.false or (last := _last_size([claim])) is None:
            continue
        given = list[Rule]()
        for premise in (premise for premise in premises if premise.names == {symbol.name}):
            if further := _last_size([claim, *given, premise]):
                given, last = [*given, premise], further
        sizes = ({symbol.name: size} for size in range(1, last))
        if all(claim.holds(n) or not all(premise.holds(n) for premise in given) for n in sizes):
            return True
    return False


def _last_size(rules: Sequence[Rule]) -> int | None:
    """None if there are too many sizes to try, or if a formula is of another kind."""
    period = math.lcm(*(_period(rule.formula) for rule in rules))
    constants = {abs(int(n)) for rule in rules for n in rule.formula.atoms(sympy.Integer)}
    last = 4 * period * (sum(constants) + 1)
    return last if 0 < last <= _MOST_SIZES else None


def _period(formula: sympy.Basic) -> int:
    """0 if it has none."""
    if formula.is_Symbol or formula.is_Integer:
        return 1
    kind, operands = type(formula).__name__, formula.args
    if kind in _DIVISIONS and operands[1].is_Integer:
        return _period(operands[0]) * abs(int(operands[1]))
    is_multiple = kind == "Mul" and len(operands) == 2 and operands[0].is_Integer
    is_linear = is_multiple or kind in _PIECEWISE_LINEAR or isinstance(formula, sympy.Rel)
    return math.lcm(*map(_period, operands)) if is_linear else 0
