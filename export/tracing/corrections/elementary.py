"""Elementary functions. torch.onnx writes their textbook formulas, which cancel or overflow."""

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch

from ssmrt.export.tracing.corrections.recording import Table, aten, op, stock, type_of, typed


def _signbit(x: ir.Value) -> Any:
    if not type_of(x).is_floating_point():
        return stock.core.aten_signbit(x)
    return op.Or(op.Less(x, 0.0), op.Less(op.Reciprocal(x), 0.0))  # 1 / -0 is -inf


def _atan2(y: ir.Value, x: ir.Value) -> Any:
    rise, run = op.Abs(y), op.Abs(x)
    # 0 / 0 counts as 0, and inf / inf as 1.
    slope = op.Where(op.Equal(rise, run), op.Sign(rise), op.Div(rise, run))
    angle = op.Atan(slope)
    angle = op.Where(_signbit(x), op.Sub(typed(math.pi, type_of(x)), angle), angle)
    return op.Where(_signbit(y), op.Neg(angle), angle)


def _hypot(x: ir.Value, y: ir.Value) -> Any:
    a, b = op.Abs(x), op.Abs(y)
    large, small = op.Max(a, b), op.Min(a, b)
    ratio = op.Where(op.Equal(a, b), op.Sign(a), op.Div(small, large))
    return op.Mul(large, op.Sqrt(op.Add(op.Mul(ratio, ratio), typed(1, type_of(x)))))


def _log1p(x: ir.Value) -> Any:
    """Scaling by x / ((1 + x) - 1) undoes the rounding of 1 + x."""
    one = typed(1, type_of(x))
    total = op.Add(x, one)
    log, kept = op.Log(total), op.Sub(total, one)
    corrected = op.Where(op.Equal(kept, x), log, op.Mul(log, op.Div(x, kept)))
    return op.Where(op.Equal(total, one), x, corrected)


def _expm1(x: ir.Value) -> Any:
    """Near zero it is tanh(x / 2) * (exp(x) + 1), in which nothing cancels."""
    half, one = (typed(number, type_of(x)) for number in (0.5, 1))
    power = op.Exp(x)
    near_zero = op.Mul(op.Tanh(op.Mul(x, half)), op.Add(power, one))
    return op.Where(op.Less(op.Abs(x), half), near_zero, op.Sub(power, one))


def _log_sigmoid(x: ir.Value) -> Any:
    return op.Neg(op.Softplus(op.Neg(x)))


def _logaddexp(a: ir.Value, b: ir.Value, log_of_base: float = 1.0) -> Any:
    zero, scale = (typed(number, type_of(a)) for number in (0, log_of_base))
    gap = op.Where(op.Equal(a, b), zero, op.Abs(op.Sub(a, b)))  # inf - inf is NaN
    return op.Add(op.Max(a, b), op.Div(op.Softplus(op.Neg(op.Mul(gap, scale))), scale))


def _logaddexp2(a: ir.Value, b: ir.Value) -> Any:
    return _logaddexp(a, b, math.log(2))


def _erfc(x: ir.Value) -> Any:
    tail = op.Mul(op.Exp(op.Neg(op.Mul(x, x))), _erfcx_tail(x))
    return op.Where(op.Less(x, 1.5), op.Sub(typed(1, type_of(x)), op.Erf(x)), tail)


def _erfcx(x: ir.Value) -> Any:
    near = op.Mul(op.Exp(op.Mul(x, x)), op.Sub(typed(1, type_of(x)), op.Erf(x)))
    return op.Where(op.Less(x, 1.5), near, _erfcx_tail(x))


def _erfcx_tail(x: ir.Value) -> Any:
    """Laplace's continued fraction. From 1.5 on, 16 terms are within 1e-5 of it."""
    denominator = x
    for term in range(16, 0, -1):
        denominator = op.Add(x, op.Div(typed(term / 2, type_of(x)), denominator))
    return op.Div(typed(math.pi**-0.5, type_of(x)), denominator)


def _round_size(x: ir.Value, digits: int | None = None) -> Any:
    if digits is not None:
        raise NotImplementedError("a size can be rounded only to a whole number")
    return op.Cast(op.Round(x), to=ir.DataType.INT64)


def _real(translation: Callable[..., Any]) -> Callable[..., Any]:
    """These take integers too, and torch.onnx does not always convert them first."""

    def translate(*operands: Any) -> Any:
        types = [type_of(x) for x in operands if type_of(x).is_floating_point()]
        dtype = max(types, key=lambda dtype: dtype.bitwidth, default=ir.DataType.FLOAT)
        return translation(*(typed(x, dtype) for x in operands))

    return translate


TRANSLATIONS: Table = {
    round: _round_size,
    aten.signbit.default: _signbit,
    torch.ops.prims.signbit.default: _signbit,
    aten.atan2.default: _real(_atan2),
    aten.hypot.default: _hypot,
    aten.log1p.default: _real(_log1p),
    **dict.fromkeys((aten.expm1.default, aten.special_expm1.default), _real(_expm1)),
    aten.log_sigmoid.default: _log_sigmoid,
    aten.logaddexp.default: _logaddexp,
    aten.logaddexp2.default: _logaddexp2,
    **dict.fromkeys((aten.erfc.default, aten.special_erfc.default), _real(_erfc)),
    aten.special_erfcx.default: _real(_erfcx),
}
