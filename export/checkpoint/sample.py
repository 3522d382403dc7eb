"""Synthetic inputs for a language model's packed graph."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor

from ssmrt.models import LanguageModel, StateSpec
from ssmrt.models.prediction_head import PredictionHead
from ssmrt.runtime.format.prediction_head import TOKEN_STATES

LONGEST_TEXT = 256  # the tokens that fit in the four KV cache pages of slot 0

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
        return cls._random(model, [{0: 6, 2: 5}], seed=0)

    @classmethod
    def for_checking(cls, model: LanguageModel, seed: int) -> Self:
        """A prefill that crosses a scan chunk and a KV cache page, a mixed step, then a decode."""
        return cls._random(model, [{2: 67, 0: 2}, {0: 1, 2: 5}, {2: 1}], seed)

    @classmethod
    def of_texts(cls, texts: Sequence[Sequence[int]], specs: tuple[StateSpec, ...]) -> Self:
        """One step for each text, from zero state."""
        return cls(tuple(_feeds(torch.tensor(t), {0: len(t)}, [0], specs) for t in texts), specs)

    @classmethod
    def of_one_sequence(cls, steps: Sequence[Sequence[int]], specs: tuple[StateSpec, ...]) -> Self:
        """Each step has the sequence's next tokens, and asks for the logits of its last alone."""
        feeds = [
            _feeds(torch.tensor(tokens), {0: len(tokens)}, [read], specs)
            for tokens, read in zip(steps, accumulate(map(len, steps), initial=0), strict=False)
        ]
        return cls(tuple(step | {"logit_rows": step["logit_rows"][:1]} for step in feeds), specs)

    @classmethod
    def _random(cls, model: LanguageModel, lengths: Sequence[Mapping[int, int]], seed: int) -> Self:
        """`lengths` has, for each step, the number of new tokens in each slot."""
        random = torch.Generator().manual_seed(seed)
        specs = tuple(model.state_specs())
        consumed = [0] * _SLOTS
        steps = []
        for new in lengths:
            ids = torch.randint(model.config.token_count, (sum(new.values()),), generator=random)
            steps.append(_feeds(ids, new, consumed, specs))
            if isinstance(model, PredictionHead):
                steps[-1][TOKEN_STATES] = torch.randn(
                    len(ids), model.config.d_model, generator=random
                )
            for slot, length in new.items():
                consumed[slot] += length
        return cls(tuple(steps), specs)

    def pools(self, *, fp32: bool = False) -> dict[str, Tensor]:
        """The `past.*` inputs of the first step: NaN, which no fresh sequence may read.

        They are views of one element, and so take no memory. `fp32` makes all of them fp32.
        """
        return {
            f"past.{spec.name}": torch.tensor(
                math.nan, dtype=torch.float32 if fp32 else spec.dtype
            ).expand(_PAGES if spec.paged else _SLOTS, *spec.shape)
            for spec in self.specs
        }


def _feeds(
    ids: Tensor, new: Mapping[int, int], consumed: Sequence[int], specs: Sequence[StateSpec]
) -> dict[str, Tensor]:
    indices: dict[str, Sequence[object]] = {
        "offsets": [0, *accumulate(new.values())],
        "slots": list(new),
        "past_lengths": [consumed[slot] for slot in new],
        "logit_rows": list(range(len(ids)))[::-1],
    }
    if any(spec.paged for spec in specs):
        indices["block_table"] = [_PAGES_OF_SLOT[slot] for slot in new]
    return {"input_ids": ids} | {k: torch.tensor(v, dtype=torch.int32) for k, v in indices.items()}
