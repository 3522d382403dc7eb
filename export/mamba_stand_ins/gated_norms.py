"""mamba_ssm's norms with a gate and groups."""

import torch
from torch import Tensor, nn

from ssmrt.custom_ops import rms_norm
from ssmrt.export.mamba_stand_ins.arguments import Device, cast, common_type, refuse_keywords, wide


def layernorm_fn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    is_rms_norm: bool = False,
) -> Tensor:
    dtype = common_type(x, z)
    y: Tensor = rms_norm(
        cast(x, dtype),
        cast(weight, wide(dtype)),
        cast(bias, wide(dtype)),
        gate=cast(z, dtype),
        eps=eps,
        group_size=group_size or 0,
        norm_before_gate=norm_before_gate,
        subtract_mean=not is_rms_norm,
    )
    return cast(y, x.dtype)


def rmsnorm_fn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    upcast: bool = True,  # only `rms_norm_ref` has it; the statistics are always in fp32
) -> Tensor:
    return layernorm_fn(x, weight, bias, z, eps, group_size, norm_before_gate, True)


def layer_norm_fwd(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    z: Tensor | None = None,
    out: Tensor | None = None,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    is_rms_norm: bool = False,
) -> tuple[Tensor, None, None]:
    """Hydra calls this private kernel. The statistics for the backward pass are None."""
    y = layernorm_fn(x, weight, bias, z, eps, group_size, norm_before_gate, is_rms_norm)
    return y if out is None else out.copy_(y), None, None


class _GatedNorm(nn.Module):
    is_rms_norm: bool
    bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **unknown: object,
    ) -> None:
        super().__init__()
        refuse_keywords(self, unknown)
        self.eps, self.group_size, self.norm_before_gate = eps, group_size, norm_before_gate
        self.weight = nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))
        bias = None if self.is_rms_norm else nn.Parameter(torch.zeros_like(self.weight))
        self.register_parameter("bias", bias)

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        options = self.eps, self.group_size, self.norm_before_gate, self.is_rms_norm
        return layernorm_fn(x, self.weight, self.bias, z, *options)


class RMSNorm(_GatedNorm):
    is_rms_norm = True


class LayerNorm(_GatedNorm):
    is_rms_norm = False
