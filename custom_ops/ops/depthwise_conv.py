"""`DepthwiseConv`: a 1-D or 2-D depthwise convolution with its bias and activation."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from ssmrt.custom_ops.core.activations import ACTIVATIONS
from ssmrt.custom_ops.core.op import Op, widen


def reference(
    x: Tensor,  # (batch, channels, *space), or (batch, *space, channels) if channels_last
    weight: Tensor,  # (channels * multiplier, *filter); output channel o reads o // multiplier
    bias: Tensor | None = None,  # (channels * multiplier)
    *,
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    channels_last: bool = False,
    activation: str = "none",
) -> Tensor:
    """A depthwise convolution over one or two axes of space.

    `pads` is the zeros before each axis and then those after each, as in ONNX's Conv. An empty
    `strides` or `dilations` is all ones, and an empty `pads` all zeros.
    """
    axes = weight.dim() - 1
    u = widen(x.movedim(-1, 1) if channels_last else x, x)
    if pads:
        u = F.pad(u, [pad for axis in reversed(range(axes)) for pad in pads[axis::axes]])
    y = (F.conv1d if axes == 1 else F.conv2d)(
        u,
        widen(weight, x)[:, None],
        None if bias is None else widen(bias, x),
        stride=tuple(strides) or 1,
        dilation=tuple(dilations) or 1,
        groups=u.shape[1],
    )
    y = ACTIVATIONS[activation](y).to(x.dtype)
    return y.movedim(1, -1) if channels_last else y


def _outputs(
    x: Tensor,
    weight: Tensor,
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    channels_last: bool,
    **_: object,
) -> list[Tensor]:
    axes = weight.dim() - 1
    space = []
    for axis, size in enumerate(x.shape[1:-1] if channels_last else x.shape[2:]):
        reach = (weight.shape[1 + axis] - 1) * (dilations[axis] if dilations else 1) + 1
        stride = strides[axis] if strides else 1
        space.append((size + sum(pads[axis::axes]) - reach) // stride + 1)
    inner = (*space, weight.shape[0]) if channels_last else (weight.shape[0], *space)
    return [x.new_empty((x.shape[0], *inner))]


depthwise_conv = Op(
    "DepthwiseConv",
    "depthwise_conv",
    reference,
    outputs=_outputs,
    row_axes={},
    states={},
    sensitive_inputs=[],
)
