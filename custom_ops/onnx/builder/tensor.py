"""Symbolic tensors that read like numpy's and leave standard ONNX nodes behind."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from ssmrt.custom_ops.onnx.builder.scope import current_scope

BOOL, FLOAT, INT64 = ir.DataType.BOOL, ir.DataType.FLOAT, ir.DataType.INT64
KEEP = 0  # in a reshape: the size that this axis already has
_END = 2**63 - 1

Operand: TypeAlias = "Tensor | float"
Size: TypeAlias = "Tensor | int"  # known while tracing, or an int64 tensor of shape (1,)
Projection: TypeAlias = "Callable[[Tensor], Tensor]"  # from (rows, inputs) to (rows, outputs)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A traced value. Only a function's inputs know any of their sizes; the rest know a rank."""

    value: ir.Value
    dtype: ir.DataType
    shape: tuple[int | None, ...]

    @property
    def rank(self) -> int:
        return len(self.shape)

    def size(self, axis: int) -> Size:
        known = self.shape[axis]
        return self.measure(axis) if known is None else known

    def fixed_size(self, axis: int) -> int:
        """A size that the body cannot be built without."""
        known = self.shape[axis]
        if known is None:
            raise ValueError(
                f"axis {axis % self.rank} of input {self.value.name} must have a fixed size"
            )
        return known

    def measure(self, axis: int) -> Tensor:
        """The size of an axis at run time, so that the body does not depend on an example's."""
        start = axis % self.rank
        return node("Shape", self, start=start, end=start + 1, dtype=INT64, rank=1)

    def to(self, dtype: ir.DataType) -> Tensor:
        if dtype == self.dtype:
            return self
        return Tensor(node("Cast", self, to=int(dtype)).value, dtype, self.shape)

    def reshape(self, *sizes: Size) -> Tensor:
        # A size that turns out to be zero at run time must not be read as KEEP.
        literal = any(isinstance(size, Tensor) for size in sizes) and KEEP not in sizes
        return node("Reshape", self, vector(sizes), allowzero=int(literal), rank=len(sizes))

    def reshape_like(self, other: Tensor) -> Tensor:
        shape = node("Shape", other, dtype=INT64, rank=1)
        return node("Reshape", self, shape, allowzero=1, rank=other.rank)

    def expand(self, *sizes: Size) -> Tensor:
        return node("Expand", self, vector(sizes), rank=max(self.rank, len(sizes)))

    def unsqueeze(self, *axes: int) -> Tensor:
        return node("Unsqueeze", self, vector(axes), rank=self.rank + len(axes))

    def squeeze(self, *axes: int) -> Tensor:
        return node("Squeeze", self, vector(axes), rank=self.rank - len(axes))

    def permute(self, *axes: int) -> Tensor:
        return node("Transpose", self, perm=axes)

    def swap(self, first: int = -2, second: int = -1) -> Tensor:
        axes = list(range(self.rank))
        axes[first], axes[second] = axes[second], axes[first]
        return self.permute(*axes)

    def take(self, index: Tensor, axis: int = 0) -> Tensor:
        return node("Gather", self, index, axis=axis, rank=self.rank + index.rank - 1)

    def narrow(self, axis: int, start: Size | None, stop: Size | None, step: int = 1) -> Tensor:
        bounds = vector([0 if start is None else start]), vector([_END if stop is None else stop])
        return node("Slice", self, *bounds, vector([axis]), None if step == 1 else vector([step]))

    def pad(self, axis: int, before: Size, after: Size) -> Tensor:
        """Add zeros at both ends of one axis."""
        lead, rest = [0] * (axis % self.rank), [0] * (self.rank - 1 - axis % self.rank)
        return node("Pad", self, vector([*lead, before, *rest, *lead, after, *rest]))

    def sum(self, axis: int, *, keep: bool = False) -> Tensor:
        return self._reduce("ReduceSum", axis, keep)

    def mean(self, axis: int, *, keep: bool = False) -> Tensor:
        return self._reduce("ReduceMean", axis, keep)

    def max(self, axis: int, *, keep: bool = False) -> Tensor:
        return self._reduce("ReduceMax", axis, keep)

    def _reduce(self, op_type: str, axis: int, keep: bool) -> Tensor:
        axes = vector([axis % self.rank])
        return node(op_type, self, axes, keepdims=int(keep), rank=self.rank - (not keep))

    def cumsum(self, axis: int, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
        along = constant(axis % self.rank, INT64)
        return node("CumSum", self, along, exclusive=int(exclusive), reverse=int(reverse))

    def __getitem__(self, key: slice | tuple[EllipsisType, slice]) -> Tensor:
        """`x[a:b]` cuts the first axis and `x[..., a:b]` the last."""
        axis, cut = (0, key) if isinstance(key, slice) else (-1, key[1])
        return self.narrow(axis, cut.start, cut.stop, cut.step or 1)

    def __add__(self, other: Operand) -> Tensor:
        return elementwise("Add", self, other)

    def __radd__(self, other: float) -> Tensor:
        return elementwise("Add", self, other)

    def __sub__(self, other: Operand) -> Tensor:
        return elementwise("Sub", self, other)

    def __rsub__(self, other: float) -> Tensor:
        return elementwise("Sub", other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return elementwise("Mul", self, other)

    def __rmul__(self, other: float) -> Tensor:
        return elementwise("Mul", self, other)

    def __truediv__(self, other: Operand) -> Tensor:
        return elementwise("Div", self, other)

    def __rtruediv__(self, other: float) -> Tensor:
        return elementwise("Div", other, self)

    # ONNX rounds an integer quotient towards zero: use // only on numbers that are not negative.
    __floordiv__, __rfloordiv__ = __truediv__, __rtruediv__

    def __neg__(self) -> Tensor:
        return self * -1  # CoreML has no Neg

    def __matmul__(self, other: Tensor) -> Tensor:
        return elementwise("MatMul", self, other)

    def __lt__(self, other: Operand) -> Tensor:
        return elementwise("Less", self, other, dtype=BOOL)

    def __le__(self, other: Operand) -> Tensor:
        return elementwise("LessOrEqual", self, other, dtype=BOOL)

    def __gt__(self, other: Operand) -> Tensor:
        return elementwise("Greater", self, other, dtype=BOOL)

    def __ge__(self, other: Operand) -> Tensor:
        return elementwise("GreaterOrEqual", self, other, dtype=BOOL)

    def equals(self, other: Operand) -> Tensor:
        return elementwise("Equal", self, other, dtype=BOOL)

    def __and__(self, other: Tensor) -> Tensor:
        return elementwise("And", self, other)

    def __bool__(self) -> bool:
        raise TypeError("a traced tensor has no truth value: use `where` or `branch`")


def node(
    op_type: str,
    first: Tensor,
    *rest: Tensor | None,
    dtype: ir.DataType | None = None,
    rank: int | None = None,
    name: str | None = None,
    **attributes: float | str | tuple[int, ...],
) -> Tensor:
    """Any op. Its result has the first input's type and rank unless told otherwise."""
    inputs = [first.value, *(None if tensor is None else tensor.value for tensor in rest)]
    while inputs[-1] is None:
        inputs.pop()
    key = (op_type, *inputs, *attributes.items())
    (value,) = current_scope().add(op_type, inputs, attributes, name=name, key=key)
    return Tensor(value, dtype or first.dtype, (None,) * (first.rank if rank is None else rank))


def constant(values: ArrayLike, dtype: ir.DataType = FLOAT) -> Tensor:
    array = np.array(values, dtype=dtype.numpy())
    key = (dtype, array.shape, array.tobytes())
    (value,) = current_scope().add("Constant", [], {"value": ir.Tensor(array)}, key=key)
    return Tensor(value, dtype, array.shape)


def _promote(operands: Sequence[Operand]) -> list[Tensor]:
    dtype = next((x.dtype for x in operands if isinstance(x, Tensor)), FLOAT)
    return [x if isinstance(x, Tensor) else constant(x, dtype) for x in operands]


def elementwise(op_type: str, *operands: Operand, dtype: ir.DataType | None = None) -> Tensor:
    tensors = _promote(operands)
    return node(op_type, *tensors, dtype=dtype, rank=max(x.rank for x in tensors))


def where(condition: Tensor, if_true: Operand, if_false: Operand) -> Tensor:
    choices = _promote([if_true, if_false])
    rank = max(x.rank for x in (condition, *choices))
    return node("Where", condition, *choices, dtype=choices[0].dtype, rank=rank)


def minimum(first: Operand, second: Operand) -> Tensor:
    return elementwise("Min", first, second)


def maximum(first: Operand, second: Operand) -> Tensor:
    return elementwise("Max", first, second)


def concat(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    return tensors[0] if len(tensors) == 1 else node("Concat", *tensors, axis=axis)


def split(tensor: Tensor, sizes: Tensor, count: int) -> list[Tensor]:
    """The `count` parts of the first axis that have these `sizes`."""
    if count == 1:
        return [tensor]
    values = current_scope().add("Split", [tensor.value, sizes.value], {}, outputs=count)
    return [Tensor(value, tensor.dtype, (None,) * tensor.rank) for value in values]


def projection(matrix: Tensor) -> Projection:
    """matrix: (outputs, inputs)."""
    return lambda rows: node("Gemm", rows, matrix, transB=1)


def vector(sizes: Sequence[Size]) -> Tensor:
    """Sizes as one int64 tensor. Neighbours that are known share a constant."""
    parts: list[Tensor] = []
    known: list[int] = []
    for size in sizes:
        if isinstance(size, Tensor):
            parts += [constant(known, INT64), size] if known else [size]
            known = []
        else:
            known.append(size)
    return concat([*parts, constant(known, INT64)] if known else parts)


def scalar(size: Size) -> Tensor:
    # Not a Squeeze: onnxruntime can free a view too early when its tensor came from another
    # provider's node, as sizes and cast indices do on a GPU. No body takes a view of those.
    return size.take(constant(0, INT64)) if isinstance(size, Tensor) else constant(size, INT64)


def arange(stop: Size, start: Size = 0) -> Tensor:
    return node("Range", scalar(start), scalar(stop), scalar(1), rank=1)


def zeros(*sizes: Size) -> Tensor:
    return constant(0).expand(*sizes)


def ceil_div(count: Tensor, divisor: Size) -> Tensor:
    return (count + (divisor - 1)) // divisor


def top_indices(scores: Tensor, count: int) -> Tensor:
    """Where the `count` largest scores lie along the last axis; ties go to the lower index."""
    inputs = [scores.value, vector([count]).value]
    _, indices = current_scope().add("TopK", inputs, {"axis": -1}, outputs=2)
    return Tensor(indices, INT64, (None,) * scores.rank)


def inverse(order: Tensor) -> Tensor:
    """The permutation that undoes `order`."""
    return node("ScatterND", order, order.unsqueeze(1), arange(order.measure(0)))
