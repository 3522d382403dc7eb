"""The MLP, gated or not."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssmrt.models.config import Activation, MLPConfig
from ssmrt.models.layers import Linear


def _relu2(x: Tensor) -> Tensor:
    x = F.relu(x)
    return x * x


_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "relu2": _relu2,
}


class MLP(nn.Module):
    def __init__(self, d_model: int, config: MLPConfig, dtype: torch.dtype) -> None:
        super().__init__()
        self.config = config
        if config.gating == "separate":
            self.gate_proj = Linear(d_model, config.width, dtype, config.bias)
        d_up = 2 * config.width if config.gating in ("gate_up", "up_gate") else config.width
        self.up_proj = Linear(d_model, d_up, dtype, config.bias, config.adapter_rank)
        self.down_proj = Linear(config.width, d_model, dtype, config.bias)

    def forward(self, u: Tensor) -> Tensor:
        config, activate = self.config, _ACTIVATIONS[self.config.activation]
        up = self.up_proj(u)
        if config.gating == "none":
            hidden = activate(up)
        elif config.gating == "separate":
            hidden = activate(self.gate_proj(u)) * up
        else:
            halves = up.split([config.width, config.width], -1)
            gate, up = halves if config.gating == "gate_up" else reversed(halves)
            hidden = activate(gate) * up
        y: Tensor = self.down_proj(hidden)
        return y
