"""`ssmrt.models.initialisation` for torch's own layers, with mamba_ssm's marks and options."""

import torch
from torch import Tensor, nn

from ssmrt.export.mamba_stand_ins.arguments import Factory
from ssmrt.models.initialisation import EMBEDDING_STD, draw_residual_projection, dt_bias_from


def undecayed(value: Tensor) -> nn.Parameter:
    """A parameter with the mark by which training scripts exempt it from weight decay."""
    parameter = nn.Parameter(value)
    vars(parameter)["_no_weight_decay"] = True
    return parameter


def draw_dt_bias(count: int, low: float, high: float, floor: float, factory: Factory) -> Tensor:
    return dt_bias_from(torch.rand(count, **factory), low, high, floor)


def depthwise(channels: int, taps: int, bias: bool, factory: Factory) -> nn.Conv1d:
    return nn.Conv1d(
        channels, channels, taps, padding=taps - 1, groups=channels, bias=bias, **factory
    )


def init_weights(
    module: nn.Module,
    n_layer: int,
    initializer_range: float = EMBEDDING_STD,
    rescale_prenorm_residual: bool = True,
    n_residuals_per_layer: int = 1,
) -> None:
    """For `Module.apply`."""
    if isinstance(module, nn.Embedding):
        nn.init.normal_(module.weight, std=initializer_range)
    bias = module.bias if isinstance(module, nn.Linear) else None
    if bias is not None and not getattr(bias, "_no_reinit", False):
        nn.init.zeros_(bias)
    for name, child in module.named_children() if rescale_prenorm_residual else ():
        if name in ("out_proj", "fc2") and isinstance(child, nn.Linear):
            draw_residual_projection(child.weight, n_residuals_per_layer * n_layer)
