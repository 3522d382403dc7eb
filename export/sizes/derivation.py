"""From a trace's guards, which can be hundreds, to the few rules that say the same.

A guard is left out only if it is proved, or if the graph tests it anyway.
"""

import math
import random
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import sympy
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from ssmrt.export.errors import FixedSizeError
from ssmrt.export.sizes.dimensions import Axis, Dimension, Sizes
from ssmrt.export.sizes.exhaustion import follows_from
from ssmrt.export.sizes.formulas import UnsupportedFormulaError
from ssmrt.export.sizes.rules import DECLARED, Rule, SizeRules, sizes_around
from ssmrt.export.tracing.guards import Guard, Guards, Origin
from ssmrt.export.tracing.source_lines import at

Ranges = Mapping[sympy.Symbol, tuple[int, int]]

_UNBOUNDED = sys.maxsize
_SAMPLES = 200


def guards_on(guards: Guards, axes: Sequence[Axis]) -> list[Guard]:
    """`guards` in terms of the dimensions of `axes`. Any other axis has the example's size."""
    free = {(axis.input, axis.index): axis.formula for axis in axes}
    formulas = {
        symbol: free.get((axis.input, axis.index), sympy.Integer(axis.size({})))
        for symbol, axis in guards.symbols.items()
    }
    rewritten = (
        replace(guard, formula=_simplified(part.xreplace(formulas)))
        for guard in guards.made.values()
        for part in sympy.And.make_args(guard.formula)
    )
    return [guard for guard in rewritten if guard.formula.free_symbols]


def as_rule(guard: Guard) -> Rule:
    # Only the file's name, so that an export does not give away the paths of its machine.
    line = guard.line and f"{Path(guard.line.file).name}:{guard.line.number}"
    reason = f"assumed at {line}" if line else "assumed by tracing"
    rule = Rule(guard.formula, reason, is_branch=guard.origin is Origin.MODEL)
    try:
        rule.holds(dict.fromkeys(rule.names, 1))
    except UnsupportedFormulaError as error:
        raise FixedSizeError(
            f"{', '.join(sorted(rule.names))} cannot stay dynamic: the model tests it with "
            f"{error}{at(guard.line)}, which a file cannot do; leave it out of dynamic_shapes"
        ) from None
    return rule


def pinning_guard(guards: Guards, axis: Axis, traced: Sizes) -> Guard | None:
    """The first guard that leaves `axis` no size but the one that it was `traced` at."""
    size = traced.get(axis.dimension, axis.dimension.example)
    others = [n for n in (2 * size, 4 * size, 12 * size, *sizes_around(size)) if n not in (1, size)]
    own = {symbol: a for symbol, a in guards.symbols.items() if a.dimension == axis.dimension}
    for guard in guards.made.values():
        if guard.origin is not Origin.LAYOUT and guard.formula.free_symbols <= own.keys():
            formula = guard.formula.xreplace({symbol: a.formula for symbol, a in own.items()})
            if formula.free_symbols:
                rule = as_rule(replace(guard, formula=formula))
                if not any(rule.holds({axis.dimension.name: other}) for other in others):
                    return guard
    return None


def is_about_one(guard: Guard) -> bool:
    """Whether it only says that some size is not 1."""
    formula = guard.formula
    if guard.origin is Origin.OP and isinstance(formula, sympy.Ne) and 1 in formula.args:
        return True
    at_least_two = dict.fromkeys(formula.free_symbols, (2, _UNBOUNDED))
    return guard.origin is not Origin.RESHAPE and _is_proved(formula, at_least_two)


def derive_rules(guards: Guards, axes: Sequence[Axis]) -> SizeRules:
    rules = SizeRules(tuple(axes))
    bounds = _Bounds(rules.dimensions)
    provisional, others = list[Rule](), list[tuple[Rule, Origin]]()
    for guard in dict.fromkeys(guards_on(guards, axes)):
        rule = as_rule(guard)
        if guard.origin is Origin.LAYOUT or is_about_one(guard):
            provisional.append(rule)
        elif not bounds.absorb(rule):
            others.append((rule, guard.origin))

    rules = rules.enforcing(bounds.rules())
    for rule, origin in others:
        is_needed = origin is not Origin.RESHAPE or _is_broken_somewhere(rule, rules)
        is_known = any(rule.formula == known.formula for known in rules.enforced)
        is_open = is_needed and not is_known and not _is_proved(rule.formula, bounds.ranges)
        if is_open and not follows_from(rule, rules.enforced):
            rules = rules.enforcing([rule])
    unproved = {r.formula: r for r in sorted(provisional, key=lambda rule: rule.is_branch)}
    rules = replace(rules, provisional=tuple(unproved.values()))
    # A branch that no check can reach, such as one for an empty input, is not provisional.
    return rules.enforcing(
        rule
        for rule in rules.provisional
        if rule.is_branch
        and rules.witness(rule) is None
        and not _is_proved(rule.formula, bounds.with_empty)
    )


