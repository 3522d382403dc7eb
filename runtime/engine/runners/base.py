"""What the engine asks of a model runner."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol, cast

from ssmrt.runtime.engine.cache.prefix_cache import Row, SavedSlot
from ssmrt.runtime.engine.sampling.params import SamplingParams
from ssmrt.runtime.engine.sampling.reference import Floats, Logprobs
from ssmrt.runtime.engine.scheduler import ScheduledChunk

Sample = tuple[int, Logprobs | None]
"""A token, which is negative where sampling failed, and the log-probabilities if asked for."""


class StepInput(NamedTuple):
    chunks: Sequence[ScheduledChunk]
    samplings: Sequence[SamplingParams | None]
    """For each chunk, how to sample the token after it."""
    outputs: Collection[str] = ()
    """The outputs that will be read, beyond the logits that are sampled from."""
    previous: Sequence[int] | None = None
    """Behind a step in flight: for each chunk, the chunk there whose sample is its one token."""


class Step(Protocol):
    """A step that has been submitted."""

    def wait(self) -> Sequence[Sample]:
        """One for each chunk. After an `InferenceError`, its sequences' state is undefined."""

    def read(self, output: str, first_row: int, rows: int) -> Floats:
        """A copy of some of the chunks' output rows. Only until the next step is submitted."""


class StatePools(Protocol):
    """The pools that share an index: all recurrent state by slot, or the KV cache by page."""

    def read(self, rows: Sequence[int]) -> tuple[Row, ...]: ...

    def write(self, rows: Sequence[int], copies: Sequence[Row]) -> None: ...


class ModelRunner(ABC):
    """Copies to and from its pools wait for the steps in flight."""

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

    def save_slot(self, slot: int) -> SavedSlot:
        """A copy of one slot, wherever it is quickest to make."""
        return self.slots.read([slot])[0]

    def restore_slot(self, slot: int, saved: SavedSlot) -> None:
        self.slots.write([slot], [cast(Row, saved)])
