"""Made-up inputs for a language model's packed graph."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor

from ssmrt.models import LanguageModel, StateSpec

_SLOTS = 3
_PAGES = 7
_PAGES_OF_SLOT = ((5, 1, 6, 0), (0, 0, 0, 0), (3, 2, 0, 0))


@dataclass(frozen=True)
class Sample:
    """Consecutive steps, each of which goes on from the state that the one before it left."""

    steps: tuple[dict[str, Tensor], ...]
    specs: tuple[StateSpec, ...]

    @classmethod
    def for_tracing(cls, model: LanguageModel) -> Self:
        return cls._draw(model, [{0: 6, 2: 5}], seed=0)

    @classmethod
    def for_checking(cls, model: LanguageModel, seed: int) -> Self:
        """Lengths that cross a chunk and a page, then a mixed step, then a lone token."""
        return cls._draw(model, [{2: 67, 0: 2}, {0: 1, 2: 5}, {2: 1}], seed)

    @classmethod
    def _draw(cls, model: LanguageModel, lengths: Sequence[Mapping[int, int]], seed: int) -> Self:
        """`lengths` has, for each step, the number of new tokens in each slot."""
        random = torch.Generator().manual_seed(seed)
        specs = tuple(model.state_specs())
        consumed = [0] * _SLOTS
        steps = []
        for new in lengths:
            tokens = sum(new.values())
            indices = {
                "offsets": [0, *accumulate(new.values())],
                "slots": list(new),
                "past_lengths": [consumed[slot] for slot in new],
                "logit_rows": list(range(tokens))[::-1],
            }
            ids = torch.randint(model.config.token_count, (tokens,), generator=random)
            feeds = {"input_ids": ids} | {name: _int32(values) for name, values in indices.items()}
            if any(spec.paged for spec in specs):
                feeds["block_table"] = _int32([_PAGES_OF_SLOT[slot] for slot in new])
            steps.append(feeds)
            for slot, length in new.items():
                consumed[slot] += length
        return cls(tuple(steps), specs)

    def pools(self, *, wide: bool = False) -> dict[str, Tensor]:
        """The `past.*` inputs of the first step: NaN, which no fresh sequence may read.

        They are views of one element, and so take no memory. `wide` makes all of them fp32.
        """
        return {
            f"past.{spec.name}": torch.tensor(
                math.nan, dtype=torch.float32 if wide else spec.dtype
            ).expand(_PAGES if spec.paged else _SLOTS, *spec.shape)
            for spec in self.specs
        }


def _int32(values: Sequence[object]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)
