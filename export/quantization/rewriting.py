"""Putting quantised matrices in the place of a graph's weights."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import NameFixPass
from torch import Tensor

from ssmrt.custom_ops import quantized_moe
from ssmrt.custom_ops.onnx import attach_bodies
from ssmrt.export.passes.editing import (
    OUR,
    constant,
    insert,
    insert_constant,
    kind,
    only_reader,
    operand,
    replace,
    shape_of,
    source,
)
from ssmrt.export.quantization.matrices import EXPERTS, Matrix, split_sizes


def rewrite(model: ir.Model, tiles: Mapping[str, Tensor], matrices: Sequence[Matrix]) -> None:
    """Give each matrix's users its `tiles`, found by its name, and attach the new nodes' bodies."""
    graph = model.graph
    output_names = [value.name for value in graph.outputs]
    for matrix in matrices:
        weight = _initializer(graph, f"{matrix.name}.tiles", tiles[matrix.name].numpy())
        for node in matrix.users:
            if kind(node) == "Gather":
                _rewrite_lookup(node, matrix, weight)
            elif kind(node) in (EXPERTS, OUR + quantized_moe.op_type):
                node.op_type = quantized_moe.op_type
                node.replace_input_with(node.inputs.index(matrix.value), weight)
            else:
                _rewrite_product(node, matrix, weight)
    for name in [name for name, value in graph.initializers.items() if not value.uses()]:
        if not graph.initializers[name].is_graph_output():
            del graph.initializers[name]
    NameFixPass()(model)  # the branches of an If number their new values alike
    for value, output_name in zip(graph.outputs, output_names, strict=True):
        value.name = output_name
    attach_bodies(model)


def _initializer(graph: ir.Graph, name: str, array: NDArray[Any]) -> ir.Value:
    if name not in graph.initializers:
        graph.register_initializer(ir.val(name, const_value=ir.tensor(array, name=name)))
    return graph.initializers[name]


def _rewrite_lookup(node: ir.Node, matrix: Matrix, weight: ir.Value) -> None:
    ids, old = source(node, 1), node.outputs[0]
    shape, int32, fp32 = shape_of(old), ir.DataType.INT32, ir.DataType.FLOAT
    if ids.dtype != int32:
        # The cast alone would turn the id 2**32 + 5 into 5. Clipped, it stays out of range.
        # onnxruntime's Clip is wrong for large int64 values, so this one works on doubles.
        fp64 = ir.DataType.DOUBLE
        ends = [insert_constant(node, np.array(end)) for end in (-1.0, 2.0**31 - 1)]
        ids = insert(node, "Cast", [ids], {"to": fp64}, shape=shape[:-1], dtype=fp64)
        ids = insert(node, "Clip", [ids, *ends], shape=shape[:-1], dtype=fp64)
        ids = insert(node, "Cast", [ids], {"to": int32}, shape=shape[:-1], dtype=int32)
    assert isinstance(shape[-1], int) and old.dtype is not None
    sizes = {"rows": matrix.rows, "width": shape[-1]}
    new = insert(node, OUR + "QuantizedEmbedding", [weight, ids], sizes, shape=shape, dtype=fp32)
    if old.dtype != fp32:
        new = insert(node, "Cast", [new], {"to": old.dtype}, shape=shape, dtype=old.dtype)
    replace(old, new)


def _rewrite_product(node: ir.Node, matrix: Matrix, weight: ir.Value) -> None:
    assert node.graph is not None
    x, old, rows = source(node), node.outputs[0], matrix.rows
    *tokens, outputs = shape_of(old)
    bias = constant(operand(node, 2))
    inputs = [x, weight]
    if bias is not None:
        inputs.append(insert_constant(node, bias[:rows].astype(np.float32)))
    first = insert(node, OUR + "QuantizedLinear", inputs, {"features": rows}, shape=(*tokens, rows))
    if rows == outputs:
        replace(old, first)
        return

    stored = constant(matrix.value)
    assert stored is not None
    kept = np.array((stored if matrix.transposed else stored.T)[:, rows:], order="C")
    shape = (*tokens, kept.shape[1])
    rest = insert(
        node, "MatMul", [x, _initializer(node.graph, f"{matrix.name}.kept", kept)], shape=shape
    )
    if bias is not None:
        rest = insert(
            node, "Add", [rest, insert_constant(node, np.array(bias[rows:]))], shape=shape
        )

    split = only_reader(old, "Split")
    borders = list(accumulate(split_sizes(split) or [])) if split else []
    if split is None or rows not in borders:
        replace(old, insert(node, "Concat", [first, rest], {"axis": -1}, shape=shape_of(old)))
        return
    count = borders.index(rows) + 1
    parts = [
        *_split(node, first, split.outputs[:count]),
        *_split(node, rest, split.outputs[count:]),
    ]
    for part, new in zip(split.outputs, parts, strict=True):
        replace(part, new)


def _split(before: ir.Node, value: ir.Value, like: Sequence[ir.Value]) -> Sequence[ir.Value]:
    if len(like) == 1:
        return [value]
    sizes = insert_constant(before, np.array([shape_of(part)[-1] for part in like], np.int64))
    node = ir.node("Split", [value, sizes], {"axis": -1}, num_outputs=len(like))
    for output, part in zip(node.outputs, like, strict=True):
        output.type, output.shape = part.type, part.shape
    before.prepend(node)
    return node.outputs
