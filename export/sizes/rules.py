"""The sizes at which a traced graph is right, as rules on its free dimensions."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import sympy

from ssmrt.export.sizes.dimensions import Axis, Dimension, Sizes
from ssmrt.export.sizes.formulas import to_expression, to_text
from ssmrt.runtime.format.conditions import Condition, Expression, Operation, Size

DECLARED = "from dynamic_shapes"
_NEAR = 64
_LARGEST = 1 << 40


@dataclass(frozen=True)
class Rule:
    formula: sympy.Basic
    """In terms of `Dimension.symbol`."""
    reason: str
    is_branch: bool = False
    """Whether the model's own code does something else where the rule is broken."""

    @cached_property
    def names(self) -> frozenset[str]:
        """Those of its dimensions."""
        return frozenset(symbol.name for symbol in self.formula.free_symbols)

    def holds(self, values: Mapping[str, int]) -> bool:
        return self._condition.holds({name: (values[name],) for name in self.names})

    def condition(self, sizes: Mapping[sympy.Symbol, Expression]) -> Condition:
        return _condition(to_expression(self.formula, sizes), self.reason)

    @cached_property
    def _condition(self) -> Condition:
        return self.condition({s: Size(s.name, 0, s.name) for s in self.formula.free_symbols})


@dataclass(frozen=True)
class SizeRules:
    axes: tuple[Axis, ...]
    enforced: tuple[Rule, ...] = ()
    provisional: tuple[Rule, ...] = ()
    """Rules that are likely not to matter, such as PyTorch's habit of assuming that a size is not
    1. The check breaks each one, and those that then turn out to matter are enforced."""

    @cached_property
    def dimensions(self) -> list[Dimension]:
        return list(dict.fromkeys(axis.dimension for axis in self.axes))

    def enforcing(self, rules: Iterable[Rule]) -> Self:
        enforced = tuple(dict.fromkeys((*self.enforced, *rules)))
        provisional = tuple(rule for rule in self.provisional if rule not in enforced)
        return replace(self, enforced=enforced, provisional=provisional)

    def broken(self, rules: Iterable[Rule], sizes: Sizes) -> list[Rule]:
        """A dimension that `sizes` leaves out has the example's size."""
        values = {d.name: sizes.get(d, d.example) for d in self.dimensions}
        return [rule for rule in rules if not rule.holds(values)]

    def allows(self, sizes: Sizes) -> bool:
        is_empty = any(axis.size(sizes) < 1 for axis in self.axes)
        return not is_empty and not self.broken(self.enforced, sizes)

    def nearest(self, dimension: Dimension, target: int) -> int:
        """The size nearest `target` that the rules on `dimension` alone allow; if there is any
        choice, not the example's."""
        own = [rule for rule in self.enforced if rule.names == {dimension.name}]
        multiples = (dimension.example * factor // 8 for factor in range(1, 17))
        candidates = {*multiples, *sizes_around(target)} - {dimension.example, 0}
        for size in sorted(candidates, key=lambda size: (abs(size - target), size)):
            if not self.broken(own, {dimension: size}):
                return size
        return dimension.example

    def edges(self, rule: Rule) -> Iterator[tuple[Sizes, Sizes]]:
        """Pairs of adjacent sizes, the first inside `rule` and the second outside: for each of its
        dimensions, the nearest pair on either side of the example."""
        for dimension in (d for d in self.dimensions if d.name in rule.names):
            for step in (-1, 1):
                if pair := self._edge(rule, dimension, step):
                    yield {dimension: pair[0]}, {dimension: pair[1]}

    def _edge(self, rule: Rule, dimension: Dimension, step: int) -> tuple[int, int] | None:
        inside = dimension.example
        for outside in (
            size for size in sizes_around(inside)[::step] if (size - inside) * step > 0
        ):
            if self.broken([rule], {dimension: outside}):
                while abs(outside - inside) > 1:
                    middle = (inside + outside) // 2
                    is_outside = self.broken([rule], {dimension: middle})
                    inside, outside = (inside, middle) if is_outside else (middle, outside)
                return inside, outside
            inside = outside
        return None

    def witness(self, rule: Rule) -> Sizes | None:
        """Allowed sizes that break `rule`, with as few dimensions changed as will do."""
        if self.broken([rule], {}):
            return {}
        dimensions = [d for d in self.dimensions if d.name in rule.names]
        alone = ({d: size} for d in dimensions for size in sizes_around(d.example))
        smallest = {d: min(self.nearest(d, 1), d.example) for d in dimensions}
        everything = {d: min(self.nearest(d, 1), d.example) for d in self.dimensions}
        candidates = (*alone, smallest, everything)
        return next((s for s in candidates if self.broken([rule], s) and self.allows(s)), None)

    def conditions(self, input_names: Sequence[str]) -> tuple[Condition, ...]:
        """The enforced rules and what the axes' declarations promise, in terms of the inputs."""
        conditions, values = [], dict[sympy.Symbol, Expression]()
        for axis in sorted(self.axes, key=lambda axis: not axis.is_plain):
            name, symbol = input_names[axis.input], axis.dimension.symbol
            is_first = symbol not in values
            label = axis.name if axis.is_plain and is_first else f"{name}.shape[{axis.index}]"
            size: Expression = Size(name, axis.index, label)
            if not is_first:
                same = Operation("==", (size, to_expression(axis.formula, values)))
                conditions.append(_condition(same, f"both are {axis.dimension.name}"))
                continue
            if axis.offset:
                size = Operation("-" if axis.offset > 0 else "+", (size, abs(axis.offset)))
            if axis.scale > 1:
                divides = Operation("==", (Operation("%", (size, axis.scale)), 0))
                conditions.append(_condition(divides, f"{DECLARED}, as {axis.name}"))
                size = Operation("//", (size, axis.scale))
            values[symbol] = size
        return (*conditions, *(rule.condition(values) for rule in self.enforced))


def sizes_around(size: int) -> list[int]:
    """Sizes to search, in rising order: every small one, every one near `size`, and ever fewer
    beyond."""
    sizes = {*range(1, _NEAR), *range(max(size - _NEAR, 1), size + _NEAR)}
    far = _NEAR
    while far < _LARGEST:
        sizes.add(far)
        far += far // 8 if far < 4 * size else far
    return sorted(sizes)


def _condition(test: Expression, reason: str) -> Condition:
    assert isinstance(test, Operation)
    return Condition(to_text(test), reason, test)
