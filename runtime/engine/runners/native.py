"""Steps of a compiled model through the C API, on the CPU or a GPU. The library samples."""

import ctypes
import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from ssmrt.runtime.engine.cache.capacity import Capacity
from ssmrt.runtime.engine.cache.prefix_cache import TOKEN_BYTES, Row, SavedSlot
from ssmrt.runtime.engine.runners.base import ModelRunner, Sample, Step, StepInput
from ssmrt.runtime.engine.sampling.params import SamplingParams
from ssmrt.runtime.engine.sampling.reference import Floats
from ssmrt.runtime.errors import InferenceError
from ssmrt.runtime.format.model_file import BFLOAT16, ONNX_TYPES
from ssmrt.runtime.format.signature import PackedLayout
from ssmrt.runtime.host import default_threads, physical_cores
from ssmrt.runtime.native import binding, handles
from ssmrt.runtime.ort.loaded_model import LoadedModel
from ssmrt.runtime.ort.provider import HOST

_DTYPES = {number: dtype for dtype, number in ONNX_TYPES.items()}


class NativeRunner(ModelRunner):
    """On a GPU it runs one step ahead, and saves slots in up to `spare_bytes` of GPU memory."""

    def __init__(
        self, model: LoadedModel, layout: PackedLayout, capacity: Capacity, spare_bytes: int
    ) -> None:
        assert model.native is not None and model.placement.target is not None
        self._session = model.session  # which owns the weights
        is_bf16 = any(spec.dtype == BFLOAT16 for spec in layout.slot_states)
        options = binding.SsmrtContextOptions(
            slots=min(capacity.slots, 1 << 62),
            pages=min(capacity.pages, 1 << 62),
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
        self._row_types = {
            output.name.decode(): np.dtype((_DTYPES[output.element_type], (output.row_shape[0],)))
            for output in info.outputs[: info.output_count]
            if output.first_axis == binding.OUTPUT_ROWS and output.row_rank == 1
        }
        self.output_widths = {name: row.shape[0] for name, row in self._row_types.items()}
        self._slot_bytes = footprint.slot_bytes
        self._states_left = spare_bytes // max(footprint.slot_bytes, 1) if self.depth else 0
        self._spare_states: list[handles.Snapshot] = []

    def submit(self, step: StepInput) -> Step:
        sequences, pack = [], binding.CHUNK.pack
        for at, (data, length, rows) in enumerate(step.chunks):
            if step.previous is None:
                previous, past = 0, data.computed
                tokens = data.tokens.buffer_info()[0] + TOKEN_BYTES * past
            else:
                tokens, previous, past = 0, step.previous[at], len(data.tokens)
            params, (pages, page_count) = step.samplings[at], data.pages.buffer_info()
            sampling = 0 if params is None else ctypes.addressof(params.struct)
            sequences.append(
                pack(tokens, length, previous, past, data.slot, pages, page_count, rows, sampling, 0)
            )
        batch = next(self._batches)
        batch.submit(sequences, step.outputs)
        return _NativeStep(batch, step.samplings, self._row_types)

    def sample(self, logits: Floats, params: SamplingParams, position: int) -> Sample:
        found = handles.sample(logits[: self._token_count], position, params.struct)
        return _to_samples(found, [params])[0]

    def save_slot(self, slot: int) -> SavedSlot:
        """Copying a large model's slot to the host would hold up decoding for dozens of steps."""
        if not self._spare_states and self._states_left:
            self._states_left -= 1
            try:
                self._spare_states.append(handles.Snapshot(self._context))
            except InferenceError:  # there is no room
                self._states_left = 0
        if not self._spare_states:
            return super().save_slot(slot)
        saved = _SavedOnDevice(self._spare_states, self._slot_bytes)
        saved.state.save(slot)
        return saved

    def restore_slot(self, slot: int, saved: SavedSlot) -> None:
        if isinstance(saved, _SavedOnDevice):
            saved.state.restore(slot)
        else:
            super().restore_slot(slot, saved)


class _NativeStep:
    def __init__(
        self,
        batch: handles.Batch,
        samplings: Sequence[SamplingParams | None],
        row_types: Mapping[str, np.dtype[np.void]],
    ) -> None:
        self._batch, self._samplings, self._row_types = batch, samplings, row_types

    def wait(self) -> Sequence[Sample]:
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


class _SavedOnDevice:
    """Takes one of `spares`, and returns it when dropped, as freeing GPU memory stalls the GPU."""

    def __init__(self, spares: list[handles.Snapshot], nbytes: int) -> None:
        self.state, self.nbytes, self._spares = spares.pop(), nbytes, spares

    def __del__(self) -> None:
        self._spares.append(self.state)
