"""The initial values of parameters, drawn as mamba_ssm draws them. Its stand-ins use these too."""

import math

import torch
from torch import Tensor, nn

EMBEDDING_STD = 0.02


def draw_uniform(weight: Tensor, fan_in: float) -> Tensor:
    """torch's default for linear layers and convolutions, in place."""
    return nn.init.uniform_(weight, -1 / math.sqrt(fan_in), 1 / math.sqrt(fan_in))


def draw_residual_projection(weight: Tensor, residuals: int) -> Tensor:
    """In place. It shrinks with the number of branches that add to the residual, as in GPT-2."""
    return draw_uniform(weight, weight.shape[1] * residuals)


def draw_dt_projection(weight: Tensor, scale: float, constant: bool) -> Tensor:
    """Mamba-1's, in place."""
    bound = scale / math.sqrt(weight.shape[1])
    return nn.init.uniform_(weight, bound if constant else -bound, bound)


def dt_bias_from(uniform: Tensor, low: float, high: float, floor: float) -> Tensor:
    """Biases whose softplus is log-uniform from `low` to `high`, given draws from 0 to 1."""
    dt = (low * (high / low) ** uniform).clamp(min=floor)
    return dt + (-(-dt).expm1()).log()


def mamba1_rates(d_inner: int, d_state: int, device: torch.device | str | int | None) -> Tensor:
    """-A: 1, 2, 3 and so on along the state of each channel."""
    return torch.arange(1, d_state + 1, dtype=torch.float32, device=device).repeat(d_inner, 1)


def mimo_values(rank: int) -> tuple[float, float, float]:
    """What fills `mimo_x`, `mimo_z` and `mimo_o`."""
    return 1 / rank, 1.0, 1 / rank
