"""Steps of a compiled model through the C API, on the CPU or a GPU. The library samples."""

import ctypes
import itertools
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from ssmrt.runtime.engine.cache.capacity import BlockAllocator, Capacity
from ssmrt.runtime.engine.cache.prefix_cache import TOKEN_BYTES, Row, SavedRow
from ssmrt.runtime.engine.runners.base import ModelRunner, Sample, Step, StepInput
from ssmrt.runtime.engine.sampling.params import SamplingParams
from ssmrt.runtime.engine.sampling.reference import Floats
from ssmrt.runtime.engine.scheduler import ScheduledChunk, SequenceData
from ssmrt.runtime.errors import InferenceError
from ssmrt.runtime.format.model_file import BFLOAT16, ONNX_TYPES
from ssmrt.runtime.format.signature import PackedLayout
from ssmrt.runtime.host import default_threads, physical_cores
from ssmrt.runtime.native import binding, handles
from ssmrt.runtime.ort.loaded_model import LoadedModel
from ssmrt.runtime.ort.provider import HOST

_DTYPES = {number: dtype for dtype, number in ONNX_TYPES.items()}

_Place = TypeVar("_Place")


class NativeRunner(ModelRunner):
    """On a GPU it runs one step ahead, and keeps saved slots and pages there while it has room.

    A copy to the host would wait for the step in flight, and then hold up the next for as long as
    dozens of steps take.
    """

    def __init__(self, model: LoadedModel, layout: PackedLayout, capacity: Capacity) -> None:
        assert model.native is not None and model.placement.target is not None
        self._session = model.session  # which owns the weights
        is_bf16 = any(spec.dtype == BFLOAT16 for spec in layout.slot_states)
        options = binding.SsmrtContextOptions(
            slots=min(capacity.slots, 1 << 62),
            pages=min(capacity.pages + capacity.spare_pages, 1 << 62),
            state_type=ONNX_TYPES[BFLOAT16] if is_bf16 else 0,
            threads=model.threads or default_threads() or physical_cores(),
        )
        context = self._context = handles.Context(model.native, options)
        footprint, info = capacity.footprint, model.native.info()
        self.slots = _Pools(context, binding.SLOTS, footprint.slot_bytes)
        self.pages = _Pools(context, binding.PAGES, footprint.page_bytes)
        self.depth = int(model.placement.target.place != HOST)
        self._batches = itertools.cycle([handles.Batch(context) for _ in range(1 + self.depth)])
        self._token_count = info.token_count
        outputs = [output for output in info.outputs[: info.output_count] if output.row_rank == 1]
        self._row_types = {
            output.name.decode(): np.dtype((_DTYPES[output.element_type], (output.row_shape[0],)))
            for output in outputs
        }
        self.output_widths = {
            output.name.decode(): output.row_shape[0]
            for output in outputs
            if output.first_axis == binding.OUTPUT_ROWS
        }
        self._footprint = footprint
        self._spare_pages = BlockAllocator(capacity.spare_pages, first=capacity.pages)
        self._spare_states: list[handles.Snapshot] = []
        self._states_left = capacity.spare_slots

    def submit(self, step: StepInput) -> Step:
        packed, pack, previous = [], binding.CHUNK.pack, step.previous or {}
        drafted: list[array[int]] = []  # which the packed chunks point into
        for data, start, length, rows, drafts in step.chunks:
            if drafts:
                drafted.append(data.tokens[start : start + length] + array("i", drafts))
                tokens, source = drafted[-1].buffer_info()[0], 0
            elif data in previous:
                tokens, source = 0, previous[data]
            else:
                tokens, source = data.tokens.buffer_info()[0] + TOKEN_BYTES * start, 0
            (pages, page_count), count = data.pages.buffer_info(), len(drafts)
            packed.append(
                pack(
                    tokens,
                    length + count,
                    source,
                    start,
                    data.slot,
                    pages,
                    page_count,
                    rows,
                    0,
                    count,
                )
            )
        batch = next(self._batches)
        if step.token_states is not None:
            batch.set_token_states(step.token_states)
        batch.submit(
            packed, step.outputs, sum(len(chunk.drafts) for chunk in step.chunks) if drafted else 0
        )
        return _NativeStep(batch, step.chunks, self._row_types, may_be_followed=self.depth > 0)

    def sample(self, logits: Floats, params: SamplingParams, position: int) -> Sample:
        found = handles.sample(logits[: self._token_count], position, params.struct)
        return _to_samples(found, [params])[0]

    def read_slot(self, slot: int, length: int) -> Row:
        self._context.truncate(slot, length)
        return super().read_slot(slot, length)

    def save_slot(self, slot: int, length: int) -> SavedRow:
        if not self._spare_states and self._states_left:
            self._states_left -= 1
            try:
                self._spare_states.append(handles.Snapshot(self._context))
            except InferenceError:  # there is no room
                self._states_left = 0
        if not self._spare_states:
            return self.read_slot(slot, length)
        spares = self._spare_states
        saved = _OnDevice(spares.pop(), self._footprint.slot_bytes, spares.append)
        self._context.truncate(slot, length)
        saved.place.save(slot)
        return saved

    def restore_slot(self, slot: int, saved: SavedRow) -> None:
        if isinstance(saved, _OnDevice):
            saved.place.restore(slot)
        else:
            super().restore_slot(slot, saved)

    def save_pages(self, pages: Sequence[int]) -> tuple[SavedRow, ...]:
        spare, size = self._spare_pages, self._footprint.page_bytes
        if len(pages) > len(spare):
            return super().save_pages(pages)
        saved = tuple(_OnDevice(spare.allocate(), size, spare.free) for _ in pages)
        self._context.copy_pages(pages, [copy.place for copy in saved])
        return saved

    def restore_pages(self, pages: Sequence[int], saved: Sequence[SavedRow]) -> None:
        copies = dict(zip(pages, saved, strict=True))
        on_device = {to: copy.place for to, copy in copies.items() if isinstance(copy, _OnDevice)}
        self._context.copy_pages(list(on_device.values()), list(on_device))
        others = [page for page in pages if page not in on_device]
        self.pages.write(others, [cast(Row, copies[page]) for page in others])


