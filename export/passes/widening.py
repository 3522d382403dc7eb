"""Turn a 16-bit graph into the fp32 graph of the same weights.

onnxruntime has no bf16 arithmetic on the CPU, so this is how such a graph is checked there.
"""

import numpy as np
import onnx_ir as ir

from ssmrt.custom_ops.onnx import attach_bodies

_NARROW = (ir.DataType.BFLOAT16, ir.DataType.FLOAT16)
_WIDE = ir.DataType.FLOAT


def widen(model: ir.Model) -> None:
    """Our nodes get new bodies. Weights are converted one at a time, as they are saved."""
    for graph in model.graphs():
        values = [*graph.inputs, *graph.initializers.values()]
        for node in graph:
            values += node.outputs
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR:
                    node.attributes[name] = ir.AttrTensor(name, _wide(attribute.as_tensor()))
                elif name in ("to", "dtype") and attribute.value in _NARROW:
                    node.attributes[name] = ir.AttrInt64(name, _WIDE)
        for value in values:
            if value.dtype in _NARROW:
                value.type = ir.TensorType(_WIDE)
            if value.const_value is not None:
                value.const_value = _wide(value.const_value)
    attach_bodies(model)


def _wide(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if tensor.dtype not in _NARROW:
        return tensor
    return ir.LazyTensor(
        lambda: ir.Tensor(tensor.numpy().astype(np.float32)),
        dtype=_WIDE,
        shape=ir.Shape(tensor.shape.numpy()),
        name=tensor.name,
    )
