"""The portable body of `Attention`."""

import math

from ssmrt.custom_ops.onnx.builder.control_flow import scan
from ssmrt.custom_ops.onnx.builder.tensor import FLOAT, KEEP, Size, Tensor, arange, minimum, where
from ssmrt.custom_ops.onnx.chunks import dense_chunks, packed_chunks
from ssmrt.custom_ops.onnx.query_block import QUERY_BLOCK, Sight, attend, hiding, scaled
from ssmrt.custom_ops.onnx.sequences import Dense, packed


def body(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    offsets: Tensor | None,
    *,
    scale: float | None,
    causal: bool,
    align_end: bool,
    window: int,
) -> list[Tensor]:
    sight = Sight(causal, window)
    queries = scaled(q, q.size(-1), scale)
    keys, values = (u.to(FLOAT).swap(-3, -2) for u in (k, v))
    if offsets is None:
        y = _dense(queries, keys, values, mask, bias, sight, align_end)
    else:
        y = _packed(queries, keys, values, offsets, sight)
    return [y.to(q.dtype)]


def _dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    sight: Sight,
    align_end: bool,
) -> Tensor:
    queries, keys = q.measure(1), k.measure(2)
    blocks = dense_chunks(Dense(q.measure(0), queries), QUERY_BLOCK)
    rows, padded = blocks.size, blocks.padded_length
    q = q.pad(1, 0, padded - queries).swap(1, 2)

    def block(start: Tensor) -> list[Tensor]:
        position = start + (keys - queries) if align_end else start
        low, high = sight.keys(position, rows, 0, keys)
        terms = [
            sight.penalty(position, rows, low, high),
            None if mask is None else hiding(_part(mask, start + arange(rows), low, high)),
            None if bias is None else _part(bias, start + arange(rows), low, high).to(FLOAT),
        ]
        given = [term for term in terms if term is not None]
        penalty = sum(given[1:], given[0]) if given else None
        k_seen, v_seen = (u.narrow(2, low, high) if sight.limits else u for u in (k, v))
        y = attend(q.narrow(2, start, start + rows), k_seen, v_seen, penalty)
        if penalty is not None:
            y = where((penalty > -math.inf).to(FLOAT).sum(-1, keep=True) > 0, y, 0.0)
        return [y]

    (y,) = scan(block, [], [(arange(padded // rows) * rows).unsqueeze(1)])
    y = y.permute(1, 0, 3, 2, 4).reshape(KEEP, 1, padded, KEEP, KEEP).squeeze(1)
    return y.narrow(1, 0, queries)


def _part(u: Tensor, rows: Tensor, low: Size, high: Tensor) -> Tensor:
    """Some rows and the keys `low:high` of a mask or a bias, whose axes may have size 1."""
    if u.shape[2] != 1:
        u = u.take(minimum(rows, u.measure(2) - 1), axis=2)
    return u.narrow(3, minimum(low, u.measure(3) - 1), high)


def _packed(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, sight: Sight) -> Tensor:
    sequences = packed(q.measure(0), offsets)
    blocks = packed_chunks(sequences, QUERY_BLOCK, skip_empty=True)

    def block(q: Tensor, position: Tensor, begin: Tensor, end: Tensor) -> list[Tensor]:
        low, high = sight.keys(position, blocks.size, begin, end)
        penalty = sight.penalty(position, blocks.size, low, high)
        return [attend(q, k.narrow(1, low, high), v.narrow(1, low, high), penalty)]

    spans = blocks.starts, sequences.starts.take(blocks.owners), sequences.ends.take(blocks.owners)
    q = blocks.split(q).swap(1, 2)
    y = blocks.map(block, q, *(u.unsqueeze(1) for u in spans), width=v.measure(2))
    return blocks.join(y.swap(1, 2))
