"""Branches that come and go as a size grows, such as `if length % 2:`, and sizes on each side."""

import itertools
import linecache
from collections.abc import Iterator, Sequence

import sympy

from ssmrt.export.sizes.derivation import as_rule
from ssmrt.export.sizes.dimensions import Dimension, Sizes
from ssmrt.export.sizes.rules import Rule, SizeRules
from ssmrt.export.tracing.guards import Guard, Origin

_SPAN = 256
_MOST_CANDIDATES = 1024
_DIVISIBLE = 2**12 * 3**2 * 5 * 7


def is_periodic(guard: Guard, rules: SizeRules) -> bool:
    """An assertion does not count: the model has no other side there."""
    code = guard.line and linecache.getline(guard.line.file, guard.line.number).split()
    if guard.origin is not Origin.MODEL or (code and code[0] == "assert"):
        return False
    rule = as_rule(guard)
    for dimension in _dimensions(rules, [rule]):
        sizes = range(dimension.example, dimension.example + _SPAN)
        sides = itertools.groupby(bool(rules.broken([rule], {dimension: n})) for n in sizes)
        if len(list(sides)) > 3:
            return True
    return False


def sides(rules: SizeRules, branches: Sequence[Rule], sizes: Sizes) -> tuple[bool, ...]:
    return tuple(not rules.broken([branch], sizes) for branch in branches)


def sizes_on_each_side(rules: SizeRules, branches: Sequence[Rule]) -> list[Sizes]:
    """Allowed sizes near the example's, one for each way through `branches` that is found."""

    def distinct(candidates: Iterator[Sizes]) -> list[Sizes]:
        found = dict[tuple[bool, ...], Sizes]()
        for sizes in filter(rules.allows, itertools.islice(candidates, _MOST_CANDIDATES)):
            found.setdefault(sides(rules, branches, sizes), sizes)
        return list(found.values())

    choices = [distinct({d: n} for n in _near(d)) for d in _dimensions(rules, branches)]
    together = itertools.product(*choices)
    return distinct({d: n for each in choice for d, n in each.items()} for choice in together)


def remainders(rules: SizeRules, branches: Sequence[Rule], sizes: Sizes) -> int:
    """How many of `branches` go another way at `sizes` than at sizes that everything divides."""
    divisible = dict.fromkeys(rules.dimensions, _DIVISIBLE)
    pairs = zip(sides(rules, branches, sizes), sides(rules, branches, divisible), strict=True)
    return sum(here != there for here, there in pairs)


def excludes_one_remainder(rules: SizeRules, branch: Rule, inside: Sizes) -> bool:
    """As `length % 4 != 0` does, and `length % 4 == 0` does not."""
    if not isinstance(branch.formula, sympy.Rel):
        return False
    gap, dimensions = branch.formula.lhs - branch.formula.rhs, _dimensions(rules, [branch])
    moved = ({**inside, d: n} for d in dimensions for n in _near(d)[: _SPAN // 4])
    outside = (sizes for sizes in moved if rules.broken([branch], sizes))
    values = ({d.symbol: sympy.Integer(s.get(d, d.example)) for d in dimensions} for s in outside)
    return len(set(map(gap.xreplace, values))) <= 1


def union(regions: Sequence[Sequence[Rule]]) -> sympy.Basic:
    """That all the rules of some region hold. It is simply true if they leave nothing out."""
    flags = dict[sympy.Basic, sympy.Symbol]()

    def flag(rule: Rule) -> sympy.Basic:
        if (opposite := negation(rule.formula)) in flags:
            return ~flags[opposite]
        return flags.setdefault(rule.formula, sympy.Dummy())

    either = sympy.simplify_logic(sympy.Or(*(sympy.And(*map(flag, region)) for region in regions)))
    return either.xreplace({symbol: formula for formula, symbol in flags.items()})


def negation(formula: sympy.Basic) -> sympy.Basic:
    return formula.negated if isinstance(formula, sympy.Rel) else sympy.Not(formula)


def _dimensions(rules: SizeRules, among: Sequence[Rule]) -> list[Dimension]:
    return [d for d in rules.dimensions if any(d.name in rule.names for rule in among)]


def _near(dimension: Dimension) -> list[int]:
    """Larger sizes come first, since a model that halves a size may have none to spare."""
    example = dimension.example
    sizes = [*range(example, example + _SPAN), *range(example - 1, example - _SPAN, -1)]
    return [size for size in sizes if max(dimension.minimum, 2) <= size <= dimension.maximum]
