"""What a language model carries from one step to the next, and how a step's tokens are packed."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

PAGE_SIZE = 64

States = Mapping[str, Tensor]


@dataclass(frozen=True)
class StateSpec:
    """One pool of state. Its first axis, left out of `shape`, counts pages or slots."""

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
