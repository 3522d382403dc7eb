"""LFM2's mixer: a short causal convolution with a gate before it and one after."""

import torch
from torch import Tensor, nn

from ssmrt.models.config import ShortConvConfig
from ssmrt.models.layers import CausalConv, Linear
from ssmrt.models.states import Packing, States, StateSpec


class ShortConv(nn.Module):
    def __init__(self, d_model: int, config: ShortConvConfig, dtype: torch.dtype) -> None:
        super().__init__()
        self.in_proj = Linear(d_model, 3 * d_model, dtype, config.bias)
        self.conv1d = CausalConv(d_model, config.d_conv, config.bias, "none")
        self.out_proj = Linear(d_model, d_model, dtype, config.bias)

    def state_specs(self) -> list[StateSpec]:
        return [self.conv1d.state_spec("conv")]

    def forward(self, u: Tensor, packing: Packing, past: States) -> tuple[Tensor, States]:
        """u: (batch, length, d_model) or packed (tokens, d_model)."""
        in_gate, out_gate, x = self.in_proj(u).split([u.shape[-1]] * 3, -1)
        y, conv = self.conv1d(in_gate * x, packing, past.get("conv"))
        return self.out_proj(out_gate * y), {"conv": conv}
