"""Drafted tokens, and estimates of how likely the model is to accept them."""

from collections.abc import Sequence
from typing import NamedTuple

_DECAY = 0.97  # so about the last 30 outcomes count


class Proposal(NamedTuple):
    tokens: Sequence[int] = ()
    chances: Sequence[float] = ()
    """For each token, the probability that it is accepted, together with all before it."""


class AcceptanceRate:
    """A moving average of hits, in which `prior` counts as much as `weight` outcomes."""

    def __init__(self, prior: float, weight: float) -> None:
        self.value = prior
        self._prior_hits, self._weight = prior * weight, weight
        self._hits = self._trials = 0.0

    def record(self, is_hit: bool) -> None:
        self._hits = _DECAY * self._hits + is_hit
        self._trials = _DECAY * self._trials + 1
        self.value = (self._prior_hits + self._hits) / (self._weight + self._trials)
