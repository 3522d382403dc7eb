"""Seeing a tensor as a matrix with a row for each token, and as a linear function of another."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ssmrt.export.passes.editing import (
    constant,
    folded,
    has_shapes,
    integers,
    kind,
    made_by,
    operand,
    shape_of,
    source,
)
from ssmrt.export.passes.regions import RESHAPES


@dataclass(frozen=True)
class Projection:
    """`x @ weight + bias`."""

    x: ir.Value
    weight: NDArray[Any]
    bias: NDArray[Any]


def views_of(value: ir.Value) -> Iterator[ir.Value]:
    """`value`, and the tensors before it that hold the same rows, in its type or a narrower one."""
    yield value
    while (node := made_by(value, "Cast", *RESHAPES)) and has_shapes(node):
        earlier = source(node)
        is_exact = earlier.dtype == value.dtype or (
            value.dtype == ir.DataType.FLOAT
            and earlier.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
        )
        if not is_exact or shape_of(earlier)[-1:] != shape_of(value)[-1:]:
            return
        yield (value := earlier)


def rows_of(value: ir.Value) -> ir.Value:
    """The earliest of those views."""
    return [*views_of(value)][-1]


def projection_of(value: ir.Value) -> Projection | None:
    """The nearest linear layer of which `value` is some columns."""
    value = rows_of(value)
    node = made_by(value, "Add", "Gemm", "MatMul", "Slice", "Split")
    if node is None or not has_shapes(node):
        return None
    if kind(node) in ("Gemm", "MatMul"):
        return _product(node)
    if kind(node) == "Add":
        position = int(constant(node.inputs[1]) is not None)
        bias = constant(node.inputs[position])
        found = None if bias is None else projection_of(source(node, 1 - position))
        if found is None or bias is None or not bias.size == len(found.bias) in bias.shape[-1:]:
            return None
        if bias.dtype != found.bias.dtype:
            return None
        return Projection(found.x, found.weight, found.bias + bias.reshape(-1))
    columns = _columns(node, value)
    found = columns and projection_of(source(node))
    return Projection(found.x, found.weight[:, columns], found.bias[columns]) if found else None


def _product(node: ir.Node) -> Projection | None:
    attributes, weight = node.attributes, folded(node.inputs[1])
    factors = {attributes.get_float(name, 1.0) for name in ("alpha", "beta")}
    is_transposed = attributes.get_int("transA", 0)
    if weight is None or weight.ndim != 2 or is_transposed or factors != {1}:
        return None
    weight = weight.T if attributes.get_int("transB", 0) else weight
    bias = constant(node.inputs[2]) if operand(node, 2) else np.zeros_like(weight[0])
    is_plain = bias is not None and bias.shape == weight.shape[1:]
    return Projection(source(node), weight, bias) if is_plain and bias is not None else None


def _columns(node: ir.Node, value: ir.Value) -> slice | None:
    """What a Slice or a Split takes of the last axis."""
    last = ([-1], [len(shape_of(value)) - 1])
    if kind(node) == "Split":
        widths = [shape_of(output)[-1] for output in node.outputs[: (value.index() or 0) + 1]]
        known = [width for width in widths if isinstance(width, int)]
        is_last = [node.attributes.get_int("axis", 0)] in last and known == widths
        return slice(sum(known[:-1]), sum(known)) if is_last else None
    starts, ends, axes = (integers(operand(node, index)) for index in (1, 2, 3))
    is_dense = operand(node, 4) is None or integers(node.inputs[4]) == [1]
    return slice(starts[0], ends[0]) if starts and ends and axes in last and is_dense else None
