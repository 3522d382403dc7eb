"""The fused add-and-norm of mamba_ssm. Versions 1.x and 2.x order their arguments differently."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssmrt.custom_ops import rms_norm
from ssmrt.export.mamba_stand_ins.arguments import Device, cast, refuse_keywords, wide

Normed = Tensor | tuple[Tensor | None, ...]


def normalise(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, is_rms_norm: bool
) -> Tensor:
    weight, bias = cast(weight, wide(x.dtype)), cast(bias, wide(x.dtype))
    y: Tensor = rms_norm(x, weight, bias, eps=eps, subtract_mean=not is_rms_norm)
    return y


def add_and_normalise(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    eps: float,
    residual_in_fp32: bool,
    is_rms_norm: bool,
) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum in the type of `residual`."""
    small = wide(x.dtype)
    if residual is None:
        return normalise(x, weight, bias, eps, is_rms_norm), cast(
            x, small
        ) if residual_in_fp32 else x
    y, total = rms_norm(
        x,
        cast(weight, small),
        cast(bias, small),
        cast(residual, small),
        eps=eps,
        subtract_mean=not is_rms_norm,
    )
    return y, cast(total, residual.dtype)


def layer_norm_fn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
) -> Normed:
    """The output, then as asked: the one for `weight1`, the sum, and the two dropout masks."""
    if rowscale is not None:
        x = x * cast(rowscale.reshape(x.shape[:-1])[..., None], x.dtype)
    x, mask = _dropout(x, dropout_p)
    mask1 = None
    if x1 is not None:
        x1, mask1 = _dropout(x1, dropout_p)
        x = x + x1
    options = residual, eps, residual_in_fp32, is_rms_norm
    y, total = add_and_normalise(x, weight, bias, *options)
    results: list[Tensor | None] = [y]
    if weight1 is not None:
        results.append(add_and_normalise(x, weight1, bias1, *options)[0])
    if prenorm:
        results.append(total)
    if return_dropout_mask:
        results += [mask, mask1]
    return tuple(results) if len(results) > 1 else y


def _dropout(x: Tensor, p: float) -> tuple[Tensor, Tensor | None]:
    if not p:
        return x, None
    scale = F.dropout(torch.ones_like(x), p)
    return x * scale, scale != 0


def rms_norm_fn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Normed:
    tensors = x, weight, bias, residual, x1, weight1, bias1
    return layer_norm_fn(
        *tensors, eps, dropout_p, rowscale, prenorm, residual_in_fp32, True, return_dropout_mask
    )


def layer_norm_ref(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    dropout_mask: Tensor | None = None,
    dropout_mask1: Tensor | None = None,
    upcast: bool = False,
    *,
    is_rms_norm: bool = False,
) -> Normed:
    if dropout_p and dropout_mask is not None:
        x = x * dropout_mask / (1 - dropout_p)
        if x1 is not None:
            x1 = (
                F.dropout(x1, dropout_p)
                if dropout_mask1 is None
                else x1 * dropout_mask1 / (1 - dropout_p)
            )
        dropout_p = 0.0
    tensors = x, weight, bias, residual, x1, weight1, bias1
    return layer_norm_fn(*tensors, eps, dropout_p, rowscale, prenorm, upcast, is_rms_norm)


def layer_norm_fn_1x(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
) -> Normed:
    y, total = add_and_normalise(x, weight, bias, residual, eps, residual_in_fp32, is_rms_norm)
    return (y, total) if prenorm else y


def rms_norm_fn_1x(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
) -> Normed:
    return layer_norm_fn_1x(x, weight, bias, residual, eps, prenorm, residual_in_fp32, True)


def layer_norm_ref_1x(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    prenorm: bool = False,
    upcast: bool = False,
    *,
    is_rms_norm: bool = False,
) -> Normed:
    return layer_norm_fn_1x(x, weight, bias, residual, eps, prenorm, upcast, is_rms_norm)


class RMSNorm(nn.Module):
    """One class for both versions, since their users test for it with isinstance."""

    bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **unknown: object,
    ) -> None:
        super().__init__()
        refuse_keywords(self, unknown)
        self.eps = eps
        self.drop = nn.Dropout(dropout_p) if dropout_p else None
        self.weight = nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Normed:
        if (drop := getattr(self, "drop", None)) is not None:  # one pickled by 1.x has no such name
            x = drop(x)
        return rms_norm_fn_1x(
            x, self.weight, self.bias, residual, prenorm, residual_in_fp32, self.eps
        )