class _NativeStep:
    def __init__(
        self,
        batch: handles.Batch,
        chunks: Sequence[ScheduledChunk[SequenceData]],
        row_types: Mapping[str, np.dtype[np.void]],
        *,
        may_be_followed: bool,
    ) -> None:
        self._batch, self._chunks, self._row_types = batch, chunks, row_types
        self._may_be_followed = may_be_followed
        self._samplings: list[SamplingParams | None] = []

    def sample(self, samplings: Sequence[SamplingParams | None]) -> None:
        each = self._samplings
        for chunk, params in zip(self._chunks, samplings, strict=True):
            each.append(params)
            if chunk.drafts:
                each += params.after_drafts(chunk.drafts) if params else [None] * len(chunk.drafts)
        self._batch.sample([ctypes.addressof(params.struct) if params else 0 for params in each])

    def keep(self) -> None:
        if self._may_be_followed:
            self._batch.keep()

    def wait(self) -> list[Sample]:
        return _to_samples(self._batch.wait(), self._samplings)

    def read(self, output: str, first_row: int, rows: int) -> Floats:
        found = np.empty(rows, self._row_types[output])
        self._batch.read(output, first_row, found)
        return found.astype(np.float32, copy=False)


def _to_samples(
    found: NDArray[np.void], samplings: Sequence[SamplingParams | None]
) -> list[Sample]:
    samples: list[Sample] = [(token, None) for token in found["token"].tolist()]
    for at, params in enumerate(samplings):
        if params is not None and params.logprobs is not None:
            logprobs = found["logprobs"][at, : 1 + params.logprobs].tolist()
            samples[at] = samples[at][0], logprobs
    return samples


class _Pools:
    def __init__(self, context: handles.Context, kind: int, row_bytes: int) -> None:
        self._context, self._kind, self._row_bytes = context, kind, row_bytes

    def read(self, rows: Sequence[int]) -> tuple[Row, ...]:
        copies = tuple(np.empty(self._row_bytes, np.uint8) for _ in rows)
        self._context.read(self._kind, rows, copies)
        return copies

    def write(self, rows: Sequence[int], copies: Sequence[Row]) -> None:
        self._context.write(self._kind, rows, copies)


class _OnDevice(Generic[_Place]):
    """A copy in a spare place, which it gives back when dropped: freeing would stall the GPU."""

    def __init__(self, place: _Place, nbytes: int, give_back: Callable[[_Place], None]) -> None:
        self.place, self.nbytes, self._give_back = place, nbytes, give_back

    def __del__(self) -> None:
        self._give_back(self.place)
