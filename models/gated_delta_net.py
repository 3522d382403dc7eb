"""The Gated DeltaNet mixer."""

import torch
from torch import Tensor, nn

from ssmrt.custom_ops import gated_delta_rule
from ssmrt.models.config import DeltaConfig
from ssmrt.models.layers import CausalConv, Linear, Norm, join_heads, parameter, split_heads
from ssmrt.models.states import Packing, States, StateSpec


class GatedDeltaNet(nn.Module):
    """One projection gives q, k, v, the output's gate, beta and the decay, in that order.

    The last two come last because quantisation leaves a matrix's last rows alone.
    """

    def __init__(self, d_model: int, config: DeltaConfig, dtype: torch.dtype) -> None:
        super().__init__()
        self.config = config
        d_qkv, d_value = sum(config.qkv_widths), config.heads * config.value_dim
        self.widths = [d_qkv, d_value, config.heads, config.heads]
        self.in_proj = Linear(d_model, sum(self.widths), dtype)
        self.conv1d = CausalConv(d_qkv, config.d_conv, False, "silu")
        self.dt_bias = parameter(config.heads)
        self.A = parameter(config.heads)
        self.norm = Norm(config.value_dim, config.norm, config.heads)
        self.out_proj = Linear(d_value, d_model, dtype)

    def state_specs(self) -> list[StateSpec]:
        shape = (self.config.heads, self.config.value_dim, self.config.key_dim)
        return [self.conv1d.state_spec("conv"), StateSpec("ssm", shape)]

    def forward(self, u: Tensor, packing: Packing, past: States) -> tuple[Tensor, States]:
        """u: (batch, length, d_model) or packed (tokens, d_model)."""
        config = self.config
        qkv, z, beta, dt = self.in_proj(u).split(self.widths, -1)
        qkv, conv = self.conv1d(qkv, packing, past.get("conv"))
        q, k, v = qkv.split(config.qkv_widths, -1)
        y, ssm = gated_delta_rule(
            split_heads(q, config.key_heads, config.key_dim),
            split_heads(k, config.key_heads, config.key_dim),
            split_heads(v, config.heads, config.value_dim),
            dt,
            beta,
            self.A,
            self.dt_bias,
            past.get("ssm"),
            *packing.sequences,
            beta_sigmoid=True,
            beta_scale=config.beta_scale,
        )
        y = self.norm.gated(join_heads(y), z, config.heads, norm_before_gate=True)
        return self.out_proj(y), {"conv": conv, "ssm": ssm}
