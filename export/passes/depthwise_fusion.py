"""Turn a depthwise Conv, with its bias and batch norm, into one `DepthwiseConv`."""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ssmrt.export.passes.activations import activation_of
from ssmrt.export.passes.editing import (
    KERNEL_TYPES,
    OUR,
    Attribute,
    constant,
    insert,
    insert_constant,
    kind,
    nodes_of,
    only_reader,
    operand,
    readers,
    replace,
    shape_of,
    source,
)

Weights = NDArray[Any]

# Between 1x1 convolutions, ours lost at 7x7 and won at 13x13 (two AVX-512 cores).
_MANY_TAPS = 13 * 13


def fuse_depthwise(model: ir.Model, *, everywhere: bool = False) -> None:
    """Unless `everywhere`, a Conv stays where onnxruntime's own would be faster."""
    for conv in nodes_of(model, "Conv"):
        parameters = _parameters(conv)
        if parameters is None or not (everywhere or _is_faster(conv, parameters[0])):
            continue
        weight, bias, result = _with_batch_norm(*parameters, conv.outputs[0])
        attributes: dict[str, Attribute] = {}
        for name in ("strides", "dilations", "pads"):
            if values := conv.attributes.get_ints(name):
                attributes[name] = list(values)
        inputs = [source(conv), insert_constant(conv, weight)]
        inputs += [insert_constant(conv, bias)] if bias.any() else []
        shape = shape_of(conv.outputs[0])
        replace(result, insert(conv, OUR + "DepthwiseConv", inputs, attributes, shape=shape))


def _parameters(conv: ir.Node) -> tuple[Weights, Weights] | None:
    """The filters and the bias in fp32, if `conv` is one that the op can run."""
    weight = constant(conv.inputs[1])
    if weight is None or weight.ndim > 4 or weight.shape[1] != 1:
        return None
    bias = np.zeros(len(weight)) if operand(conv, 2) is None else constant(conv.inputs[2])
    is_grouped = conv.attributes.get_int("group") not in (None, 1)
    has_own_pads = conv.attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
    if bias is None or not is_grouped or not has_own_pads or source(conv).dtype not in KERNEL_TYPES:
        return None
    return weight[:, 0].astype(np.float32), bias.astype(np.float32)


def _is_faster(conv: ir.Node, weight: Weights) -> bool:
    """Whether the whole model gains, which is not the same as the node alone.

    onnxruntime keeps a chain of 2-D fp32 convolutions in a blocked layout, and a node of ours
    makes it convert out and back. That cost MobileNetV3, EfficientNet-B0 and BlazeFace 13 to 24%.
    """
    is_blocked = (
        weight.ndim == 3
        and source(conv).dtype == ir.DataType.FLOAT
        and len(weight) == conv.attributes.get_int("group")
        and len(weight) % 4 == 0
    )
    return not is_blocked or weight[0].size >= _MANY_TAPS or _is_transposed_next(conv.outputs[0])


def _is_transposed_next(y: ir.Value) -> bool:
    """As in ConvNeXt, where the blocked layout ends anyway and ours saves the transposes."""
    nodes = [node for node in readers(activation_of(y)[1]) or () if kind(node) != "Shape"]
    if len(nodes) == 1 and kind(nodes[0]) in ("BatchNormalization", "Reshape"):
        return _is_transposed_next(nodes[0].outputs[0])
    return len(nodes) == 1 and kind(nodes[0]) == "Transpose"


def _with_batch_norm(
    weight: Weights, bias: Weights, y: ir.Value
) -> tuple[Weights, Weights, ir.Value]:
    norm = only_reader(y, "BatchNormalization")
    if norm is None or norm.attributes.get_int("training_mode") == 1:
        return weight, bias, y
    known = [array for value in norm.inputs[1:] if (array := constant(value)) is not None]
    if len(known) < 4:
        return weight, bias, y
    gain, shift, mean, variance = (array.astype(np.float32) for array in known)
    scale = gain / np.sqrt(variance + np.float32(norm.attributes.get_float("epsilon", 1e-5)))
    return (weight.T * scale).T, (bias - mean) * scale + shift, norm.outputs[0]
