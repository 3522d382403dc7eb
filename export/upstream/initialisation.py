"""The initial values of parameters, drawn as mamba_ssm draws them."""

import math

import torch
from torch import Tensor, nn

from ssmrt.export.upstream.arguments import Factory


def undecayed(value: Tensor) -> nn.Parameter:
    """A parameter with the mark by which training scripts exempt it from weight decay."""
    parameter = nn.Parameter(value)
    vars(parameter)["_no_weight_decay"] = True
    return parameter


def draw_dt_bias(count: int, low: float, high: float, floor: float, factory: Factory) -> Tensor:
    """Biases whose softplus is log-uniform from `low` to `high`."""
    dt = (low * (high / low) ** torch.rand(count, **factory)).clamp(min=floor)
    return dt + (-(-dt).expm1()).log()


def depthwise(channels: int, taps: int, bias: bool, factory: Factory) -> nn.Conv1d:
    return nn.Conv1d(
        channels, channels, taps, padding=taps - 1, groups=channels, bias=bias, **factory
    )


def init_weights(
    module: nn.Module,
    n_layer: int,
    initializer_range: float = 0.02,
    rescale_prenorm_residual: bool = True,
    n_residuals_per_layer: int = 1,
) -> None:
    """For `Module.apply`. Projections onto the residual shrink with the depth, as in GPT-2."""
    if isinstance(module, nn.Embedding):
        nn.init.normal_(module.weight, std=initializer_range)
    bias = module.bias if isinstance(module, nn.Linear) else None
    if bias is not None and not getattr(bias, "_no_reinit", False):
        nn.init.zeros_(bias)
    for name, child in module.named_children() if rescale_prenorm_residual else ():
        if name in ("out_proj", "fc2") and isinstance(child, nn.Linear):
            bound = 1 / math.sqrt(child.in_features * n_residuals_per_layer * n_layer)
            nn.init.uniform_(child.weight, -bound, bound)
