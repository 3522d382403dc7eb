"""The portable body of `SSDScan`."""

import math

from ssmrt.custom_ops.onnx.activations import biased, clip, gated, softplus
from ssmrt.custom_ops.onnx.builder.tensor import FLOAT, KEEP, Size, Tensor
from ssmrt.custom_ops.onnx.chunks import chunks_of
from ssmrt.custom_ops.onnx.sequences import sequences_of, slots_of
from ssmrt.custom_ops.onnx.ssd_core import CHUNK_ROWS, ssd_core


def body(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    state: Tensor | None,
    offsets: Tensor | None,
    slots: Tensor | None,
    past_lengths: Tensor | None,
    *,
    dt_softplus: bool,
    dt_min: float,
    dt_max: float,
    reverse: bool,
) -> list[Tensor]:
    heads, head_dim, groups, d_state = x.size(-2), x.size(-1), B.size(-2), B.size(-1)
    per_group = heads // groups
    sequences = sequences_of(x, offsets)
    pool = slots_of(sequences, slots, past_lengths)
    chunks = chunks_of(sequences, CHUNK_ROWS)

    delta = biased(dt.to(FLOAT), dt_bias)
    if dt_softplus:
        delta = softplus(delta)
    if dt_min > (0 if dt_softplus else -math.inf) or dt_max < math.inf:
        delta = clip(delta, dt_min, dt_max)

    def by_head(u: Tensor, sharing: Size, width: Size) -> Tensor:
        """Tokens to (chunks, groups, sharing, rows, width)."""
        u = sequences.reversed(u) if reverse else u
        return chunks.split(u).reshape(KEEP, KEEP, groups, sharing, width).permute(0, 2, 3, 1, 4)

    u, w = x.to(FLOAT), by_head(delta, per_group, 1)
    initial = pool.read(state, heads, head_dim, d_state)
    y, final = ssd_core(
        chunks,
        initial.reshape(KEEP, groups, per_group, head_dim, d_state),
        by_head(u, per_group, head_dim),
        by_head(B.to(FLOAT), 1, d_state),
        by_head(C.to(FLOAT), 1, d_state),
        w * A.reshape(groups, per_group, 1, 1),
        w,
    )
    y = chunks.join(y.permute(0, 3, 1, 2, 4).reshape(KEEP, KEEP, heads, head_dim))
    y = sequences.reversed(y) if reverse else y
    if D is not None:
        y += u * (D.unsqueeze(1) if D.rank == 1 else D)
    final = final.reshape(KEEP, heads, head_dim, d_state)
    return [gated(y, z).to(x.dtype), pool.write(state, final)]
