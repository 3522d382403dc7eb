"""What the engine asks of a model runner."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, cast

from ssmrt.runtime.engine.cache.prefix_cache import Row, SavedRow
from ssmrt.runtime.engine.sampling.params import SamplingParams
from ssmrt.runtime.engine.sampling.reference import Floats, Logprobs
from ssmrt.runtime.engine.scheduler import ScheduledChunk, SequenceData

Sample = tuple[int, Logprobs | None]
"""A token, which is negative where sampling failed, and the log-probabilities if asked for."""


class StepInput(NamedTuple):
    chunks: Sequence[ScheduledChunk[SequenceData]]
    outputs: Collection[str] = ()
    """The outputs that will be read or sampled from."""
    previous: Mapping[Any, int] | None = None
    """Behind a step in flight: the chunk there of each sequence that continues from its sample."""
    token_states: Floats | None = None
    """For a prediction head: a hidden state for each token."""


class Step(Protocol):
    """A step whose forward pass has been submitted. Only `wait` and `read` may follow the next."""

    def sample(self, samplings: Sequence[SamplingParams | None]) -> None:
        """Says for each chunk how to sample after its tokens, and so after each of its drafts."""

    def keep(self) -> None:
        """Makes the outputs last beyond the next step."""

    def wait(self) -> list[Sample]:
        """One for each chunk and each draft. After an `InferenceError`, the state is undefined."""

    def read(self, output: str, first_row: int, rows: int) -> Floats:
        """A copy of some of the chunks' output rows."""


class StatePools(Protocol):
    """The pools that share an index: all recurrent state by slot, or the KV cache by page."""

    def read(self, rows: Sequence[int]) -> tuple[Row, ...]: ...

    def write(self, rows: Sequence[int], copies: Sequence[Row]) -> None: ...


class ModelRunner(ABC):
    """Copies to and from its pools come after the steps in flight."""

    slots: StatePools
    pages: StatePools
    output_widths: dict[str, int]
    """The outputs that a step can give, with the size of a row of each."""
    depth = 0
    """The steps that may stay in flight while the engine works on the last one's tokens: 0 or 1."""

    @abstractmethod
    def submit(self, step: StepInput) -> Step:
        """Advances the pools. After an `InferenceError`, these sequences' state is undefined."""

    @abstractmethod
    def sample(self, logits: Floats, params: SamplingParams, position: int) -> Sample:
        """Samples as a step would, from logits that were saved."""

    def read_slot(self, slot: int, length: int) -> Row:
        """A copy on the host, of the state after `length` tokens. That undoes any later drafts."""
        return self.slots.read([slot])[0]

    def save_slot(self, slot: int, length: int) -> SavedRow:
        """The same, wherever it is quickest to make."""
        return self.read_slot(slot, length)

    def restore_slot(self, slot: int, saved: SavedRow) -> None:
        self.slots.write([slot], [cast(Row, saved)])

    def save_pages(self, pages: Sequence[int]) -> tuple[SavedRow, ...]:
        return self.pages.read(pages)

    def restore_pages(self, pages: Sequence[int], saved: Sequence[SavedRow]) -> None:
        self.pages.write(pages, cast(Sequence[Row], saved))
