"""Storing an fp32 graph's matrices in the 16 bits that the checkpoint has them in.

Each is followed by a Cast to fp32. Stock onnxruntime folds that when it opens the file, and our
provider's kernels convert the weights as they read them. No weight changes its value.
"""

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray

from ssmrt.export.passes.editing import insert, kind, operand, shape_of
from ssmrt.models.checkpoint.weights import Scale, Storage

_NARROW = {torch.bfloat16: ir.DataType.BFLOAT16, torch.float16: ir.DataType.FLOAT16}
_WIDE = ir.DataType.FLOAT
_PARAMETER_PREFIX = "model."
_ROWS_AT_ONCE = 1024

_Floats = NDArray[np.float32]


def narrow_weights(model: ir.Model, storage: Storage) -> None:
    """A matrix that 16 bits cannot hold, such as one with a merged adapter, stays in fp32."""
    types = [narrow for stored, narrow in _NARROW.items() if stored in storage.types]
    for name, value in list(model.graph.initializers.items()):
        tensor = value.const_value
        if tensor is None or tensor.dtype != _WIDE or len(tensor.shape) < 2 or not tensor.size:
            continue
        scale = storage.scales.get(name.removeprefix(_PARAMETER_PREFIX), 1.0)
        for dtype in types:
            if _narrow(value, dtype, 1.0) or (scale != 1.0 and _narrow(value, dtype, scale)):
                break


def _narrow(value: ir.Value, dtype: ir.DataType, scale: Scale) -> bool:
    """Stores `value` / `scale` as `dtype`, if that loses nothing. Its readers undo both."""
    assert value.const_value is not None
    wide, readers = value.const_value, list(value.consumers())
    shape = wide.shape.numpy()
    rows = wide.numpy().reshape(-1, shape[-1])
    if scale != 1.0 and not all(_is_linear_layer(node, value) for node in readers):
        return False
    factors = _row_factors(scale, len(rows))
    parts = [slice(first, first + _ROWS_AT_ONCE) for first in range(0, len(rows), _ROWS_AT_ONCE)]

    def unscaled(part: slice) -> NDArray[np.generic]:
        with np.errstate(all="ignore"):  # what overflows is not equal to what it was
            return np.asarray(rows[part] / factors[part, None], dtype.numpy())

    def restored(part: slice) -> _Floats:
        return unscaled(part).astype(np.float32) * factors[part, None]

    def whole() -> ir.TensorProtocol:
        return ir.Tensor(np.concatenate(list(map(unscaled, parts))).reshape(shape))

    if not all(np.array_equal(restored(part), rows[part]) for part in parts):
        return False
    value.const_value = ir.LazyTensor(whole, dtype=dtype, shape=ir.Shape(shape), name=value.name)
    value.type = ir.TensorType(dtype)
    for node in readers:
        _read_as_fp32(node, value)
        if scale != 1.0:
            _scale_outputs(node, factors)
    return True


def _row_factors(scale: Scale, rows: int) -> _Floats:
    counts, factors = zip(*(scale if isinstance(scale, tuple) else ((rows, scale),)), strict=True)
    return np.repeat(np.array(factors, np.float32), counts)


def _is_linear_layer(node: ir.Node, weight: ir.Value) -> bool:
    is_by_rows = kind(node) == "Gemm" and node.attributes.get_int("transB", 0) == 1
    return is_by_rows and operand(node, 1) is weight


def _read_as_fp32(node: ir.Node, weight: ir.Value) -> None:
    """A lookup converts only the rows that it picks."""
    if kind(node) == "Gather":
        _append(node.outputs[0], "Cast", to=_WIDE)
        node.outputs[0].type = weight.type
        return
    upcast = insert(node, "Cast", [weight], {"to": _WIDE}, shape=shape_of(weight), dtype=_WIDE)
    upcast.name = f"{node.outputs[0].name}.{weight.name}"
    for index, given in enumerate(node.inputs):
        if given is weight:
            node.replace_input_with(index, upcast)


def _scale_outputs(layer: ir.Node, factors: _Floats) -> None:
    """The bias already has its own scale, so it is added afterwards."""
    assert layer.graph is not None
    product, bias = layer.outputs[0], operand(layer, 2)
    name = f"{product.name}.scale"
    is_uniform = (factors == factors[0]).all()
    scale = ir.val(name, const_value=ir.tensor(factors[:1] if is_uniform else factors, name=name))
    layer.graph.register_initializer(scale)
    layer.resize_inputs(2)
    if bias is not None:
        _append(product, "Add", bias)
    _append(product, "Mul", scale)


def _append(value: ir.Value, op_type: str, *others: ir.Value, **attributes: int) -> None:
    """Puts an elementwise node between `value` and all its readers."""
    producer = value.producer()
    assert producer is not None
    result = ir.val(f"{value.name}.{op_type.lower()}", _WIDE, value.shape)
    value.replace_all_uses_with(result)
    producer.append(ir.node(op_type, [value, *others], attributes, outputs=[result]))
