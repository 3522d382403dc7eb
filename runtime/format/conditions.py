"""Conditions on the sizes of a model's inputs, outside which its graph would be wrong."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

UNARY: Mapping[str, Callable[..., float]] = {
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
    "not": operator.not_,
}
BINARY: Mapping[str, Callable[..., float]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": math.pow,
    "min": min,
    "max": max,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": operator.and_,
    "or": operator.or_,
}


@dataclass(frozen=True)
class Size:
    """The size of one axis of one input."""

    input: str
    axis: int
    name: str
    """What the text of a condition calls it."""

    def __str__(self) -> str:
        return f"{self.name} (axis {self.axis} of '{self.input}')"


@dataclass(frozen=True)
class Operation:
    """An operator of `UNARY` or `BINARY`, and its operands."""

    operator: str
    operands: tuple["Operation | Size | int | float", ...]


Expression = Operation | Size | int | float


@dataclass(frozen=True)
class Condition:
    """Something that must be true of the inputs' sizes."""

    text: str
    """For people, such as "length % 4 == 0"."""
    reason: str
    """Where the condition comes from, such as a line of the model."""
    test: Operation

    @property
    def sizes(self) -> list[Size]:
        """The sizes that the condition is about."""
        return list(dict.fromkeys(_sizes_in(self.test)))

    def holds(self, shapes: Mapping[str, tuple[int, ...]]) -> bool:
        try:
            return bool(evaluate(self.test, shapes))
        except (ArithmeticError, ValueError):  # such as a size that is divided by zero
            return False

    def __str__(self) -> str:
        return f"{self.text} ({self.reason})"


def _sizes_in(expression: Expression) -> Iterator[Size]:
    if isinstance(expression, Size):
        yield expression
    elif isinstance(expression, Operation):
        for operand in expression.operands:
            yield from _sizes_in(operand)


def evaluate(expression: Expression, shapes: Mapping[str, tuple[int, ...]]) -> float:
    if isinstance(expression, Size):
        return shapes[expression.input][expression.axis]
    if isinstance(expression, Operation):
        function = UNARY.get(expression.operator) or BINARY[expression.operator]
        return function(*(evaluate(operand, shapes) for operand in expression.operands))
    return expression
