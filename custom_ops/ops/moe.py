"""`MoE`: routing, and the chosen experts."""

import math

import torch
from torch import Tensor

from ssmrt.custom_ops.core.activations import ACTIVATIONS
from ssmrt.custom_ops.core.op import Op, widen


def reference(
    x: Tensor,  # (..., width)
    router_logits: Tensor,  # (..., experts), in fp32
    w_in: Tensor,  # (experts, 2 * hidden, width) as [gate | up], or (experts, hidden, width)
    w_out: Tensor,  # (experts, width, hidden)
    score_bias: Tensor | None = None,  # (experts)
    *,
    top_k: int = 1,
    scoring: str = "softmax",  # or "sigmoid"
    normalize: bool = False,
    scale: float = 1.0,
    groups: int = 1,
    top_groups: int = 1,
    activation: str = "silu",
) -> Tensor:
    """The weighted sum of each token's `top_k` experts.

    Experts are ranked by score + `score_bias`, within the `top_groups` best of `groups` runs of
    experts (a group counts its two best); of equals, the first wins. The weights are the scores
    alone, divided by their sum if `normalize`, times `scale`.
    """
    tokens = widen(x, x).reshape(-1, x.shape[-1])
    logits = widen(router_logits, x).reshape(-1, router_logits.shape[-1])
    scores = {"softmax": logits.softmax(-1), "sigmoid": logits.sigmoid()}[scoring]
    ranks = scores if score_bias is None else scores + score_bias
    if groups > 1:
        grouped = ranks.unflatten(-1, (groups, -1))
        strength = grouped.topk(min(2, grouped.shape[-1])).values.sum(-1)
        kept = torch.zeros_like(strength, dtype=torch.bool)
        kept = kept.scatter(-1, _best(strength, top_groups), True)
        ranks = grouped.masked_fill(~kept[..., None], -math.inf).flatten(-2)
    chosen = _best(ranks, top_k)
    weights = scores.gather(-1, chosen)
    if normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)

    hidden = w_out.shape[-1]
    y = torch.zeros_like(tokens)
    for expert in chosen.unique().tolist():
        rows, choice = torch.where(chosen == expert)
        inner = tokens[rows] @ widen(w_in[expert], x).mT
        active = ACTIVATIONS[activation](inner[:, :hidden])
        if inner.shape[-1] > hidden:
            active = active * inner[:, hidden:]
        result = active @ widen(w_out[expert], x).mT
        y = y.index_add(0, rows, scale * weights[rows, choice, None] * result)
    return y.reshape(x.shape).to(x.dtype)


def _best(values: Tensor, count: int) -> Tensor:
    return values.argsort(dim=-1, descending=True, stable=True)[..., :count]


def _outputs(x: Tensor, **_: object) -> list[Tensor]:
    return [x.new_empty(x.shape)]


moe = Op(
    "MoE",
    "moe",
    reference,
    outputs=_outputs,
    row_axes={},
    states={},
    sensitive_inputs=["router_logits"],
    also_typed=["w_in", "w_out"],
)
