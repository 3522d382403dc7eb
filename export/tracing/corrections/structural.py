"""Ops of which torch.onnx ignores an option, or takes a special case for the rule."""

import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ssmrt.export.passes.sizes import same_shape
from ssmrt.export.tracing.corrections.recording import (
    Table,
    aten,
    described,
    op,
    shape_of,
    stock,
    type_of,
    typed,
)


def _squeeze(x: ir.Value, dim: int) -> Any:
    """PyTorch leaves an axis alone unless its size is 1."""
    return op.Squeeze(x, [dim]) if len(shape_of(x)) and shape_of(x)[dim] == 1 else op.Identity(x)


def _copy(x: ir.Value, src: ir.Value, non_blocking: bool = False) -> Any:
    """torch.onnx does not broadcast `src`."""
    converted = op.Cast(src, to=type_of(x))
    return converted if same_shape(src, x) else op.Expand(converted, op.Shape(x))


def _roll(x: ir.Value, shifts: Sequence[Any], dims: Sequence[int] = ()) -> Any:
    """torch.onnx cannot shift by a size."""
    if not dims or not any(isinstance(shift, ir.Value) for shift in shifts):
        return stock.core.aten_roll(x, shifts, dims)
    rank = len(shape_of(x))
    for shift, axis in zip(shifts, (dim % rank for dim in dims), strict=True):
        size = op.Shape(x, start=axis, end=axis + 1)
        cut = op.Mod(op.Neg(typed(shift, ir.DataType.INT64)), size)
        x = op.Concat(op.Slice(x, cut, size, [axis]), op.Slice(x, [0], cut, [axis]), axis=axis)
    return x


def _repeat_interleave(x: ir.Value, repeats: Any, dim: int | None = None, **_: object) -> Any:
    """torch.onnx repeats the wrong axis when the count is a size."""
    if not isinstance(repeats, ir.Value):
        return stock.core.aten_repeat_interleave_self_int(x, repeats, dim)
    rank = 1 if dim is None else len(shape_of(x))
    x, axis = (op.Reshape(x, [-1]), 0) if dim is None else (x, dim % rank)
    places = op.Mul(op.Squeeze(op.Shape(x, start=axis, end=axis + 1)), repeats)
    return op.Gather(x, op.Div(op.Range(0, places, 1), repeats), axis=axis)


def _stable_sort(x: ir.Value, stable: bool, dim: int = -1, descending: bool = False) -> Any:
    """ONNX's TopK keeps equal values in their order. onnxruntime's takes no narrow integers."""
    dtype = type_of(x)
    if dtype.is_floating_point() or dtype.bitwidth >= 32:
        return stock.core.aten_sort(x, dim, descending)
    values, indices = stock.core.aten_sort(typed(x, ir.DataType.INT32), dim, descending)
    return op.Cast(values, to=dtype), indices


def _cropped(src: ir.Value, index: ir.Value) -> Any:
    """PyTorch scatters the corner of `src` that `index` covers. ONNX needs them to be alike."""
    if src.shape == index.shape or not len(shape_of(index)):
        return src
    corner = op.Slice(src, [0] * len(shape_of(index)), op.Shape(index))
    return described(corner, type_of(src), index.shape)


def _scatter(x: ir.Value, dim: int, index: ir.Value, src: ir.Value) -> Any:
    return stock.core.aten_scatter_src(x, dim, index, _cropped(src, index))


def _scatter_add(x: ir.Value, dim: int, index: ir.Value, src: ir.Value) -> Any:
    return stock.core.aten_scatter_add(x, dim, index, _cropped(src, index))


def _scatter_reduce(
    x: ir.Value, dim: int, index: ir.Value, src: ir.Value, reduce: str, include_self: bool = True
) -> Any:
    """torch.onnx writes the last value in place of the mean."""
    src, dtype = _cropped(src, index), type_of(x)
    if reduce != "mean":
        return stock.core.aten_scatter_reduce(x, dim, index, src, reduce, include_self)
    ones = [described(op.Expand(typed(1, dtype), op.Shape(v)), dtype, v.shape) for v in (x, src)]
    total, count = (
        stock.core.aten_scatter_reduce(whole, dim, index, part, "sum", include_self)
        for whole, part in ((x, src), ones)
    )
    return op.Div(
        total if dtype.is_floating_point() else op.Sub(total, op.Mod(total, count)), count
    )


def _average_pool(
    x: ir.Value,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    axes: int,
) -> Any:
    """torch.onnx ignores `divisor_override`."""
    pool = stock.nn.aten_avg_pool2d if axes == 2 else stock.nn.aten_avg_pool3d
    if divisor_override is None:
        return pool(x, kernel_size, stride, padding, ceil_mode, count_include_pad)
    if ceil_mode:
        raise NotImplementedError("ONNX has no pooling with both ceil_mode and divisor_override")
    window = math.prod(kernel_size) ** (axes // len(kernel_size))
    mean = pool(x, kernel_size, stride, padding, False, True)
    return op.Mul(mean, typed(window / divisor_override, type_of(x)))


def _baddbmm(x: ir.Value, a: ir.Value, b: ir.Value, beta: Any = 1, alpha: Any = 1) -> Any:
    """With a beta of 0, `x` is often uninitialised, and its NaNs must not show."""
    if beta != 0:
        return stock.core.aten_baddbmm(x, a, b, beta, alpha)
    return op.Mul(op.MatMul(a, b), typed(alpha, type_of(a)))


def _hamming_window(length: Any, dtype: int = -1, **_: object) -> Any:
    """ONNX's own starts at 2 / 23, and PyTorch's at 0.08."""
    height, floor = (typed(number, ir.DataType.FLOAT) for number in (0.92, 0.08))
    window = op.Add(op.Mul(op.HannWindow(length), height), floor)
    return window if dtype == -1 else op.Cast(window, to=dtype)


TRANSLATIONS: Table = {
    aten.squeeze.dim: _squeeze,
    aten.copy.default: _copy,
    aten.roll.default: _roll,
    aten.repeat_interleave.self_int: _repeat_interleave,
    aten.sort.stable: _stable_sort,
    aten.scatter.src: _scatter,
    aten.scatter_add.default: _scatter_add,
    aten.scatter_reduce.two: _scatter_reduce,
    aten.avg_pool2d.default: lambda *args, **kwargs: _average_pool(*args, **kwargs, axes=2),
    aten.avg_pool3d.default: lambda *args, **kwargs: _average_pool(*args, **kwargs, axes=3),
    aten.baddbmm.default: _baddbmm,
    aten.hamming_window.default: _hamming_window,
}
