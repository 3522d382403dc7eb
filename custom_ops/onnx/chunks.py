"""Sequences cut into chunks of one length, so that standard ops can work on all of them at once.

A chunk never holds tokens of two sequences, which keeps one sequence's NaN from the others. Every
sequence has at least one chunk, and its last chunk is filled up with zeros.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ssmrt.custom_ops.onnx.builder.control_flow import Step, branch, scan
from ssmrt.custom_ops.onnx.builder.tensor import (
    KEEP,
    Size,
    Tensor,
    arange,
    ceil_div,
    maximum,
    minimum,
    where,
    zeros,
)
from ssmrt.custom_ops.onnx.sequences import Dense, Packed, Sequences, owners_of


@dataclass(frozen=True)
class DenseChunks:
    sequences: Dense
    each: Tensor | None  # the chunks of one sequence; None when it is known to be a single one
    size: Tensor

    @property
    def padded_length(self) -> Tensor:
        return self.size if self.each is None else self.each * self.size

    def split(self, u: Tensor) -> Tensor:
        """Tokens to `(chunks, size, ...)`."""
        u = u.pad(1, 0, self.padded_length - self.sequences.length)
        if self.each is None:
            return u
        return u.reshape(self.sequences.count * self.each, self.size, *[KEEP] * (u.rank - 2))

    def join(self, u: Tensor) -> Tensor:
        """The inverse of `split`."""
        if self.each is not None:
            u = u.reshape(self.sequences.count, self.padded_length, *[KEEP] * (u.rank - 2))
        return u.narrow(1, 0, self.sequences.length)

    def carry(
        self, step: Step, initial: Tensor, inputs: Sequence[Tensor], *, reverse: bool = False
    ) -> Sequence[Tensor]:
        """Pass each sequence's state through its chunks.

        `step(state, *inputs) -> (state, output)` sees one chunk, or a batch of them on an extra
        leading axis. Returns the sequences' final states and the chunks' outputs.
        """
        if self.each is None:
            return step(initial, *inputs)
        count = self.sequences.count
        by_sequence = [
            u.unsqueeze(0).reshape(count, self.each, *[KEEP] * (u.rank - 1)) for u in inputs
        ]
        final, output = scan(step, [initial], by_sequence, axis=1, reverse=reverse)
        return final, output.reshape(1, count * self.each, *[KEEP] * (output.rank - 2)).squeeze(0)


@dataclass(frozen=True)
class PackedChunks:
    sequences: Packed
    size: Tensor
    count: Tensor
    firsts: Tensor  # each sequence's first chunk
    ends: Tensor  # and one past its last

    @property
    def owners(self) -> Tensor:
        """The sequence of each chunk."""
        return owners_of(self.count, self.ends)

    @property
    def starts(self) -> Tensor:
        """The first token of each chunk."""
        return arange(self.count) * self.size - self._shifts.take(self.owners)

    @property
    def places(self) -> Tensor:
        """Where each token lies in the chunks laid end to end."""
        return arange(self.sequences.tokens) + self._shifts.take(self.sequences.owners)

    @property
    def _shifts(self) -> Tensor:
        return self.firsts * self.size - self.sequences.starts

    def split(self, u: Tensor) -> Tensor:
        rows = self.starts.unsqueeze(1) + arange(self.size)
        return self.sequences.pick(
            u, rows, rows < self.sequences.ends.take(self.owners).unsqueeze(1)
        )

    def join(self, u: Tensor) -> Tensor:
        rows = u.reshape(self.count * self.size, 1, *[KEEP] * (u.rank - 2))
        return rows.squeeze(1).take(self.places)

    def carry(
        self, step: Step, initial: Tensor, inputs: Sequence[Tensor], *, reverse: bool = False
    ) -> Sequence[Tensor]:
        def restarting(state: Tensor, opens: Tensor, owner: Tensor, *chunk: Tensor) -> list[Tensor]:
            state, output = step(where(opens, initial.take(owner), state), *chunk)
            return [state, state, output]

        def in_turn() -> list[Tensor]:
            opening, closing = (self.firsts, self.ends - 1)[:: -1 if reverse else 1]
            owners = self.owners
            opens = opening.take(owners).equals(arange(self.count))
            unused = zeros(*(initial.size(axis) for axis in range(1, initial.rank)))
            _, states, output = scan(
                restarting, [unused], [opens, owners, *inputs], reverse=reverse
            )
            return [states.take(closing), output]

        one_each = self.count.equals(self.sequences.count)
        return branch(one_each, lambda: step(initial, *inputs), in_turn)

    def map(self, step: Step, rows: Tensor, *others: Tensor, width: Size) -> Tensor:
        """`step` of each chunk in turn. Its result is shaped like its `rows`, but `width` wide."""
        shape = [rows.measure(axis) for axis in range(rows.rank - 1)]
        (results,) = branch(
            self.count > 0, lambda: scan(step, [], [rows, *others]), lambda: [zeros(*shape, width)]
        )
        return results


Chunks = DenseChunks | PackedChunks


def dense_chunks(sequences: Dense, longest: int | None) -> DenseChunks:
    length = maximum(sequences.length, 1)
    if longest is None:
        return DenseChunks(sequences, None, length)
    each = ceil_div(length, longest)
    return DenseChunks(sequences, each, ceil_div(length, each))


def packed_chunks(sequences: Packed, longest: int, *, skip_empty: bool = False) -> PackedChunks:
    """Chunks no longer than the mean sequence.

    So they hold at most about twice the tokens, however unequal the sequences are, and a batch of
    single tokens has chunks of one.
    """
    lengths = sequences.lengths if skip_empty else maximum(sequences.lengths, 1)
    filled = minimum(lengths, 1).sum(0, keep=True) if skip_empty else sequences.count
    size = minimum(ceil_div(maximum(sequences.tokens, 1), maximum(filled, 1)), longest)
    each = ceil_div(lengths, size)
    ends = each.cumsum(0)
    return PackedChunks(sequences, size, each.sum(0, keep=True), ends - each, ends)


def chunks_of(sequences: Sequences, longest: int) -> Chunks:
    if isinstance(sequences, Dense):
        return dense_chunks(sequences, longest)
    return packed_chunks(sequences, longest)
