"""mamba_ssm's residual block, in its 1.x and 2.x forms, and its gated MLP."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssmrt.export.mamba_stand_ins.arguments import Device, cast, refuse_keywords, wide
from ssmrt.export.mamba_stand_ins.caches import InferenceParams
from ssmrt.export.mamba_stand_ins.norms import RMSNorm, add_and_normalise

Builder = Callable[[int], nn.Module]


def add_then_norm(
    norm: nn.Module, x: Tensor, residual: Tensor | None, residual_in_fp32: bool
) -> tuple[Tensor, Tensor]:
    """One op for the two usual norms, whatever `fused_add_norm` says: the maths is the same."""
    if isinstance(norm, RMSNorm | nn.LayerNorm) and type(norm) in (RMSNorm, nn.LayerNorm):
        is_rms_norm = isinstance(norm, RMSNorm)
        y, total = add_and_normalise(
            x, norm.weight, norm.bias, residual, norm.eps, residual_in_fp32, is_rms_norm
        )
    else:
        total = x if residual is None else x + residual
        y = norm(cast(total, x.dtype))
    return y, cast(total, wide(total.dtype)) if residual_in_fp32 else total


class GatedMLP(nn.Module):
    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        activation: Callable[[Tensor], Tensor] = F.silu,
        bias: bool = False,
        multiple_of: int = 128,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **unknown: object,
    ) -> None:
        super().__init__()
        refuse_keywords(self, unknown)
        width = -(-(hidden_features or 8 * in_features // 3) // multiple_of) * multiple_of
        self.fc1 = nn.Linear(in_features, 2 * width, bias, device, dtype)
        self.activation = activation
        self.fc2 = nn.Linear(width, out_features or in_features, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        up, gate = self.fc1(x).chunk(2, -1)
        y: Tensor = self.fc2(up * self.activation(gate))
        return y


class Block(nn.Module):
    """Add, norm, mix. The mixer's output and the sum are returned apart, for the next to add."""

    def __init__(
        self,
        dim: int,
        mixer_cls: Builder,
        mlp_cls: Builder,
        norm_cls: Builder = nn.LayerNorm,
        fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
        **unknown: object,
    ) -> None:
        super().__init__()
        refuse_keywords(self, unknown)
        self.fused_add_norm, self.residual_in_fp32 = fused_add_norm, residual_in_fp32
        self.norm = norm_cls(dim)
        self.mixer: Any = mixer_cls(dim)
        if mlp_cls is not nn.Identity:
            self.norm2 = norm_cls(dim)
        self.mlp = None if mlp_cls is nn.Identity else mlp_cls(dim)

    def forward(
        self,
        hidden_states: Tensor,
        residual: Tensor | None = None,
        inference_params: InferenceParams | None = None,
        **mixer_kwargs: object,
    ) -> tuple[Tensor, Tensor]:
        x, residual = add_then_norm(self.norm, hidden_states, residual, self.residual_in_fp32)
        x = self.mixer(x, inference_params=inference_params, **mixer_kwargs)
        if (mlp := getattr(self, "mlp", None)) is not None:  # one pickled by 1.x has no such name
            x, residual = add_then_norm(self.norm2, x, residual, self.residual_in_fp32)
            x = mlp(x)
        return x, residual

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: object
    ) -> object:
        return self.mixer.allocate_inference_cache(batch_size, max_seqlen, dtype=dtype, **kwargs)


class Block1x(Block):
    def __init__(
        self,
        dim: int,
        mixer_cls: Builder,
        norm_cls: Builder = nn.LayerNorm,
        fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
        **unknown: object,
    ) -> None:
        super().__init__(
            dim, mixer_cls, nn.Identity, norm_cls, fused_add_norm, residual_in_fp32, **unknown
        )
