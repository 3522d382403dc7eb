"""The portable body of `RMSNorm`."""

from ssmrt.custom_ops.onnx.activations import biased, gated
from ssmrt.custom_ops.onnx.builder.tensor import FLOAT, KEEP, Tensor, node


def body(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    gate: Tensor | None,
    *,
    eps: float,
    group_size: int,
    norm_before_gate: bool,
    subtract_mean: bool,
) -> list[Tensor]:
    total = biased(x.to(FLOAT), residual)
    y = total if norm_before_gate else gated(total, gate)
    leading, width = [KEEP] * (x.rank - 1), x.size(-1)
    grouped = group_size not in (0, x.shape[-1])
    if grouped:
        y = y.reshape(*leading, width // group_size, group_size)
    if subtract_mean:
        y -= y.mean(-1, keep=True)
    y = normalized(y, eps)
    if grouped:
        y = y.reshape(*leading, width)
    y = biased(y if weight is None else y * weight, bias)
    y = (gated(y, gate) if norm_before_gate else y).to(x.dtype)
    return [y] if residual is None else [y, total]


def normalized(x: Tensor, eps: float) -> Tensor:
    """`x` over the root mean square of its last axis."""
    # Not Reciprocal, to which CoreML adds an epsilon of its own.
    return x / node("Sqrt", (x * x).mean(-1, keep=True) + eps)
