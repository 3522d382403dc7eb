"""Recurrences along an axis, as standard `Scan` nodes."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import onnx_ir as ir
import onnxscript
from onnx.defs import OpSchema

from ssmrt.export.tracing.corrections.recording import Table, aten, op, shape_of, type_of, typed

Emit = Callable[..., ir.Value]
"""Adds a node to a step: takes an op's type and its inputs, and gives its output."""


def scan(
    start: ir.Value, rows: Sequence[ir.Value], step: Callable[..., ir.Value], axis: int
) -> Any:
    """Every state that `step(emit, state, *row)` gives, as the `rows` are read along `axis`."""
    like, nodes = rows[0], []
    inputs = [ir.Value(name=f"step.input{n}", type=like.type) for n in range(1 + len(rows))]

    def emit(op_type: str, *operands: ir.Value) -> ir.Value:
        nodes.append(ir.node(op_type, operands))
        nodes[-1].outputs[0].name = f"step.value{len(nodes)}"
        return nodes[-1].outputs[0]

    state = step(emit, *inputs)
    outputs = [state, emit("Identity", state)]
    for value in outputs:
        value.type = like.type
    return _scan_op(len(rows))(
        start,
        *rows,
        body=ir.Graph(inputs, outputs, nodes=nodes, name="step"),
        num_scan_inputs=len(rows),
        **({"scan_input_axes": [axis] * len(rows), "scan_output_axes": [axis]} if axis else {}),
    )[1]


@cache
def _scan_op(count: int) -> Any:
    """torch.onnx gives a node as many outputs as its schema lists, and ONNX's own is variadic."""
    names = ["start", *(f"rows{index}" for index in range(count))]
    schema = OpSchema(
        "Scan",
        "",
        op.version,
        inputs=[OpSchema.FormalParameter(name, "tensor(float)") for name in names],
        outputs=[OpSchema.FormalParameter(name, "tensor(float)") for name in ("last", "all")],
        attributes=[
            OpSchema.Attribute("body", OpSchema.AttrType.GRAPH),
            OpSchema.Attribute("num_scan_inputs", OpSchema.AttrType.INT),
            OpSchema.Attribute("scan_input_axes", OpSchema.AttrType.INTS, required=False),
            OpSchema.Attribute("scan_output_axes", OpSchema.AttrType.INTS, required=False),
        ],
    )
    return onnxscript.values.Op(op, "Scan", schema)


def _accumulated(x: ir.Value, dim: int, neutral: float, step: Callable[..., ir.Value]) -> Any:
    if not (rank := len(shape_of(x))):
        return op.Identity(x)
    axis = dim % rank
    others = op.Concat(op.Shape(x, end=axis), op.Shape(x, start=axis + 1), axis=0)
    return scan(op.Expand(typed(neutral, type_of(x)), others), [x], step, axis)


def _logcumsumexp(x: ir.Value, dim: int) -> Any:
    """torch.onnx subtracts the largest of all entries, so that the early ones underflow."""

    def step(emit: Emit, total: ir.Value, row: ir.Value) -> ir.Value:
        large, small = emit("Max", total, row), emit("Min", total, row)
        gap = emit("Sub", small, large)
        result = emit("Add", large, emit("Softplus", gap))
        return emit("Where", emit("IsNaN", gap), large, result)  # both are the same infinity

    return _accumulated(x, dim, -math.inf, step)


def _cumprod(x: ir.Value, dim: int, dtype: int = -1) -> Any:
    wanted = type_of(x) if type_of(x).is_floating_point() else ir.DataType.INT64
    x = typed(x, wanted if dtype == -1 else ir.DataType(dtype))
    return _accumulated(x, dim, 1, lambda emit, total, row: emit("Mul", total, row))


TRANSLATIONS: Table = {aten.logcumsumexp.default: _logcumsumexp, aten.cumprod.default: _cumprod}
