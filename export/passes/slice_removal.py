"""Remove slices that take everything, and those that trim the padding off a convolution."""

import onnx_ir as ir

from ssmrt.export.passes.editing import (
    constant,
    integers,
    made_by,
    nodes_of,
    only_reader,
    operand,
    replace,
    set_attributes,
    shape_of,
    source,
)
from ssmrt.export.passes.sizes import difference


def remove_slices(model: ir.Model) -> None:
    """`conv(x)[..., :length]`, the usual causal convolution, becomes one padded on the left."""
    for node in nodes_of(model, "Slice"):
        x, y = source(node), node.outputs[0]
        starts, axes = integers(node.inputs[1]), integers(operand(node, 3))
        is_dense = operand(node, 4) is None or integers(node.inputs[4]) == [1]
        if starts != [0] or axes is None or not is_dense:
            continue
        axis = axes[0] % len(shape_of(x))
        cut = difference(shape_of(x)[axis], shape_of(y)[axis])
        # Against a fixed end, a free size only seems uncut because the example was short.
        takes_all = cut == 0 and constant(node.inputs[2]) is None
        if takes_all or (cut and only_reader(x, "Slice") and _pad_less(x, axis, cut)):
            x.shape = y.shape
            replace(y, x)


def _pad_less(value: ir.Value, axis: int, cut: int) -> bool:
    conv = made_by(value, "Conv")
    if conv is None or axis < 2 or any(n != 1 for n in conv.attributes.get_ints("strides", ())):
        return False
    pads = list(conv.attributes.get_ints("pads", ()))
    end = len(pads) // 2 + axis - 2
    if not pads or pads[end] < cut:
        return False
    pads[end] -= cut
    set_attributes(conv, pads=pads)
    return True
