"""An example of building on the ops: a bidirectional vision Mamba.

Its sizes and parameter names are those of Vim (Zhu et al., 2024), whose state dicts it loads.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssmrt.custom_ops import depthwise_conv, rms_norm, selective_scan
from ssmrt.models.layers import upcast

_TAPS = 4


def _direction(
    d_inner: int, d_state: int, dt_rank: int
) -> tuple[nn.Conv1d, nn.Linear, nn.Linear, nn.Parameter, nn.Parameter]:
    """The weights that each direction has of its own: conv1d, x_proj, dt_proj, A_log and D."""
    dt_proj = nn.Linear(dt_rank, d_inner)
    nn.init.uniform_(dt_proj.bias, math.log(0.001), math.log(0.1))  # softplus is near exp here
    return (
        nn.Conv1d(d_inner, d_inner, _TAPS, groups=d_inner),
        nn.Linear(d_inner, dt_rank + 2 * d_state, bias=False),
        dt_proj,
        nn.Parameter(torch.arange(1.0, d_state + 1).log().repeat(d_inner, 1)),
        nn.Parameter(torch.ones(d_inner)),
    )


def _scan(
    x: Tensor,  # (batch, length, d_inner)
    z: Tensor,
    conv1d: nn.Conv1d,
    x_proj: nn.Linear,
    dt_proj: nn.Linear,
    A_log: Tensor,
    D: Tensor,
    *,
    reverse: bool,
) -> Tensor:
    """The ops read backwards themselves, so no activation is ever flipped."""
    assert conv1d.bias is not None
    taps, d_state = upcast(conv1d.weight[:, 0]), A_log.shape[1]
    x = depthwise_conv(
        x,
        taps.flip(-1) if reverse else taps,
        upcast(conv1d.bias),
        pads=(0, _TAPS - 1) if reverse else (_TAPS - 1, 0),
        channels_last=True,
        activation="silu",
    )
    dt, B, C = x_proj(x).split([dt_proj.in_features, d_state, d_state], -1)
    y, _ = selective_scan(
        x,
        F.linear(dt, dt_proj.weight),
        -upcast(A_log).exp(),
        B[:, :, None],
        C[:, :, None],
        upcast(D),
        z,
        upcast(dt_proj.bias),
        reverse=reverse,
    )
    return y


class _Mixer(nn.Module):
    def __init__(self, d_model: int, d_state: int) -> None:
        super().__init__()
        sizes = 2 * d_model, d_state, math.ceil(d_model / 16)
        self.in_proj = nn.Linear(d_model, 4 * d_model, bias=False)
        self.conv1d, self.x_proj, self.dt_proj, self.A_log, self.D = _direction(*sizes)
        self.conv1d_b, self.x_proj_b, self.dt_proj_b, self.A_b_log, self.D_b = _direction(*sizes)
        self.out_proj = nn.Linear(2 * d_model, d_model, bias=False)

    def forward(self, u: Tensor) -> Tensor:
        x, z = self.in_proj(u).chunk(2, -1)
        onward = self.conv1d, self.x_proj, self.dt_proj, self.A_log, self.D
        backward = self.conv1d_b, self.x_proj_b, self.dt_proj_b, self.A_b_log, self.D_b
        y = _scan(x, z, *onward, reverse=False) + _scan(x, z, *backward, reverse=True)
        return F.linear(y, self.out_proj.weight / 2)  # the mean of the two; export folds it


class _AddNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum in fp32."""
        if residual is None:
            return rms_norm(x, upcast(self.weight)), upcast(x)
        y, total = rms_norm(x, upcast(self.weight), None, residual)
        return y, total


class _Block(nn.Module):
    def __init__(self, d_model: int, d_state: int) -> None:
        super().__init__()
        self.norm, self.mixer = _AddNorm(d_model), _Mixer(d_model, d_state)

    def forward(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        u, total = self.norm(x, residual)
        return self.mixer(u), total


class VisionMamba(nn.Module):
    """Patches, with a class token in their middle, scanned both ways. The defaults are Vim-tiny."""

    def __init__(
        self,
        *,
        classes: int = 1000,
        channels: int = 3,
        image_size: int = 224,
        patch_size: int = 16,
        d_model: int = 192,
        d_state: int = 16,
        depth: int = 24,
    ) -> None:
        super().__init__()
        self.image_size, patches = image_size, (image_size // patch_size) ** 2
        self.middle = patches // 2
        self.patch_embed = nn.ModuleDict(
            {"proj": nn.Conv2d(channels, d_model, patch_size, patch_size)}
        )
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, d_model))
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, patches + 1, d_model))
        self.layers = nn.ModuleList(_Block(d_model, d_state) for _ in range(depth))
        self.norm_f = _AddNorm(d_model)
        self.head = nn.Linear(d_model, classes)

    def forward(self, images: Tensor) -> Tensor:
        """images: (batch, channels, image_size, image_size). Returns logits: (batch, classes)."""
        if images.shape[2:] != (self.image_size, self.image_size):
            raise ValueError(
                f"the position embedding is for images of {self.image_size} x {self.image_size}, "
                f"but their shape is {tuple(images.shape)}; resize them"
            )
        x = self.patch_embed["proj"](images).flatten(2).mT
        token = self.cls_token.expand(x.shape[0], -1, -1)
        x = torch.cat([x[:, : self.middle], token, x[:, self.middle :]], 1) + self.pos_embed
        residual = None
        for layer in self.layers:
            x, residual = layer(x, residual)
        logits: Tensor = self.head(self.norm_f(x, residual)[0][:, self.middle])
        return logits
