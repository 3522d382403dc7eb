"""`RMSNorm`: normalisation with an optional residual add, gate and groups."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ssmrt.custom_ops.core.op import Op, state_like, widen


def reference(
    x: Tensor,  # (..., width)
    weight: Tensor | None = None,  # (width)
    bias: Tensor | None = None,  # (width)
    residual: Tensor | None = None,  # like x, in fp32
    gate: Tensor | None = None,  # like x
    *,
    eps: float = 1e-5,
    group_size: int = 0,
    norm_before_gate: bool = False,
    subtract_mean: bool = False,
) -> Any:
    """Normalise `x + residual` over each run of `group_size` channels (0: the whole width).

    silu(`gate`) multiplies the input of the norm, or its output with `norm_before_gate`. With
    `subtract_mean` this is a layer norm. Returns the output, or with a residual the pair of the
    output and the sum in fp32.
    """
    total = widen(x, x) if residual is None else widen(x, x) + residual
    y = total
    if gate is not None and not norm_before_gate:
        y = y * F.silu(widen(gate, x))
    y = y.unflatten(-1, (-1, group_size or x.shape[-1]))
    if subtract_mean:
        y = y - y.mean(-1, keepdim=True)
    y = (y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps)).flatten(-2)
    if weight is not None:
        y = y * weight
    if bias is not None:
        y = y + bias
    if gate is not None and norm_before_gate:
        y = y * F.silu(widen(gate, x))
    return y.to(x.dtype) if residual is None else (y.to(x.dtype), total)


def _outputs(x: Tensor, residual: Tensor | None, **_: object) -> list[Tensor]:
    y = x.new_empty(x.shape)
    return [y] if residual is None else [y, state_like(x, *x.shape)]


rms_norm = Op(
    "RMSNorm",
    "rms_norm",
    reference,
    outputs=_outputs,
    row_axes={"x": 1, "gate": 1},
    states={},
    sensitive_inputs=[],
)
