"""What a translation writes with."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import onnxscript
import torch
from onnxscript.function_libs.torch_lib import ops

Table = dict[Callable[..., Any], Callable[..., Any]]

aten = torch.ops.aten
# While torch.onnx translates, these take and return graph values, whatever their annotations say.
op: Any = onnxscript.opset18
stock: Any = ops


def type_of(value: ir.Value) -> ir.DataType:
    """The type of an argument of a translation. Values made inside one have none yet."""
    assert value.dtype is not None
    return value.dtype


def shape_of(value: ir.Value) -> ir.Shape:
    assert value.shape is not None
    return value.shape


def described(value: ir.Value, dtype: ir.DataType, shape: ir.Shape | None) -> Any:
    """`value`, fit to be the argument of another translation."""
    value.dtype, value.shape = dtype, shape
    return value


def typed(operand: ir.Value | float, dtype: ir.DataType) -> Any:
    """A number or a graph value, as a graph value of `dtype`."""
    if isinstance(operand, ir.Value):
        if operand.dtype == dtype:
            return operand
        return described(op.Cast(operand, to=dtype), dtype, operand.shape)
    return op.Constant(value=ir.tensor(operand, dtype=dtype))
