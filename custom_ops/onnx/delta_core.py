"""The chunked form of the gated delta rule, as `ops/delta_core.py` describes it.

ONNX has no triangular solve, so the system is inverted with matrix products. Only the passing of
the state between chunks is sequential.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ssmrt.custom_ops.onnx.activations import decay_of
from ssmrt.custom_ops.onnx.builder.tensor import FLOAT, Tensor, arange, maximum, node
from ssmrt.custom_ops.onnx.chunks import Chunks

CHUNK_ROWS = 32
_LOWEST_LOG_DECAY = -100.0  # forgets everything, as -inf does, but can be multiplied by zero


@dataclass(frozen=True)
class _Level:
    """A chunk cut into aligned blocks of 2, 4, 8... rows. Both masks are (rows, rows), 0 or 1."""

    crossing: Tensor  # row i is in the second half of a block, and row j in its first half
    spans: Tensor  # row j's decay applies between row i and the middle of row i's block


def delta_core(
    chunks: Chunks,
    initial: Tensor,  # (sequences, ..., value_dim, key_dim); "..." are the axes of the heads
    q: Tensor,  # (chunks, ..., rows, key_dim), broadcast over the heads
    k: Tensor,  # like q
    v: Tensor,  # (chunks, ..., rows, value_dim)
    g: Tensor,  # (chunks, ..., rows, key_dim if `by_channel`, else 1): the log decay
    beta: Tensor,  # (chunks, ..., rows, 1)
    *,
    by_channel: bool,
) -> tuple[Tensor, Tensor]:
    """Returns y, shaped like `v`, and the final states."""
    row = arange(q.measure(-2))
    identity = row.unsqueeze(1).equals(row).to(FLOAT)
    levels = [_level(row, 1 << n) for n in range((CHUNK_ROWS - 1).bit_length())]
    g = maximum(g, _LOWEST_LOG_DECAY)
    if by_channel:
        reads, overlaps = _scores_by_channel(q, k, g, identity, levels)
    else:
        between = decay_of((g * (row.unsqueeze(1) > row).to(FLOAT)).cumsum(-2))
        reads = q @ k.swap() * (row.unsqueeze(1) >= row).to(FLOAT) * between
        overlaps = k @ k.swap() * between
    solution = _inverse(overlaps * beta, identity, levels) * beta.swap()

    def step(S: Tensor, *chunk: Tensor) -> list[Tensor]:
        across, queries, keys, keys_at_end, values, solution, reads = chunk
        u = solution @ (values - keys @ S.swap())
        return [S * across + u.swap() @ keys_at_end, queries @ S.swap() + reads @ u]

    from_start = decay_of(g.cumsum(-2))
    to_end = decay_of(g.cumsum(-2, exclusive=True, reverse=True))
    across = from_start.narrow(-2, -1, None)
    final, y = chunks.carry(
        step, initial, [across, q * from_start, k * from_start, k * to_end, v, solution, reads]
    )
    return y, final


def _level(row: Tensor, half: int) -> _Level:
    i, middle = row.unsqueeze(1), row // (2 * half) * (2 * half) + half
    middle_of_i = middle.unsqueeze(1)
    crossing = middle_of_i.equals(middle) & (i >= middle_of_i) & (row < middle)
    spans = node("Abs", (i >= row).to(FLOAT) - (row < middle_of_i).to(FLOAT))
    return _Level(crossing.to(FLOAT), spans)


def _scores_by_channel(
    q: Tensor, k: Tensor, g: Tensor, identity: Tensor, levels: Sequence[_Level]
) -> tuple[Tensor, Tensor]:
    """q_i . k_j for j <= i, and k_i . k_j for j < i, where k_j has decayed until token i.

    Each decay is split at the middle of a block, so that neither of its factors exceeds one.
    """
    reads, overlaps = (q * k).sum(-1, keep=True) * identity, None
    for level in levels:
        decay = decay_of(level.spans @ g)
        keys = k * decay
        reads += (q * decay) @ keys.swap() * level.crossing
        more = keys @ keys.swap() * level.crossing
        overlaps = more if overlaps is None else overlaps + more
    assert overlaps is not None
    return reads, overlaps


def _inverse(matrix: Tensor, identity: Tensor, levels: Sequence[_Level]) -> Tensor:
    """The inverse of the identity plus the part of `matrix` below its diagonal.

    Each level merges the inverses of two half blocks. The shorter (I - A)(I + A^2)(I + A^4)... is
    exact on paper, but in fp32 it loses every digit when a key repeats through a chunk.
    """
    inverse = identity - matrix * levels[0].crossing
    for level in levels[1:]:
        inverse -= inverse @ (matrix * level.crossing) @ inverse
    return inverse
