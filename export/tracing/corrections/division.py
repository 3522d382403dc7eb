"""Quotients and remainders, of tensors and of sizes.

torch.onnx rounds a quotient before it takes the floor, divides integers as fp32, and truncates the
quotient of sizes, so that `-(-length // 4)` rounds down.
"""

import operator
from typing import Any

import onnx_ir as ir

from ssmrt.export.passes.editing import constant
from ssmrt.export.tracing.corrections.recording import Table, aten, op, stock, type_of, typed

Operand = ir.Value | float


def _promoted(a: Operand, b: Operand) -> tuple[Any, Any, ir.DataType]:
    """As PyTorch promotes: reals win over integers, tensors over scalars, and then the wider."""

    def rank(x: Operand) -> tuple[bool, int, int, ir.DataType]:
        if not isinstance(x, ir.Value):
            is_real = isinstance(x, float)
            return is_real, 0, 0, ir.DataType.FLOAT if is_real else ir.DataType.INT64
        dtype = type_of(x)
        return dtype.is_floating_point(), 1 if x.shape == () else 2, dtype.bitwidth, dtype

    dtype = max(rank(a), rank(b))[-1]
    return typed(a, dtype), typed(b, dtype), dtype


def _has_wrong_sign(truncated: Any, b: Any, dtype: ir.DataType) -> Any:
    """Whether a remainder that has the dividend's sign lacks the divisor's."""
    return op.Less(op.Mul(op.Sign(truncated), op.Sign(b)), typed(0, dtype))


def _remainder(a: Operand, b: Operand) -> Any:
    a, b, dtype = _promoted(a, b)
    if not dtype.is_floating_point():
        return op.Mod(a, b)
    truncated = op.Mod(a, b, fmod=1)
    return op.Where(_has_wrong_sign(truncated, b, dtype), op.Add(truncated, b), truncated)


def _floor_divide(a: Operand, b: Operand) -> Any:
    is_natural = _is_natural(a) and _is_natural(b)
    a, b, dtype = _promoted(a, b)
    if not dtype.is_floating_point():
        return op.Div(a if is_natural else op.Sub(a, op.Mod(a, b)), b)
    truncated = op.Mod(a, b, fmod=1)
    quotient = op.Round(op.Div(op.Sub(a, truncated), b))
    floor = op.Sub(quotient, op.Cast(_has_wrong_sign(truncated, b, dtype), to=dtype))
    return op.Where(op.Equal(b, typed(0, dtype)), op.Div(a, b), floor)


def _is_natural(x: Operand | None) -> bool:
    """Whether `x` is made of sizes in a way that cannot be negative. Then one Div is enough."""
    if not isinstance(x, ir.Value):
        return x is not None and x >= 0
    if (array := constant(x)) is not None:
        return bool((array >= 0).all())
    node = x.producer()
    if node is None or node.op_type not in ("Shape", "Squeeze", "Add", "Mul", "Div"):
        return False
    return node.op_type == "Shape" or (x.shape == () and all(map(_is_natural, node.inputs)))


def _divide(a: Operand, b: Operand, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    a, b, dtype = _promoted(a, b)
    if dtype.is_floating_point():
        return stock.core.aten_trunc(op.Div(a, b)) if rounding_mode else op.Div(a, b)
    if rounding_mode:
        return op.Div(a, b)
    return op.Div(typed(a, ir.DataType.FLOAT), typed(b, ir.DataType.FLOAT))


def _bitwise_and(a: Operand, b: Operand) -> Any:
    """torch.onnx fails on `length & 1`."""
    return stock.core.aten_bitwise_and(*_promoted(a, b)[:2])


TRANSLATIONS: Table = {
    operator.and_: _bitwise_and,
    operator.floordiv: _floor_divide,
    aten.floor_divide.default: _floor_divide,
    aten.floor_divide.Scalar: _floor_divide,
    aten.div.Tensor_mode: _divide,
    aten.div.Scalar_mode: _divide,
    operator.mod: _remainder,
    aten.remainder.Tensor: _remainder,
    aten.remainder.Scalar: _remainder,
    aten.remainder.Scalar_Tensor: _remainder,
}
