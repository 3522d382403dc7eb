"""The portable body of `DepthwiseConv`."""

from ssmrt.custom_ops.onnx.activations import ACTIVATIONS
from ssmrt.custom_ops.onnx.builder.tensor import FLOAT, Tensor, node


def body(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    pads: tuple[int, ...],
    channels_last: bool,
    activation: str,
) -> list[Tensor]:
    channels, axes = x.fixed_size(-1 if channels_last else 1), weight.rank - 1
    strides, dilations = strides or (1,) * axes, dilations or (1,) * axes
    pads = pads or (0, 0) * axes
    image, filters, row_axis = x.to(FLOAT), weight.unsqueeze(1), 1 if channels_last else 2
    if axes == 1:  # onnxruntime has a depthwise kernel for images only
        image, filters = image.unsqueeze(row_axis), filters.unsqueeze(2)
        strides, dilations, pads = (1, *strides), (1, *dilations), (0, pads[0], 0, pads[1])
    if channels_last:
        image = image.permute(0, 3, 1, 2)
    y = node(
        "Conv",
        image,
        filters,
        bias,
        group=channels,
        strides=strides,
        dilations=dilations,
        pads=pads,
    )
    y = ACTIVATIONS[activation](y)
    if channels_last:
        y = y.permute(0, 2, 3, 1)
    return [(y.squeeze(row_axis) if axes == 1 else y).to(x.dtype)]
