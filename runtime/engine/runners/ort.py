"""Steps of a model that is not compiled, as runs of its onnxruntime session. numpy samples."""

from abc import abstractmethod
from array import array
from collections.abc import Callable, Sequence

import numpy as np

from ssmrt.runtime.engine.cache.capacity import Capacity
from ssmrt.runtime.engine.runners.base import ModelRunner, Sample, Step, StepInput
from ssmrt.runtime.engine.runners.ort_pools import HostPool, Pool, PoolGroup
from ssmrt.runtime.engine.sampling import reference
from ssmrt.runtime.engine.sampling.params import SamplingParams
from ssmrt.runtime.engine.sampling.reference import Floats
from ssmrt.runtime.engine.scheduler import ScheduledChunk, SequenceData
from ssmrt.runtime.errors import InferenceError
from ssmrt.runtime.format.signature import PackedLayout
from ssmrt.runtime.native.binding import NOT_SAMPLED
from ssmrt.runtime.ort import denormals
from ssmrt.runtime.ort.errors import ORT_ERRORS, one_line
from ssmrt.runtime.ort.loaded_model import LoadedModel
from ssmrt.runtime.types.tensors import Array, StateSpec


class _FinishedStep:
    def __init__(self, runner: ModelRunner, step: StepInput, logits: Floats) -> None:
        self._runner, self._chunks, self._logits = runner, step.chunks, logits
        self._samples: list[Sample] = []

    def sample(self, samplings: Sequence[SamplingParams | None]) -> None:
        row = -1
        for chunk, params in zip(self._chunks, samplings, strict=True):
            row, position = row + chunk.output_rows, chunk.start + chunk.length
            if params is None:
                self._samples.append((NOT_SAMPLED, None))
            else:
                self._samples.append(self._runner.sample(self._logits[row], params, position))

    def keep(self) -> None:
        """No step is submitted behind this one."""

    def wait(self) -> list[Sample]:
        return self._samples

    def read(self, output: str, first_row: int, rows: int) -> Floats:
        return self._logits[first_row : first_row + rows].copy()


class FeedingRunner(ModelRunner):
    """A runner that is given the graph's index inputs as arrays, and returns its logits."""

    def __init__(self, layout: PackedLayout, token_count: int) -> None:
        self.output_widths = {"logits": layout.vocabulary}
        self._has_pages, self._token_count = bool(layout.paged_states), token_count

    @abstractmethod
    def run(self, feeds: dict[str, Array]) -> Floats:
        """The logits last until the next call."""

    def submit(self, step: StepInput) -> Step:
        try:
            logits = self.run(_index_feeds(step.chunks, self._has_pages))
        except ORT_ERRORS as error:
            raise InferenceError(f"the model failed to run: {one_line(error)}") from None
        return _FinishedStep(self, step, logits)

    def sample(self, logits: Floats, params: SamplingParams, position: int) -> Sample:
        logits = logits[: self._token_count]
        token = reference.sample(logits, params, position)
        if token < 0 or params.logprobs is None:
            return token, None
        return token, reference.log_probabilities(logits, token, params.logprobs)


def _index_feeds(
    chunks: Sequence[ScheduledChunk[SequenceData]], has_pages: bool
) -> dict[str, Array]:
    sequences = [chunk.sequence for chunk in chunks]
    tokens, offsets, rows = array("i"), [0], list[int]()
    for data, start, length, wanted, _ in chunks:
        tokens += data.tokens[start : start + length]
        offsets.append(len(tokens))
        rows += range(len(tokens) - wanted, len(tokens))
    feeds: dict[str, Array] = {
        "input_ids": np.array(tokens, np.int64),
        "offsets": np.array(offsets, np.int32),
        "slots": np.array([data.slot for data in sequences], np.int32),
        "past_lengths": np.array([chunk.start for chunk in chunks], np.int32),
        "logit_rows": np.array(rows or [0], np.int32),  # not every provider takes empty tensors
    }
    if has_pages:
        width = max(len(data.pages) for data in sequences)
        table = feeds["block_table"] = np.zeros((len(sequences), width), np.int32)
        for row, data in zip(table, sequences, strict=True):
            row[: len(data.pages)] = data.pages
    return feeds


class InPlaceRunner(FeedingRunner):
    """Each pool is bound once, as both `past` and `present`, so no state is ever copied."""

    slots: PoolGroup[Pool]
    pages: PoolGroup[Pool]

    def __init__(
        self,
        model: LoadedModel,
        layout: PackedLayout,
        capacity: Capacity,
        make_pool: Callable[[StateSpec, int], Pool],
    ) -> None:
        assert model.file.language is not None
        super().__init__(layout, model.file.language.token_count)
        self.slots = PoolGroup([make_pool(spec, capacity.slots) for spec in layout.slot_states])
        self.pages = PoolGroup([make_pool(spec, capacity.pages) for spec in layout.paged_states])
        self._session = model.session
        self._flushes_denormals = model.flushes_denormals
        self._binding = self._session.io_binding()
        for pool in (*self.slots.pools, *self.pages.pools):
            self._binding.bind_ortvalue_input(pool.spec.past, pool.value)
            self._binding.bind_ortvalue_output(pool.spec.present, pool.value)
        self._room = np.empty((capacity.slots, layout.vocabulary), np.float32)

    def run(self, feeds: dict[str, Array]) -> Floats:
        rows, room = len(feeds["logit_rows"]), self._room
        logits = room[:rows] if rows <= len(room) else np.empty((rows, room.shape[1]), np.float32)
        for name, values in feeds.items():
            self._binding.bind_cpu_input(name, values)
        self._binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
        with denormals.flushed(self._flushes_denormals):
            self._session.run_with_iobinding(self._binding)
        return logits


class CopyingRunner(FeedingRunner):
    """For other providers, which may not be safe in place: a step gets a copy of its own rows."""

    slots: PoolGroup[HostPool]
    pages: PoolGroup[HostPool]

    def __init__(self, model: LoadedModel, layout: PackedLayout, capacity: Capacity) -> None:
        assert model.file.language is not None
        super().__init__(layout, model.file.language.token_count)
        self.slots = PoolGroup([HostPool(spec, capacity.slots) for spec in layout.slot_states])
        self.pages = PoolGroup([HostPool(spec, capacity.pages) for spec in layout.paged_states])
        self._model = model

    def run(self, feeds: dict[str, Array]) -> Floats:
        slots = feeds["slots"]
        feeds["slots"] = np.arange(len(slots), dtype=np.int32)
        used = [(pool, slots) for pool in self.slots.pools]
        if (table := feeds.get("block_table")) is not None:
            pages, places = np.unique(table, return_inverse=True)
            feeds["block_table"] = places.reshape(table.shape).astype(np.int32)
            used += [(pool, pages) for pool in self.pages.pools]
        feeds |= {pool.spec.past: pool.array[rows] for pool, rows in used}
        outputs = ["logits", *(pool.spec.present for pool, _ in used)]
        logits, *presents = self._model.run_unchecked(feeds, outputs)
        for (pool, rows), present in zip(used, presents, strict=True):
            pool.array[rows] = present
        return logits
