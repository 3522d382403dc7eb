"""What a language model carries from one step to the next, and how a step's tokens are packed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

PAGE_SIZE = 64  # tokens in one page of the KV cache

States = Mapping[str, Tensor]


@dataclass(frozen=True)
class StateSpec:
    """One pool: a layer's state of one kind, for every sequence.

    Its first axis is left out of `shape`. It counts pages in the KV cache, which is `paged`, and
    slots, one for each sequence, in a recurrent state.
    """

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    paged: bool = False


class Packing(NamedTuple):
    """Where each sequence of a packed step lies. All None for dense `(batch, length)` input."""

    offsets: Tensor | None = None  # (sequences + 1)
    slots: Tensor | None = None  # (sequences)
    past_lengths: Tensor | None = None  # (sequences)
    block_table: Tensor | None = None  # (sequences, pages)

    @property
    def sequences(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """The last three inputs of a recurrent op."""
        return self.offsets, self.slots, self.past_lengths


DENSE = Packing()
