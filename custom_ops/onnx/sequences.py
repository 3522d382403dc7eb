"""Dense and packed sequences, and their rows in the state pools.

A caller may bind a pool and its update to one buffer. That is safe only because a body reads the
pool with one Gather and writes it with one ScatterND that depends on what was read.
"""

from dataclasses import dataclass

from ssmrt.custom_ops.onnx.builder.control_flow import require
from ssmrt.custom_ops.onnx.builder.tensor import (
    INT64,
    Size,
    Tensor,
    arange,
    concat,
    node,
    vector,
    where,
    zeros,
)


@dataclass(frozen=True)
class Dense:
    """Tokens are `(batch, length, ...)`."""

    count: Tensor
    length: Tensor

    def first(self, u: Tensor) -> Tensor:
        """Each sequence's first token of `u`, or zeros if it has none."""
        return u.narrow(1, 0, 1).sum(1)

    def last(self, u: Tensor) -> Tensor:
        return u.narrow(1, -1, None).sum(1)

    def following(self, u: Tensor) -> Tensor:
        """For each token, the next one of its sequence in `u`, or zeros."""
        return u.pad(1, 0, 1).narrow(1, 1, None)

    def reversed(self, u: Tensor) -> Tensor:
        """`u` with the tokens of each sequence from last to first."""
        return u.take(self.length - 1 - arange(self.length), 1)

    @property
    def lengths(self) -> Tensor:
        return self.length


@dataclass(frozen=True)
class Packed:
    """Tokens are `(tokens, ...)`; sequence b is `starts[b]:ends[b]`."""

    count: Tensor
    tokens: Tensor
    starts: Tensor
    ends: Tensor

    @property
    def lengths(self) -> Tensor:
        return self.ends - self.starts

    @property
    def owners(self) -> Tensor:
        """The sequence of each token."""
        return owners_of(self.tokens, self.ends)

    def first(self, u: Tensor) -> Tensor:
        return self.pick(u, self.starts, self.lengths > 0)

    def last(self, u: Tensor) -> Tensor:
        return self.pick(u, self.ends - 1, self.lengths > 0)

    def following(self, u: Tensor) -> Tensor:
        rows = arange(self.tokens) + 1
        return self.pick(u, rows, rows < self.ends.take(self.owners))

    def reversed(self, u: Tensor) -> Tensor:
        return u.take((self.starts + self.ends - 1).take(self.owners) - arange(self.tokens))

    def pick(self, u: Tensor, rows: Tensor, real: Tensor) -> Tensor:
        """`u[rows]`, with zeros where not `real`. No product hides a row: it might hold NaN."""
        return u.pad(0, 0, 1).take(where(real, rows, self.tokens))


Sequences = Dense | Packed


def owners_of(total: Size, ends: Tensor) -> Tensor:
    """For each of `total` items, which of the consecutive runs that stop at `ends` holds it."""
    return (arange(total).unsqueeze(1) >= ends).to(INT64).sum(1)


def packed(tokens: Tensor, offsets: Tensor) -> Packed:
    offsets = offsets.to(INT64)
    # 0 <= offsets[0] <= 0, ..., tokens <= offsets[-1] <= tokens, in one comparison.
    chain = concat([vector([0]), offsets, tokens])
    faults = concat([chain[1:] < chain[:-1], offsets[:1] > 0, offsets[-1:] < tokens])
    offsets = require(faults, offsets, "offsets must rise from 0 to the number of tokens")
    starts = offsets[:-1]
    return Packed(starts.measure(0), tokens, starts, offsets[1:])


def sequences_of(x: Tensor, offsets: Tensor | None) -> Sequences:
    if offsets is None:
        return Dense(x.measure(0), x.measure(1))
    return packed(x.measure(0), offsets)


@dataclass(frozen=True)
class Slots:
    """Where the sequences keep their state."""

    count: Tensor
    rows: Tensor
    fresh: Tensor | None

    def read(self, pool: Tensor | None, *shape: Size) -> Tensor:
        """The state that each sequence starts from."""
        if pool is None:
            return zeros(self.count, *shape)
        state = pool.take(self.rows)
        if self.fresh is None:
            return state
        return where(self.fresh.unsqueeze(*range(1, pool.rank)), 0.0, state)

    def write(self, pool: Tensor | None, state: Tensor) -> Tensor:
        return state if pool is None else node("ScatterND", pool, self.rows.unsqueeze(1), state)


def slots_of(sequences: Sequences, slots: Tensor | None, past_lengths: Tensor | None) -> Slots:
    if slots is None:
        rows = arange(sequences.count)
    else:  # Gather refuses a slot that is too large, but would count a negative one from the end.
        rows = require(slots < 0, slots.to(INT64), "slots must not be negative")
    return Slots(sequences.count, rows, None if past_lengths is None else past_lengths.equals(0))
