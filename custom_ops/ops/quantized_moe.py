"""`QuantizedMoE`: `MoE` on 8-bit or 4-bit experts."""

import torch
from torch import Tensor

from ssmrt.custom_ops.core.op import Op
from ssmrt.custom_ops.core.quant_layout import unpack
from ssmrt.custom_ops.ops.moe import reference as mix


def reference(
    x: Tensor,  # (..., width)
    router_logits: Tensor,  # (..., experts), in fp32
    w_in: Tensor,  # (experts, the tiles of each one's matrix)
    w_out: Tensor,  # the same, with the same bits
    score_bias: Tensor | None = None,  # (experts)
    *,
    top_k: int = 1,
    scoring: str = "softmax",
    normalize: bool = False,
    scale: float = 1.0,
    groups: int = 1,
    top_groups: int = 1,
    activation: str = "silu",
) -> Tensor:
    """`moe`, for a width and a hidden size that are whole tiles.

    A kernel may round the inputs of its products as that of `quantized_linear` does.
    """
    w_in, w_out = (torch.stack([unpack(tiles) for tiles in stack]) for stack in (w_in, w_out))
    return mix(
        x,
        router_logits,
        w_in,
        w_out,
        score_bias,
        top_k=top_k,
        scoring=scoring,
        normalize=normalize,
        scale=scale,
        groups=groups,
        top_groups=top_groups,
        activation=activation,
    )


def _outputs(x: Tensor, **_: object) -> list[Tensor]:
    return [x.new_empty(x.shape)]


quantized_moe = Op(
    "QuantizedMoE",
    "quantized_moe",
    reference,
    outputs=_outputs,
    row_axes={},
    states={},
    sensitive_inputs=["router_logits"],
)
