"""A tensor as a set of numbers that each token has, and the order in which it holds the tokens.

Each axis is a product of factors. Some count the batch or the tokens, and may be free. The others
are features, of fixed size. A cell stands for one combination of the features: a whole (batch,
tokens) slice of the tensor. It says which channel of which part that slice is, and in which order
its tokens lie. So a node that moves features moves cells, and one that moves tokens relabels them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ssmrt.export.passes.editing import Size
from ssmrt.export.passes.sizes import is_equal, probe, product

CELL = np.dtype([("part", np.int32), ("channel", np.int32), ("order", np.int32)])
LOST = -1
"""The order of a cell whose tokens lie in no order that the ops know."""

Cells = NDArray[Any]


class NotFollowedError(Exception):
    """A node does something that cells cannot describe."""


def require(condition: object) -> None:
    if not condition:
        raise NotFollowedError


class Role(Enum):
    FEATURE = auto()
    BATCH = auto()
    TOKENS = auto()
    LINES = auto()
    """The outer of two factors that count the tokens together."""
    IN_LINE = auto()
    """The inner of those."""


@dataclass(frozen=True)
class Factor:
    role: Role
    size: Size


Axis = tuple[Factor, ...]
"""Outermost first. No factor has size 1."""


@dataclass(frozen=True)
class Layout:
    axes: tuple[Axis, ...]
    cells: Cells
    """With an axis for each of the tensor's, as long as its features."""

    @property
    def factors(self) -> list[Factor]:
        return [factor for axis in self.axes for factor in axis]

    @property
    def is_settled(self) -> bool:
        """Whether every token is in its own place."""
        return not self.cells["order"].any()

    def roles(self, axis: int) -> list[Role]:
        """Those of the axis's factors that are not features."""
        return [factor.role for factor in self.axes[axis] if factor.role is not Role.FEATURE]

    def with_cells(self, cells: Cells) -> "Layout":
        """Axes may change their number of features, if those are their outermost factor."""
        axes = []
        for axis, old, new in zip(self.axes, self.cells.shape, cells.shape, strict=True):
            rest = axis[old > 1 :]
            require(new == old or (new and all(f.role is not Role.FEATURE for f in rest)))
            axes.append(axis if new == old else (*features(new), *rest))
        return Layout(tuple(axes), cells)


def features(count: int) -> Axis:
    return (Factor(Role.FEATURE, count),) if count > 1 else ()


def size_of(axis: Sequence[Factor]) -> Size:
    return product([factor.size for factor in axis])


def feature_count(axis: Sequence[Factor]) -> int:
    return probe(size_of([factor for factor in axis if factor.role is Role.FEATURE])) or 1


def is_same_axis(first: Axis, second: Axis) -> bool:
    return len(first) == len(second) and all(
        a.role is b.role and is_equal(a.size, b.size) for a, b in zip(first, second, strict=True)
    )


def reshaped(factors: Sequence[Factor], cells: Cells, shape: Sequence[Size]) -> Layout:
    """The same elements in `shape`. Estimates propose each axis's factors; algebra proves them."""
    pending, axes = _joined(factors), []
    for index, size in enumerate(shape):
        axis: list[Factor] = []
        rest = probe(size) or 0
        while rest != 1:
            require(pending and rest)
            factor = pending.pop(0)
            count = probe(factor.size) or 0
            require(count)
            if rest % count and factor.role is Role.TOKENS:
                inner = next((n for n in shape[index + 1 :] if n != 1), 1)
                require(not axis and is_equal(product([size, inner]), factor.size))
                pending.insert(0, Factor(Role.IN_LINE, inner))
                factor, count = Factor(Role.LINES, size), rest
            elif rest % count:
                require(factor.role is Role.FEATURE and count % rest == 0)
                pending.insert(0, Factor(Role.FEATURE, count // rest))
                factor, count = Factor(Role.FEATURE, rest), rest
            axis.append(factor)
            rest //= count
        require(is_equal(size_of(axis), size))
        axes.append(tuple(axis))
    require(not pending)
    return Layout(tuple(axes), cells.reshape([feature_count(axis) for axis in axes]))


def _joined(factors: Sequence[Factor]) -> list[Factor]:
    joins = {(Role.FEATURE, Role.FEATURE): Role.FEATURE, (Role.LINES, Role.IN_LINE): Role.TOKENS}
    joined: list[Factor] = []
    for factor in factors:
        if joined and (role := joins.get((joined[-1].role, factor.role))):
            joined.append(Factor(role, size_of([joined.pop(), factor])))
        else:
            joined.append(factor)
    return joined
