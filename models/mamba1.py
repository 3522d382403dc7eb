"""The Mamba-1 mixer."""

import torch
from torch import Tensor, nn

from ssmrt.custom_ops import selective_scan
from ssmrt.models.config import Mamba1Config
from ssmrt.models.layers import CausalConv, Linear, Norm, parameter, split_heads
from ssmrt.models.states import Packing, States, StateSpec


class Mamba1(nn.Module):
    def __init__(self, d_model: int, config: Mamba1Config, dtype: torch.dtype) -> None:
        super().__init__()
        self.config = config
        d_inner, d_state, dt_rank = config.d_inner, config.d_state, config.dt_rank
        self.in_proj = Linear(d_model, 2 * d_inner, dtype, config.bias)
        self.conv1d = CausalConv(d_inner, config.d_conv, config.conv_bias, "silu")
        self.x_proj = Linear(d_inner, dt_rank + 2 * d_state, dtype)
        if config.selection_norm:
            self.dt_norm = Norm(dt_rank, config.selection_norm)
            self.B_norm = Norm(d_state, config.selection_norm)
            self.C_norm = Norm(d_state, config.selection_norm)
        self.dt_proj = Linear(dt_rank, d_inner, dtype)
        self.dt_bias = parameter(d_inner)
        self.A = parameter(d_inner, d_state)
        self.D = parameter(d_inner)
        self.out_proj = Linear(d_inner, d_model, dtype, config.bias)

    def state_specs(self) -> list[StateSpec]:
        return [self.conv1d.state_spec("conv"), StateSpec("ssm", tuple(self.A.shape))]

    def forward(self, u: Tensor, packing: Packing, past: States) -> tuple[Tensor, States]:
        """u: (batch, length, d_model) or packed (tokens, d_model)."""
        config = self.config
        x, z = self.in_proj(u).split([config.d_inner, config.d_inner], -1)
        x, conv = self.conv1d(x, packing, past.get("conv"))
        dt, B, C = self.x_proj(x).split([config.dt_rank, config.d_state, config.d_state], -1)
        if config.selection_norm:
            dt, B, C = self.dt_norm(dt), self.B_norm(B), self.C_norm(C)
        y, ssm = selective_scan(
            x,
            self.dt_proj(dt),
            self.A,
            split_heads(B, 1, config.d_state),
            split_heads(C, 1, config.d_state),
            self.D,
            z,
            self.dt_bias,
            past.get("ssm"),
            *packing.sequences,
            dt_softplus=True,
        )
        return self.out_proj(y), {"conv": conv, "ssm": ssm}
