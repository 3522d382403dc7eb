"""The modules of fla that models build their own layers from, for when it is not installed."""

from typing import Any

import torch
from torch import Tensor, nn

from ssmrt.export.mamba_stand_ins.arguments import Device
from ssmrt.export.mamba_stand_ins.fla_kernels import causal_conv1d, group_norm, layer_norm_gated
from ssmrt.export.mamba_stand_ins.norms import Normed


class ShortConvolution(nn.Conv1d):
    def __init__(
        self,
        hidden_size: int,
        kernel_size: int,
        bias: bool = False,
        activation: str | None = "silu",
        backend: str | None = "triton",
        device: Device = None,
        dtype: torch.dtype | None = None,
        use_fast_conv1d: bool | None = None,
    ) -> None:
        super().__init__(
            hidden_size,
            hidden_size,
            kernel_size,
            padding=kernel_size - 1,
            groups=hidden_size,
            bias=bias,
            device=device,
            dtype=dtype,
        )
        self.hidden_size, self.activation, self.backend = hidden_size, activation, backend
        self.state_size = hidden_size * kernel_size

    def forward(  # type: ignore[override]
        self,
        x: Tensor,  # (batch, length, hidden_size)
        residual: Tensor | None = None,
        mask: Tensor | None = None,  # (batch, length)
        cache: Tensor | None = None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
        **options: Any,
    ) -> tuple[Tensor, Tensor | None]:
        x = x if mask is None else x.mul_(mask[..., None])
        arguments = self.weight[:, 0], self.bias, residual, cache, output_final_state
        return causal_conv1d(x, *arguments, self.activation, cu_seqlens=cu_seqlens, **options)


class _Norm(nn.Module):
    weight: Tensor | None
    bias: Tensor | None
    is_rms_norm = False

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        bias: bool = False,
        eps: float = 1e-5,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size, self.elementwise_affine, self.eps = hidden_size, elementwise_affine, eps
        for name, start, is_wanted in (("weight", 1.0, True), ("bias", 0.0, bias)):
            values = nn.Parameter(torch.full((hidden_size,), start, device=device, dtype=dtype))
            self.register_parameter(name, values if elementwise_affine and is_wanted else None)


class LayerNorm(_Norm):
    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Normed:
        options = residual, self.eps, prenorm, residual_in_fp32, self.is_rms_norm
        return group_norm(x, self.weight, self.bias, *options)


class RMSNorm(LayerNorm):
    is_rms_norm = True


class FusedRMSNormGated(_Norm):
    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        activation: str = "swish",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, elementwise_affine, False, eps, device, dtype)
        self.activation = activation

    def forward(
        self,
        x: Tensor,
        g: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Normed:
        options = self.activation, residual, prenorm, residual_in_fp32, self.eps
        return layer_norm_gated(x, g, self.weight, None, *options, is_rms_norm=True)
