"""Storing the filters of dense convolutions in 8 bits.

Our provider multiplies them in 8 bits on a CPU. onnxruntime dequantises them as it loads the file.
A 1x1 convolution on channels-last data never gets here: it has become a linear layer.
"""

import math

import numpy as np
import onnx_ir as ir

from ssmrt.export.errors import ExportError
from ssmrt.export.passes.editing import KERNEL_TYPES, insert, insert_constant, kind

# Shorter filters, such as depthwise ones and a stem's, are few bytes and suffer most from rounding.
_FEWEST_WEIGHTS = 64
_SMALLEST_BLOCK = 32


def find_filters(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.initializers.values() if _is_dense_filter(value)]


def store_in_8_bits(graph: ir.Graph, filters: ir.Value) -> None:
    """Each filter is cut into equal blocks, and each block has a scale."""
    assert filters.const_value is not None
    shape = filters.const_value.shape.numpy()
    size = math.prod(shape[1:])
    block = next(count for count in range(_SMALLEST_BLOCK, size + 1) if size % count == 0)
    weights = filters.const_value.numpy().astype(np.float32).reshape(-1, block)
    scales = np.abs(weights).max(1, keepdims=True) / 127
    if not np.isfinite(scales).all():
        raise ExportError(f"{filters.name} is not finite; export without quantisation")
    integers = np.rint(weights / np.where(scales > 0, scales, 1)).clip(-127, 127).astype(np.int8)

    def stored(suffix: str, array: np.ndarray) -> ir.Value:
        name = f"{filters.name}.{suffix}"
        graph.register_initializer(value := ir.val(name, const_value=ir.tensor(array, name=name)))
        return value

    first, blocks, fp32 = graph[0], weights.shape, ir.DataType.FLOAT
    new = insert(first, "Cast", [stored("int8", integers)], {"to": fp32}, shape=blocks, dtype=fp32)
    new = insert(first, "Mul", [new, stored("scales", scales)], shape=blocks)
    new = insert(first, "Reshape", [new, insert_constant(first, shape)], shape=shape)
    if (dtype := filters.const_value.dtype) != fp32:
        new = insert(first, "Cast", [new], {"to": dtype}, shape=shape, dtype=dtype)
    filters.replace_all_uses_with(new)


def _is_dense_filter(value: ir.Value) -> bool:
    tensor = value.const_value
    if tensor is None or tensor.dtype not in KERNEL_TYPES or not value.uses():
        return False
    is_filter = all(kind(n) in ("Conv", "ConvTranspose") and at == 1 for n, at in value.uses())
    is_private = not (value.is_graph_input() or value.is_graph_output())
    return is_filter and is_private and math.prod(tensor.shape.numpy()[1:]) >= _FEWEST_WEIGHTS
