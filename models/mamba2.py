"""The Mamba-2 mixer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssmrt.custom_ops import ssd_scan
from ssmrt.models.config import Mamba2Config
from ssmrt.models.layers import CausalConv, Linear, Norm, join_heads, parameter, split_heads
from ssmrt.models.states import Packing, States, StateSpec


class Mamba2(nn.Module):
    def __init__(self, d_model: int, config: Mamba2Config, dtype: torch.dtype) -> None:
        super().__init__()
        self.config = config
        heads, d_ssm = config.heads, config.heads * config.head_dim
        self.xBC_widths = [d_ssm, config.groups * config.d_state, config.groups * config.d_state]
        mlp_widths = [config.d_mlp, config.d_mlp] if config.d_mlp else []
        self.widths = [*mlp_widths, d_ssm, sum(self.xBC_widths), heads]
        self.in_proj = Linear(d_model, sum(self.widths), dtype, config.in_bias)
        self.conv1d = CausalConv(sum(self.xBC_widths), config.d_conv, config.conv_bias, "silu")
        self.dt_bias = parameter(heads)
        self.A = parameter(heads)
        self.D = parameter(heads, config.head_dim) if config.D_per_channel else parameter(heads)
        self.norm = Norm(d_ssm, config.norm) if config.norm else None
        self.out_proj = Linear(config.d_mlp + d_ssm, d_model, dtype, config.out_bias)

    def state_specs(self) -> list[StateSpec]:
        shape = (self.config.heads, self.config.head_dim, self.config.d_state)
        return [self.conv1d.state_spec("conv"), StateSpec("ssm", shape)]

    def forward(self, u: Tensor, packing: Packing, past: States) -> tuple[Tensor, States]:
        """u: (batch, length, d_model) or packed (tokens, d_model)."""
        config = self.config
        *mlp, z, xBC, dt = self.in_proj(u).split(self.widths, -1)
        xBC, conv = self.conv1d(xBC, packing, past.get("conv"))
        x, B, C = xBC.split(self.xBC_widths, -1)
        y, ssm = ssd_scan(
            split_heads(x, config.heads, config.head_dim),
            dt,
            self.A,
            split_heads(B, config.groups, config.d_state),
            split_heads(C, config.groups, config.d_state),
            self.D,
            split_heads(z, config.heads, config.head_dim) if self.norm is None else None,
            self.dt_bias,
            past.get("ssm"),
            *packing.sequences,
            dt_softplus=True,
            dt_min=config.dt_limit[0],
            dt_max=config.dt_limit[1],
        )
        y = join_heads(y)
        if self.norm is not None:
            y = self.norm.gated(y, z, config.groups, config.norm_before_gate)
        if mlp:
            gate, up = mlp
            y = torch.cat([F.silu(gate) * up, y], -1)
        return self.out_proj(y), {"conv": conv, "ssm": ssm}
