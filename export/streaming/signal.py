"""The part of a tensor that one run holds."""

from dataclasses import dataclass, replace
from typing import Self

import sympy

from ssmrt.custom_ops.onnx.builder.tensor import Operand, Size, Tensor, concat, maximum, minimum
from ssmrt.export.analysis.axis_flow import ITEMS
from ssmrt.export.streaming.clock import Clock
from ssmrt.export.streaming.editor import choose, typed


@dataclass(frozen=True)
class Signal:
    """A run of the frames `a` to `b` holds the steps from `rate * a + lo` to `rate * b + hi`.

    So successive runs overlap by `hi - lo` steps. Steps outside the whole tensor hold any values.
    If `lo` is positive, the steps that the first run leaves out are zeros.
    """

    data: Tensor
    clock: Clock
    sizes: tuple[sympy.Expr, ...]
    """The shape, but on `axis` the elements for each frame."""
    axis: int
    run: sympy.Expr | None
    """As in `Along`: the elements of a frame that lie together, or None if all steps are equal."""
    rate: int
    lo: int
    hi: int
    has_zeros_before: bool = False
    """Whether the steps before the start of the whole tensor are known to be zeros."""

    @property
    def shape(self) -> list[sympy.Expr]:
        shape = list(self.sizes)
        shape[self.axis] *= ITEMS + sympy.Rational(self.hi - self.lo, self.rate)
        return [sympy.expand(size) for size in shape]

    @property
    def is_padded_with_zeros(self) -> bool:
        return self.has_zeros_before or self.lo >= 0

    def holding(self, data: Tensor) -> Self:
        """The same steps of another tensor of this shape."""
        return replace(self, data=typed(data, self.clock.declared(self.shape)))

    def reshaping(self, data: Tensor) -> Self:
        """As `holding`, for a tensor with the same elements in another shape."""
        shape = self.shape
        shape[self.axis] = sympy.Integer(-1)
        return self.holding(data.reshape(*map(self.clock.size, shape)))

    def shifted(self, steps: int) -> Self:
        """The same values, as those of a tensor that has `steps` more at its start."""
        has_zeros = steps >= 0 and self.is_padded_with_zeros
        return replace(self, lo=self.lo + steps, hi=self.hi + steps, has_zeros_before=has_zeros)

    def between(self, lo: int, hi: int) -> Self:
        """The steps from other offsets, which must not reach further ahead."""
        if (lo, hi) == (self.lo, self.hi):
            return self
        if self.run is None:
            moved = replace(self, lo=lo, hi=hi)
            if hi - lo == self.hi - self.lo:
                return moved
            one = self.data.narrow(self.axis, 0, 1)
            return moved.holding(one.expand(*map(self.clock.size, moved.shape)))
        assert hi <= self.hi
        moved = replace(self, lo=lo, hi=hi, has_zeros_before=self.is_padded_with_zeros)
        if self.sizes[self.axis] != self.rate:
            return moved.reshaping(self._on_its_own_axis().between(lo, hi).data)
        longer = self._reaching_back(self.lo - lo) if lo < self.lo else self
        if (longer.lo, longer.hi) == (lo, hi):
            return moved.holding(longer.data)
        return moved.holding(longer.data.narrow(self.axis, lo - longer.lo, hi - self.hi or None))

    def indices(self, landmark: int = 0) -> Tensor:
        """The index in the whole tensor of each step, in one dimension."""
        return self.clock.indices(self.rate, self.lo, self.hi, landmark)

    def filled(self, is_replaced: Tensor, value: Operand) -> Self:
        """With `value` at the steps for which `is_replaced`, which has one dimension, is true."""
        return replace(self, has_zeros_before=False).holding(
            choose(self.along(is_replaced), value, self.data)
        )

    def padded(self, value: float, *, start: bool, length: Tensor | None) -> Self:
        """With `value` before the `start`, and from `length` on."""
        result, has_zeros = self, self.is_padded_with_zeros
        if start and self.lo < 0 and (value or not has_zeros):
            result, has_zeros = result.filled(self.indices() < 0, value), not value
        if length is not None:
            result = result.filled(self.indices() >= length, value)
        return replace(result, has_zeros_before=has_zeros)

    def at(self, indices: Tensor) -> Tensor:
        """The steps with these indices in the whole tensor, or the nearest ones that are here."""
        places = indices - self.clock.start(self.rate, self.lo)
        last = self.clock.size(self.shape[self.axis] - 1)
        return self.data.take(clipped(places, 0, last), self.axis)

    def along(self, steps: Tensor) -> Tensor:
        """A tensor with one element for each step, shaped to broadcast against this one."""
        trailing = len(self.sizes) - 1 - self.axis
        return steps.unsqueeze(*range(1, 1 + trailing)) if trailing else steps

    def _reaching_back(self, steps: int) -> Self:
        """The padding becomes state later. It must continue the steps that no two runs share."""
        longer, overlap = replace(self, lo=self.lo - steps), self.hi - self.lo
        if not overlap:
            return longer.holding(self.data.pad(self.axis, steps, 0))
        body = replace(self, hi=self.lo).holding(self.data.narrow(self.axis, 0, -overlap))
        tail = self.data.narrow(self.axis, -overlap, None)
        return longer.holding(concat([body._reaching_back(steps).data, tail], self.axis))

    def _on_its_own_axis(self) -> Self:
        """Time may share its axis with sizes outside and inside it, as in (batch * time)."""
        assert self.run is not None
        axis, rate = self.axis, sympy.Integer(self.rate)
        parts = (sympy.cancel(self.sizes[axis] / self.run), rate, sympy.cancel(self.run / rate))
        sizes = (*self.sizes[:axis], *parts, *self.sizes[axis + 1 :])
        return replace(self, sizes=sizes, axis=axis + 1, run=rate).reshaping(self.data)


def clipped(x: Tensor, least: Size, most: Size) -> Tensor:
    return maximum(minimum(x, most), least)
