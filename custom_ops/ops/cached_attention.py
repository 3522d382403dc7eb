"""`CachedAttention`: causal attention of packed tokens over a paged key/value pool."""

from itertools import pairwise

import torch
from torch import Tensor

from ssmrt.custom_ops.core.op import Op, widen
from ssmrt.custom_ops.core.rotation import rotate
from ssmrt.custom_ops.ops.attention import reference as attend


def rotary_embedding(
    u: Tensor,  # (..., length, heads, head_dim)
    positions: Tensor,  # (length)
    frequencies: Tensor,  # (pairs)
    *,
    interleaved: bool,
    scale: float = 1.0,
) -> Tensor:
    """Turn the first `2 * pairs` elements of each head by `position * frequency`."""
    # Models are trained on angles rounded to fp32, so that rounding is part of the definition.
    angles = widen(positions.float()[:, None, None] * frequencies.float(), u)
    cos, sin = angles.cos() * scale, angles.sin() * scale
    pairs = frequencies.shape[0]
    return rotate(widen(u, u), cos, sin, interleaved=interleaved, distance=pairs).to(u.dtype)


def reference(
    q: Tensor,  # (tokens, heads, head_dim)
    k: Tensor,  # (tokens, kv_heads, head_dim)
    v: Tensor,  # like k
    key_pool: Tensor,  # (pages, kv_heads, page_size, head_dim), of the type of k
    value_pool: Tensor,  # like key_pool
    offsets: Tensor,  # (sequences + 1)
    past_lengths: Tensor,  # (sequences)
    block_table: Tensor,  # (sequences, most pages); entries past a sequence's end are not read
    frequencies: Tensor | None = None,  # (pairs), for the rotary embedding
    *,
    scale: float | None = None,
    window: int = 0,
    interleaved: bool = False,
    rotary_scale: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Store each sequence's new keys (rotated) and values, and attend to all that it has.

    Position p of sequence b is row `p % page_size` of page `block_table[b, p // page_size]`. The
    other rows may hold anything. Returns the output, shaped like `q`, and the two pools.
    """
    page_size = key_pool.shape[2]
    y, key_pool, value_pool = torch.empty_like(q), key_pool.clone(), value_pool.clone()
    for b, (begin, end) in enumerate(pairwise(offsets.tolist())):
        past = int(past_lengths[b])
        positions = torch.arange(past + end - begin, device=q.device)
        pages, rows = block_table.to(q.device)[b, positions // page_size], positions % page_size
        queries, keys = q[begin:end], k[begin:end]
        if frequencies is not None:
            queries, keys = (
                rotary_embedding(
                    u, positions[past:], frequencies, interleaved=interleaved, scale=rotary_scale
                )
                for u in (queries, keys)
            )
        key_pool[pages[past:], :, rows[past:]] = keys
        value_pool[pages[past:], :, rows[past:]] = v[begin:end]
        keys, values = key_pool[pages, :, rows], value_pool[pages, :, rows]
        y[None, begin:end] = attend(
            queries[None], keys[None], values[None], scale=scale, causal=True, window=window
        )
    return y, key_pool, value_pool


def _outputs(q: Tensor, key_pool: Tensor, value_pool: Tensor, **_: object) -> list[Tensor]:
    return [u.new_empty(u.shape) for u in (q, key_pool, value_pool)]


cached_attention = Op(
    "CachedAttention",
    "cached_attention",
    reference,
    outputs=_outputs,
    row_axes={"q": 2, "k": 2, "v": 2},
    states={"key_pool": "key", "value_pool": "value"},
    sensitive_inputs=[],
    also_typed=["key_pool", "value_pool"],
)
