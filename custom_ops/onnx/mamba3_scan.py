"""The portable body of `Mamba3Scan`.

A token enters the state twice: with its own weight g, and one step later with what the trapezoid
rule leaves of the next token's step. Both parts then decay alike, so the SSD core does the work
with their sum as w. A token of rank R is R rows of the core.
"""

import math
from collections.abc import Callable

from ssmrt.custom_ops.onnx.activations import biased, gated, sigmoid, softplus
from ssmrt.custom_ops.onnx.builder.tensor import (
    FLOAT,
    Tensor,
    arange,
    maximum,
    minimum,
    node,
    where,
)
from ssmrt.custom_ops.onnx.chunks import Chunks, chunks_of
from ssmrt.custom_ops.onnx.rms_norm import normalized
from ssmrt.custom_ops.onnx.rotation import rotate
from ssmrt.custom_ops.onnx.sequences import sequences_of, slots_of
from ssmrt.custom_ops.onnx.ssd_core import CHUNK_ROWS, ssd_core

_DECAY_RATES: dict[str, Callable[[Tensor], Tensor]] = {
    "heavy_tail": lambda a: maximum(a, 0) + 1 / (1 - minimum(a, 0)),
    "softplus": softplus,
}


def body(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    trap: Tensor,
    angles: Tensor,
    B: Tensor,
    C: Tensor,
    B_bias: Tensor,
    C_bias: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    mimo_x: Tensor | None,
    mimo_z: Tensor | None,
    mimo_o: Tensor | None,
    norm_weight: Tensor | None,
    angle_state: Tensor | None,
    state: Tensor | None,
    k_state: Tensor | None,
    x_state: Tensor | None,
    offsets: Tensor | None,
    slots: Tensor | None,
    past_lengths: Tensor | None,
    *,
    decay: str,
    A_floor: float,
    interleaved: bool,
    eps: float,
) -> list[Tensor]:
    heads, head_dim, pairs = x.size(-2), x.size(-1), angles.size(-1)
    rank, groups, d_state = B.size(-3), B.size(-2), B.size(-1)
    sequences = sequences_of(x, offsets)
    pool = slots_of(sequences, slots, past_lengths)
    chunks = chunks_of(sequences, CHUNK_ROWS if rank == 1 else CHUNK_ROWS // 2)

    def per_rank(u: Tensor, weight: Tensor | None) -> Tensor:
        """(..., heads, head_dim) to (..., heads, rank, head_dim)."""
        u = u.to(FLOAT).unsqueeze(-2)
        if weight is not None:
            return u * weight
        return u if rank == 1 else u.expand(rank, 1)

    def rotated(m: Tensor, bias: Tensor, theta: Tensor) -> Tensor:
        """(..., rank, groups, d_state) to (..., heads, rank, d_state)."""
        m = m.to(FLOAT).swap(-3, -2)
        if groups != 1:
            m = m.take(arange(heads) // (heads // groups), axis=-3)
        cos, sin = (node(f, theta.unsqueeze(-2)) for f in ("Cos", "Sin"))
        return rotate(
            m + bias, cos, sin, pairs=pairs, interleaved=interleaved, distance=d_state // 2
        )

    def as_rows(u: Tensor) -> Tensor:
        """(chunks, size, heads, rank, n) to (chunks, heads, size * rank, n)."""
        return u.swap(1, 2).reshape(theta.measure(0), heads, chunks.size * rank, u.measure(-1))

    delta, log_decay = biased(dt.to(FLOAT), dt_bias), A.to(FLOAT)
    if decay != "none":
        delta = softplus(delta)
        log_decay = -maximum(_DECAY_RATES[decay](log_decay), A_floor) * delta
    own = sigmoid(trap.to(FLOAT)) * delta
    for_previous = delta - own
    turns = node("Tanh", angles.to(FLOAT)) * (delta * math.pi).unsqueeze(-1)
    last_theta, theta = _angles(chunks, pool.read(angle_state, heads, pairs), chunks.split(turns))

    initial = pool.read(state, heads, head_dim, d_state)
    k_before = pool.read(k_state, rank, heads, d_state)
    x_before = pool.read(x_state, heads, head_dim)
    if state is not None:
        owed = per_rank(x_before, mimo_x) * sequences.first(for_previous).unsqueeze(2, 3)
        initial += owed.swap() @ k_before.swap(1, 2)

    v = per_rank(x, mimo_x)
    a, w, g = (
        chunks.split(u).unsqueeze(3, 4)
        for u in (log_decay, own + sequences.following(for_previous), own)
    )
    if rank != 1:
        a, w, g = a.pad(3, 0, rank - 1), w.expand(rank, 1), g.expand(rank, 1)
    k, q = rotated(chunks.split(B), B_bias, theta), rotated(chunks.split(C), C_bias, theta)
    x_rows, k, q, a, w, g = map(as_rows, (chunks.split(v), k, q, a, w, g))
    o, final = ssd_core(chunks, initial, x_rows, k, q, a, w, g, rank)
    o = chunks.join(o.reshape(theta.measure(0), heads, chunks.size, rank, head_dim).swap(1, 2))

    if D is not None:
        o += v * D.unsqueeze(1, 2)
    if norm_weight is not None:
        o = normalized(o, eps) * norm_weight.unsqueeze(1)
    if z is not None:
        o = gated(o, per_rank(z, mimo_z))
    y = (o if mimo_o is None else o * mimo_o).sum(-2)

    idle = sequences.lengths.equals(0).unsqueeze(1, 2)
    last_k = rotated(sequences.last(B.to(FLOAT)), B_bias, last_theta).swap(1, 2)
    return [
        y.to(x.dtype),
        pool.write(angle_state, last_theta),
        pool.write(state, final),
        pool.write(k_state, where(idle.unsqueeze(3), k_before, last_k)),
        pool.write(x_state, where(idle, x_before, sequences.last(x.to(FLOAT)))),
    ]


def _angles(chunks: Chunks, initial: Tensor, turns: Tensor) -> tuple[Tensor, Tensor]:
    """Each sequence's last angles, and each token's. Wrapping early keeps the sums small."""
    turns = _wrapped(turns)
    final, entering = chunks.carry(
        lambda theta, turn: [_wrapped(theta + turn), theta], initial, [turns.sum(1)]
    )
    return final, entering.unsqueeze(1) + turns.cumsum(1)


def _wrapped(theta: Tensor) -> Tensor:
    return theta - math.tau * node("Floor", theta / math.tau + 0.5)