class _Bounds:
    """The tightest lower and upper bound on each dimension, as the rules that set them."""

    def __init__(self, dimensions: Iterable[Dimension]) -> None:
        self._dimensions = {d.name: d for d in dimensions}
        self._lower = {
            d: (d.minimum, Rule(sympy.true, DECLARED)) for d in self._dimensions.values()
        }
        self._upper = {
            d: (d.maximum, Rule(sympy.true, DECLARED)) for d in self._dimensions.values()
        }

    @property
    def with_empty(self) -> Ranges:
        return {d.symbol: (self._lower[d][0], self._upper[d][0]) for d in self._lower}

    @property
    def ranges(self) -> Ranges:
        """Without size 0, for which an op fails or gives nothing, in the file as in PyTorch."""
        return {symbol: (max(low, 1), high) for symbol, (low, high) in self.with_empty.items()}

    def absorb(self, rule: Rule) -> bool:
        """Narrow the bounds to where `rule` holds, if that is one interval of one dimension."""
        if len(rule.names) > 1:
            return False
        dimension = self._dimensions[min(rule.names)]
        example, sizes = dimension.example, sizes_around(dimension.example)
        low, high = 1, _UNBOUNDED
        for inside, outside in SizeRules((Axis(0, 0, dimension),)).edges(rule):
            is_lower = outside[dimension] < example
            low, high = (inside[dimension], high) if is_lower else (low, inside[dimension])
        is_interval = all(rule.holds({dimension.name: n}) == (low <= n <= high) for n in sizes)
        if not is_interval or not _is_proved(rule.formula, {dimension.symbol: (low, high)}):
            return False
        if low > max(self._lower[dimension][0], 1):
            self._lower[dimension] = (low, rule)
        if high < self._upper[dimension][0]:
            self._upper[dimension] = (high, rule)
        return True

    def rules(self) -> list[Rule]:
        rules = []
        for dimension in self._lower:
            (low, why_low), (high, why_high) = self._lower[dimension], self._upper[dimension]
            if low > 0:
                rules.append(replace(why_low, formula=dimension.symbol >= low))
            if high < _UNBOUNDED:
                rules.append(replace(why_high, formula=dimension.symbol <= high))
        return rules


def _simplified(formula: sympy.Basic) -> sympy.Basic:
    """Undo the ways in which PyTorch's guards hide a simple fact."""
    if isinstance(formula, sympy.Or):
        return sympy.Or(*map(_simplified, formula.args))
    if isinstance(formula, sympy.Eq):
        for size, clamped in (formula.args, formula.args[::-1]):
            kind = type(clamped).__name__
            if kind in ("Min", "Max") and size in clamped.args:  # as from `table[:length]`
                relation = sympy.Le if kind == "Min" else sympy.Ge
                return sympy.And(*(relation(size, other) for other in clamped.args))
    if isinstance(formula, sympy.Eq | sympy.Ne) and all(side.is_integer for side in formula.args):
        shared = set.intersection(*(set(sympy.Mul.make_args(side)) for side in formula.args))
        batch = sympy.Mul(*(factor for factor in shared if factor.is_Symbol))
        terms = (term for side in formula.args for term in sympy.Add.make_args(side))
        width = math.gcd(*(int(term.as_coeff_Mul()[0]) for term in terms)) or 1
        return type(formula)(*(side / batch / width for side in formula.args))
    return formula.canonical if isinstance(formula, sympy.Rel) else formula


def _is_proved(formula: sympy.Basic, ranges: Ranges) -> bool:
    bounds = {
        symbol: ValueRanges(low, int_oo if high == _UNBOUNDED else high)
        for symbol, (low, high) in ranges.items()
    }
    try:
        return bound_sympy(formula, bounds).lower is sympy.true
    except (ArithmeticError, AssertionError, NotImplementedError, RuntimeError):
        return False


def _is_broken_somewhere(rule: Rule, rules: SizeRules) -> bool:
    draw = random.Random(0)
    samples: Iterable[Sizes] = (
        {d: draw.randint(1, 4 * d.example) for d in rules.dimensions if draw.random() < 0.7}
        for _ in range(_SAMPLES)
    )
    return any(rules.broken([rule], sizes) and rules.allows(sizes) for sizes in samples)
