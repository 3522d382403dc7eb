"""The portable body of `CachedAttention`.

One ScatterND is the only reader of each pool, and the attention reads its result. So a caller may
bind a pool and its update to one buffer.
"""

from ssmrt.custom_ops.onnx.builder.control_flow import require
from ssmrt.custom_ops.onnx.builder.tensor import (
    FLOAT,
    INT64,
    KEEP,
    Tensor,
    arange,
    ceil_div,
    concat,
    node,
    vector,
)
from ssmrt.custom_ops.onnx.chunks import packed_chunks
from ssmrt.custom_ops.onnx.query_block import QUERY_BLOCK, Sight, attend, scaled
from ssmrt.custom_ops.onnx.rotation import rotate
from ssmrt.custom_ops.onnx.sequences import packed


def body(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_pool: Tensor,
    value_pool: Tensor,
    offsets: Tensor,
    past_lengths: Tensor,
    block_table: Tensor,
    frequencies: Tensor | None,
    *,
    scale: float | None,
    window: int,
    interleaved: bool,
    rotary_scale: float,
) -> list[Tensor]:
    kv_heads, page_size, head_dim = k.size(1), key_pool.size(2), q.size(2)
    # The index arithmetic reads nothing of this layer's, not even the number of tokens, so that
    # onnxruntime does it once for all layers. It is half of the nodes.
    tokens = offsets.take(vector([-1])).to(INT64)
    room = block_table.measure(0) * block_table.measure(1) * page_size
    tokens = require(tokens > room, tokens, "offsets must rise within the room in block_table")
    sequences = packed(tokens, offsets)
    rows = q.measure(0)
    rows = require(
        concat([rows < tokens, rows > tokens]), rows, "offsets must rise to the rows of q"
    )
    q, k, v = (u.reshape(rows, KEEP, KEEP) for u in (q, k, v))
    past = require(past_lengths < 0, past_lengths.to(INT64), "past_lengths must not be negative")
    table = block_table.to(INT64)
    in_use = arange(table.measure(1)) * page_size < (past + sequences.lengths).unsqueeze(1)
    table = require((in_use & (table < 0)).reshape(-1), table, "pages must not be negative")
    shifts = past - sequences.starts  # from a token's index to its position
    positions = arange(sequences.tokens) + shifts.take(sequences.owners)

    queries, keys = q.to(FLOAT), k
    if frequencies is not None:
        angles, pairs = positions.to(FLOAT).unsqueeze(1, 2) * frequencies, frequencies.size(0)
        cos, sin = (node(f, angles) * rotary_scale for f in ("Cos", "Sin"))
        queries, keys = (
            rotate(u.to(FLOAT), cos, sin, pairs=pairs, interleaved=interleaved, distance=pairs)
            for u in (q, k)
        )

    entries = positions // page_size
    pages = node("GatherND", table, _coordinates(sequences.owners, entries), rank=1)
    in_page = positions - entries * page_size
    places = _coordinates(pages.unsqueeze(1), arange(kv_heads), in_page.unsqueeze(1))
    key_pool = node("ScatterND", key_pool, places, keys.to(k.dtype))
    value_pool = node("ScatterND", value_pool, places, v)

    sight, blocks = Sight(True, window), packed_chunks(sequences, QUERY_BLOCK, skip_empty=True)

    def block(q: Tensor, position: Tensor, total: Tensor, pages: Tensor) -> list[Tensor]:
        low, high = sight.keys(position, blocks.size, 0, total)
        first, stop = low // page_size, ceil_div(high, page_size)
        wanted = _coordinates(pages.narrow(0, first, stop), arange(kv_heads).unsqueeze(1))

        def cached(pool: Tensor) -> Tensor:
            """The keys or values `low:high`. The rest of their pages may hold NaN."""
            found = node("GatherND", pool, wanted)
            found = found.reshape(kv_heads, (stop - first) * page_size, head_dim)
            return found.narrow(1, low - first * page_size, high - first * page_size)

        penalty = sight.penalty(position, blocks.size, low, high)
        return [attend(q, cached(key_pool), cached(value_pool), penalty)]

    y = blocks.map(
        block,
        blocks.split(scaled(queries, head_dim, scale)).swap(1, 2),
        (blocks.starts + shifts.take(blocks.owners)).unsqueeze(1),
        (past + sequences.lengths).take(blocks.owners).unsqueeze(1),
        table.take(blocks.owners),
        width=head_dim,
    )
    return [blocks.join(y.swap(1, 2)).to(q.dtype), key_pool, value_pool]


def _coordinates(*axes: Tensor) -> Tensor:
    """Indices that broadcast against each other, stacked on a new last axis."""
    origin = axes[0] * 0 + axes[1] * 0
    return concat([(origin + axis).unsqueeze(-1) for axis in axes], -1)
