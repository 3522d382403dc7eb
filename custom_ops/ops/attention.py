"""`Attention`: scaled dot-product attention."""

import math
from itertools import pairwise

import torch
from torch import Tensor

from ssmrt.custom_ops.core.op import Op, widen


def reference(
    q: Tensor,  # (batch, queries, heads, head_dim), or (tokens, heads, head_dim) when packed
    k: Tensor,  # (batch, keys, kv_heads, head_dim), or (tokens, kv_heads, head_dim)
    v: Tensor,  # like k, with any last size
    mask: Tensor | None = None,  # bool, 4-D, broadcast to (batch, heads, queries, keys); True sees
    bias: Tensor | None = None,  # shaped like a mask, added to the scores; -inf hides a key
    offsets: Tensor | None = None,  # packed sequences attend to themselves, with no mask or bias
    *,
    scale: float | None = None,
    causal: bool = False,
    align_end: bool = True,
    window: int = 0,
) -> Tensor:
    """Attention, with `heads / kv_heads` consecutive query heads sharing a key and a value.

    Query i stands at position i, or with `align_end` at i + keys - queries. If `causal`, it sees no
    key after that position; with a `window`, none that is `window` or more before it. A query that
    sees no key gives zeros. `scale` defaults to 1 / sqrt(head_dim).
    """
    if offsets is not None:
        y = q.new_empty((*q.shape[:-1], v.shape[-1]))
        for begin, end in pairwise(offsets.tolist()):
            one = (None, slice(begin, end))
            y[one] = reference(q[one], k[one], v[one], scale=scale, causal=causal, window=window)
        return y

    queries, heads, head_dim = q.shape[1:]
    keys, kv_heads = k.shape[1:3]
    k, v = (widen(u, q).repeat_interleave(heads // kv_heads, 2).transpose(1, 2) for u in (k, v))
    scores = widen(q, q).transpose(1, 2) @ k.mT * (head_dim**-0.5 if scale is None else scale)
    if bias is not None:
        scores = scores + bias

    position = torch.arange(queries, device=q.device) + (keys - queries if align_end else 0)
    distance = position[:, None] - torch.arange(keys, device=q.device)
    if causal:
        scores = scores.masked_fill(distance < 0, -math.inf)
    if window:
        scores = scores.masked_fill(distance >= window, -math.inf)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf)

    blind = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    return (weights @ v).transpose(1, 2).to(q.dtype)


def _outputs(q: Tensor, v: Tensor, **_: object) -> list[Tensor]:
    return [q.new_empty((*q.shape[:-1], v.shape[-1]))]


attention = Op(
    "Attention",
    "attention",
    reference,
    outputs=_outputs,
    row_axes={"q": 2, "k": 2, "v": 2},
    states={},
    sensitive_inputs=[],
    also_typed=["bias"],
)
