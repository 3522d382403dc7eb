"""VMamba (Liu et al., 2024), written the way research code writes it.

The image is copied into four orders, projected by einsums, scanned by one call of
`selective_scan_fn` and flipped and transposed back. Export has to see through all of that.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

from ssmrt.export import stand_ins

with stand_ins():
    from mamba_ssm.ops.selective_scan_interface import selective_scan_fn


def cross_scan(x):
    """(batch, channels, height, width) to (batch, 4, channels, height * width)."""
    orders = torch.stack([x.flatten(2), x.transpose(2, 3).flatten(2)], dim=1)
    return torch.cat([orders, orders.flip(-1)], dim=1)


def cross_merge(ys, height, width):
    """(batch, 4, channels, height * width) to their sum, (batch, channels, height * width)."""
    y = ys[:, :2] + ys[:, 2:].flip(-1)
    return y[:, 0] + y[:, 1].unflatten(-1, (width, height)).transpose(2, 3).flatten(2)


class SS2D(nn.Module):
    def __init__(self, d_model, d_state, expand, gated):
        super().__init__()
        inner, rank = expand * d_model, math.ceil(d_model / 16)
        self.sizes, self.gated = [rank, d_state, d_state], gated
        self.in_proj = nn.Linear(d_model, inner * (2 if gated else 1), bias=False)
        self.conv2d = nn.Conv2d(inner, inner, 3, padding=1, groups=inner, bias=gated)
        self.x_proj_weight = nn.Parameter(torch.randn(4, sum(self.sizes), inner) / inner**0.5)
        self.dt_projs_weight = nn.Parameter(torch.randn(4, inner, rank) / rank**0.5)
        self.dt_projs_bias = nn.Parameter(torch.empty(4, inner).uniform_(-6.9, -2.3))
        self.A_logs = nn.Parameter(torch.arange(1.0, d_state + 1).log().repeat(4 * inner, 1))
        self.Ds = nn.Parameter(torch.ones(4 * inner))
        self.out_norm = nn.LayerNorm(inner)
        self.out_proj = nn.Linear(inner, d_model, bias=False)

    def forward(self, u):
        batch, height, width, _ = u.shape
        x = self.in_proj(u)
        x, z = x.chunk(2, dim=-1) if self.gated else (x, None)
        xs = cross_scan(F.silu(self.conv2d(x.permute(0, 3, 1, 2).contiguous())))
        x_dbl = torch.einsum("b k d l, k c d -> b k c l", xs, self.x_proj_weight)
        dts, Bs, Cs = torch.split(x_dbl, self.sizes, dim=2)
        dts = torch.einsum("b k r l, k d r -> b k d l", dts, self.dt_projs_weight)
        ys = selective_scan_fn(
            xs.flatten(1, 2),
            dts.flatten(1, 2),
            -self.A_logs.float().exp(),
            Bs.contiguous(),
            Cs.contiguous(),
            self.Ds.float(),
            delta_bias=self.dt_projs_bias.float().flatten(),
            delta_softplus=True,
        )
        y = cross_merge(ys.unflatten(1, (4, -1)), height, width)
        y = self.out_norm(y.transpose(1, 2).contiguous()).view(batch, height, width, -1)
        return self.out_proj(y * F.silu(z) if self.gated else y)


class Block(nn.Module):
    def __init__(self, width, mlp_ratio, **scan):
        super().__init__()
        self.norm, self.op = nn.LayerNorm(width), SS2D(width, **scan)
        hidden = mlp_ratio * width
        self.mlp = None
        if hidden:
            self.mlp = nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)
            )

    def forward(self, x):
        x = x + self.op(self.norm(x))
        return x if self.mlp is None else x + self.mlp(x)


class Downsample(nn.Module):
    """Halves the height and width of a channels-last image."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(inputs, outputs, 3, 2, 1), nn.LayerNorm(outputs)

    def forward(self, x):
        return self.norm(self.conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))


class VMamba(nn.Module):
    """The defaults are the paper's VMamba-T, with 30M parameters."""

    def __init__(
        self, depths=(2, 2, 8, 2), width=96, d_state=1, expand=1, mlp_ratio=4, gated=False
    ):
        super().__init__()
        layers = [Downsample(3, width // 2), nn.GELU()]
        for stage, depth in enumerate(depths):
            dim = width << stage
            layers.append(Downsample(dim // 2, dim))
            scan = {"d_state": d_state, "expand": expand, "gated": gated}
            layers += [Block(dim, mlp_ratio, **scan) for _ in range(depth)]
        self.layers = nn.Sequential(*layers, nn.LayerNorm(dim))
        self.head = nn.Linear(dim, 1000)

    def forward(self, images):
        """images: (batch, 3, height, width). Returns logits: (batch, 1000)."""
        return self.head(self.layers(images.permute(0, 2, 3, 1)).mean((1, 2)))


def vmamba_tiny():
    return VMamba()


def vanilla_vmamba_tiny():
    """The first version's blocks, which most derived models keep: a state of 16, and no MLP."""
    return VMamba(depths=(2, 2, 9, 2), d_state=16, expand=2, mlp_ratio=0, gated=True)
