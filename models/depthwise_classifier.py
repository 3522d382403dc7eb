"""An example of building on the ops: a small ConvNeXt-style image classifier."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssmrt.custom_ops import depthwise_conv, rms_norm
from ssmrt.models.layers import upcast


class _LayerNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = rms_norm(
            x, upcast(self.weight), upcast(self.bias), eps=1e-6, subtract_mean=True
        )
        return y


class _Patches(nn.Conv2d):
    """Each square of `size` pixels becomes one pixel. Channels are last on both sides."""

    def __init__(self, channels: int, width: int, size: int) -> None:
        super().__init__(channels, width, size, stride=size)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.movedim(-1, 1)).movedim(1, -1)


class _Block(nn.Module):
    """Mix across space with a depthwise filter, then across channels with an MLP."""

    def __init__(self, width: int, filter_size: int) -> None:
        super().__init__()
        self.filter = nn.Parameter(torch.randn(width, filter_size, filter_size) / filter_size)
        self.bias = nn.Parameter(torch.zeros(width))
        self.norm = _LayerNorm(width)
        self.up_proj, self.down_proj = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        """x: (batch, height, width, channels)."""
        before, after = (self.filter.shape[-1] - 1) // 2, self.filter.shape[-1] // 2
        y = depthwise_conv(
            x,
            upcast(self.filter),
            upcast(self.bias),
            pads=(before, before, after, after),
            channels_last=True,
        )
        return torch.add(x, self.down_proj(F.gelu(self.up_proj(self.norm(y)))))


class DepthwiseClassifier(nn.Module):
    """Stages of depthwise blocks, each at half the resolution of the one before.

    The defaults are ConvNeXt-Atto's sizes. Images may have any height and width from
    `2 ** (len(widths) + 1)` up.
    """

    def __init__(
        self,
        *,
        classes: int = 1000,
        channels: int = 3,
        widths: Sequence[int] = (40, 80, 160, 320),
        depths: Sequence[int] = (2, 2, 6, 2),
        filter_size: int = 7,
    ) -> None:
        super().__init__()
        self.layers = nn.Sequential(_Patches(channels, widths[0], 4), _LayerNorm(widths[0]))
        for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
            if stage:
                self.layers.extend(
                    [_LayerNorm(widths[stage - 1]), _Patches(widths[stage - 1], width, 2)]
                )
            self.layers.extend(_Block(width, filter_size) for _ in range(depth))
        self.norm = _LayerNorm(widths[-1])
        self.head = nn.Linear(widths[-1], classes)

    def forward(self, images: Tensor) -> Tensor:
        """images: (batch, channels, height, width). Returns logits: (batch, classes)."""
        features = self.layers(images.movedim(1, -1))
        logits: Tensor = self.head(self.norm(features.mean((1, 2))))
        return logits
