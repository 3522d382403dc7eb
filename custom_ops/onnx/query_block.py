"""Attention of one block of queries, shared by `Attention` and `CachedAttention`.

Going block by block bounds the scores to `QUERY_BLOCK` rows, and skips the keys that a causal mask
or a window hides from a whole block.
"""

import math
from dataclasses import dataclass

from ssmrt.custom_ops.onnx.builder.tensor import (
    FLOAT,
    KEEP,
    Size,
    Tensor,
    arange,
    maximum,
    minimum,
    node,
    where,
)

QUERY_BLOCK = 128


@dataclass(frozen=True)
class Sight:
    """Which keys a query sees, by their positions."""

    causal: bool
    window: int

    @property
    def limits(self) -> bool:
        return self.causal or self.window > 0

    def keys(self, position: Tensor, rows: Tensor, low: Size, high: Tensor) -> tuple[Size, Tensor]:
        """The part of the keys `low:high` that `rows` queries from `position` on can see."""
        if self.causal:
            high = maximum(minimum(high, position + rows), low)
        if self.window:
            low = minimum(maximum(position - (self.window - 1), low), high)
        return low, high

    def penalty(self, position: Tensor, rows: Tensor, low: Size, high: Tensor) -> Tensor | None:
        """(rows, keys) to add to the scores: 0, or -inf where the key is hidden."""
        if not self.limits:
            return None
        distance = (position + arange(rows)).unsqueeze(1) - arange(high, low)
        if not self.window:
            return hiding(distance >= 0)
        near = distance < self.window
        return hiding(near & (distance >= 0) if self.causal else near)


def hiding(seen: Tensor) -> Tensor:
    return where(seen, 0.0, -math.inf)


def scaled(q: Tensor, head_dim: Size, scale: float | None) -> Tensor:
    if scale is not None:
        return q.to(FLOAT) * scale
    if isinstance(head_dim, int):
        return q.to(FLOAT) * (1 / math.sqrt(head_dim))
    return q.to(FLOAT) / node("Sqrt", head_dim.to(FLOAT))


def attend(
    q: Tensor,  # (..., heads, rows, head_dim), already scaled
    k: Tensor,  # (..., kv_heads, keys, head_dim)
    v: Tensor,  # (..., kv_heads, keys, value_dim)
    penalty: Tensor | None,  # broadcast to (..., heads, rows, keys)
) -> Tensor:
    """(..., heads, rows, value_dim). A row that sees no key is NaN."""
    leading = [q.measure(axis) for axis in range(q.rank - 3)]
    heads, rows, kv_heads, keys = q.measure(-3), q.measure(-2), k.measure(-3), k.measure(-2)
    # The query heads that share a key are rows of one product, so the keys are never repeated.
    shared = [*leading, kv_heads, heads // kv_heads * rows]
    scores = q.reshape(*shared, q.measure(-1)) @ k.to(FLOAT).swap()
    if penalty is not None:
        scores = (scores.reshape(*leading, heads, rows, keys) + penalty).reshape(*shared, keys)
    y = node("Softmax", scores, axis=-1) @ v.to(FLOAT)
    return y.reshape(*[KEEP] * len(leading), heads, rows, KEEP)
