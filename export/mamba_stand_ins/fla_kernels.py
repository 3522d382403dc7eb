"""The convolution, norms and activations that fla's layers put around their recurrences."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssmrt.export.mamba_stand_ins import conv
from ssmrt.export.mamba_stand_ins.arguments import cast, wide
from ssmrt.export.mamba_stand_ins.delta_rule import refuse_options
from ssmrt.export.mamba_stand_ins.gated_norms import layernorm_fn
from ssmrt.export.mamba_stand_ins.norms import Normed, layer_norm_fn_1x
from ssmrt.export.mamba_stand_ins.runs import runs_of


def causal_conv1d(
    x: Tensor,  # (batch, length, channels)
    weight: Tensor,  # (channels, width)
    bias: Tensor | None = None,
    residual: Tensor | None = None,  # like x, added after the activation
    initial_state: Tensor | None = None,  # (sequences, channels, width)
    output_final_state: bool | None = False,
    activation: str | None = None,
    backend: str | None = "triton",
    cu_seqlens: Tensor | None = None,
    **others: object,
) -> tuple[Tensor, Tensor | None]:
    refuse_options("convolution", others)
    if output_final_state:  # fla keeps one column more than the filter reads, as would a wider one
        weight = F.pad(weight, (1, 0))
    state = None if initial_state is None else initial_state.mT[:, 1 - bool(output_final_state) :]
    y, state = conv.convolve(x, weight, bias, activation, state, runs_of(None, cu_seqlens))
    final = cast(state.mT, x.dtype).contiguous() if output_final_state else None
    return y if residual is None else y + residual, final


def causal_conv1d_update(
    x: Tensor,  # one token for each sequence, with the channels last
    cache: Tensor,  # (sequences, channels, width), changed in place
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> tuple[Tensor, Tensor]:
    if weight is None:
        raise NotImplementedError("the stand-in for fla's convolution needs a weight")
    tokens = x.reshape(-1, weight.shape[0])
    y = conv.causal_conv1d_update(tokens, cache, weight, bias, activation).reshape(x.shape)
    return y if residual is None else y + residual, cache


def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-5,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
    num_groups: int = 1,
) -> Normed:
    if num_groups == 1:
        return layer_norm_fn_1x(
            x, weight, bias, residual, eps, prenorm, residual_in_fp32, is_rms_norm
        )
    total, kept = _added(x, residual, residual_in_fp32)
    y = layernorm_fn(total, weight, bias, None, eps, x.shape[-1] // num_groups, True, is_rms_norm)
    return (cast(y, x.dtype), kept) if prenorm else cast(y, x.dtype)


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-5,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
) -> Normed:
    return group_norm(x, weight, bias, residual, eps, prenorm, residual_in_fp32, True)


def layer_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: str = "swish",
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
    *,
    is_rms_norm: bool = False,
) -> Normed:
    """The gate comes after the norm."""
    if activation not in ("swish", "silu", "sigmoid"):
        raise ValueError(f"activation must be 'swish', 'silu' or 'sigmoid', not {activation!r}")
    total, kept = _added(x, residual, residual_in_fp32)
    silu_gate = None if activation == "sigmoid" else g
    y = layernorm_fn(total, weight, bias, silu_gate, eps, None, True, is_rms_norm)
    y = cast(y * g.sigmoid() if silu_gate is None else y, x.dtype)
    return (y, kept) if prenorm else y


def _added(x: Tensor, residual: Tensor | None, residual_in_fp32: bool) -> tuple[Tensor, Tensor]:
    """What is normalised, and the same in the type in which it is handed on."""
    if residual is None:
        return x, cast(x, wide(x.dtype)) if residual_in_fp32 else x
    total = cast(x, wide(x.dtype)) + residual
    return total, cast(total, residual.dtype)


def l2norm(x: Tensor, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> Tensor:
    y = cast(x, wide(x.dtype))
    return cast(y * (y.square().sum(-1, keepdim=True) + eps).rsqrt(), output_dtype or x.dtype)


def swiglu(x: Tensor, y: Tensor, output_contiguous: bool = False) -> Tensor:
    return F.silu(x) * y


def swiglu_linear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(swiglu(x, y), weight, bias)


def swish(x: Tensor, output_contiguous: bool = False) -> Tensor:
    return F.silu(x)


def sigmoid(x: Tensor, output_contiguous: bool = False) -> Tensor:
    return x.sigmoid()
