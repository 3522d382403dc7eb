"""Upstream's `seq_idx` and `cu_seqlens`, as the packed input of our ops."""

from dataclasses import dataclass
from typing import overload

import torch
from torch import Tensor


@dataclass(frozen=True)
class Runs:
    """The sequences that lie end to end in the rows of a (batch, length) input.

    With no `offsets`, each row is one sequence and every method leaves its argument alone.
    """

    offsets: Tensor | None = None  # int32 (sequences + 1), into the flattened tokens
    sequence_of: Tensor | None = None  # (batch, length); None where states are per sequence

    @overload
    def pack(self, x: Tensor) -> Tensor: ...
    @overload
    def pack(self, x: Tensor | None) -> Tensor | None: ...
    def pack(self, x: Tensor | None) -> Tensor | None:
        return x if x is None or self.offsets is None else x.flatten(0, 1)

    def unpack(self, y: Tensor, like: Tensor) -> Tensor:
        return y if self.offsets is None else y.unflatten(0, like.shape[:2])

    def starting(self, state: Tensor | None) -> Tensor | None:
        """A row's initial state belongs to its first sequence; the others start from zero."""
        if state is None or self.offsets is None or self.sequence_of is None:
            return state
        pool = state.new_zeros(self.offsets.shape[0] - 1, *state.shape[1:])
        return pool.index_copy(0, self.sequence_of[:, 0], state)

    def final(self, states: Tensor) -> Tensor:
        """A row's final state is that of its last sequence."""
        return states if self.sequence_of is None else states[self.sequence_of[:, -1]]


def runs_of(seq_idx: Tensor | None, cu_seqlens: Tensor | None = None) -> Runs:
    """seq_idx: (batch, length), changing where a sequence starts. cu_seqlens is our `offsets`."""
    if cu_seqlens is not None:
        return Runs(cu_seqlens.int())
    if seq_idx is None:
        return Runs()
    starts = (seq_idx != torch.cat([seq_idx[:, :1] - 1, seq_idx[:, :-1]], 1)).flatten()
    offsets = torch.cat([starts, starts.new_ones(1)]).nonzero()[:, 0]
    return Runs(offsets.int(), starts.long().cumsum(0).view_as(seq_idx) - 1)
