"""Running one step of the packed graph on the pools."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ssmrt.runtime.engine.cache.capacity import Capacity
from ssmrt.runtime.engine.cache.state_pools import GpuPool, HostPool, Pool, PoolGroup
from ssmrt.runtime.engine.gpu_runner import GpuRunner
from ssmrt.runtime.engine.scheduler import Piece
from ssmrt.runtime.engine.steps import IndexLists, Logits, as_feeds, index_lists
from ssmrt.runtime.errors import DeviceError, InferenceError
from ssmrt.runtime.format.signature import PackedLayout
from ssmrt.runtime.native.gpu_memory import GpuMemory
from ssmrt.runtime.ort import denormals
from ssmrt.runtime.ort.devices import CPU_PROVIDER
from ssmrt.runtime.ort.errors import ORT_ERRORS, one_line
from ssmrt.runtime.ort.loaded_model import LoadedModel
from ssmrt.runtime.types.tensors import Array, StateSpec

_ALLOCATION_ERRORS: tuple[type[Exception], ...] = (*ORT_ERRORS, InferenceError)


class Runner(Protocol):
    """A model with its pools."""

    @property
    def slots(self) -> PoolGroup[Pool]: ...

    @property
    def pages(self) -> PoolGroup[Pool]: ...

    def run(self, pieces: Sequence[Piece]) -> Logits:
        """Advances the pools. The logits, piece after piece, last until the next call.

        After an `InferenceError` the state of these pieces' sequences is undefined.
        """


def make_runner(
    model: LoadedModel, layout: PackedLayout, capacity: Capacity, gpu: GpuMemory | None
) -> Runner:
    model.require_open()
    try:
        if gpu is not None and model.graph_on_gpu is not None and model.file.language is not None:
            token_count = model.file.language.token_count
            return GpuRunner(model.graph_on_gpu, layout, token_count, capacity, gpu)
        if gpu is not None:
            return InPlaceRunner(model, layout, capacity, lambda s, rows: GpuPool(s, rows, gpu))
        if model.placement.provider == CPU_PROVIDER or model.placement.target:
            return InPlaceRunner(model, layout, capacity, HostPool)
        return CopyingRunner(model, layout, capacity)
    except _ALLOCATION_ERRORS as error:
        raise DeviceError(
            f"the state pools cannot be allocated ({one_line(error)}); lower state_bytes"
        ) from None


class _Bound(NamedTuple):
    """Arrays that stay bound for as long as the steps keep these sizes."""

    sizes: list[int]
    inputs: list[Array]
    logits: Logits


class InPlaceRunner:
    """Each pool is bound once, as both `past` and `present`, so no state is ever copied."""

    def __init__(
        self,
        model: LoadedModel,
        layout: PackedLayout,
        capacity: Capacity,
        make_pool: Callable[[StateSpec, int], Pool],
    ) -> None:
        self.slots = PoolGroup([make_pool(spec, capacity.slots) for spec in layout.slot_states])
        self.pages = PoolGroup([make_pool(spec, capacity.pages) for spec in layout.paged_states])
        self._session = model.session
        self._flushes_denormals = model.flushes_denormals
        self._binding = self._session.io_binding()
        for pool in (*self.slots.pools, *self.pages.pools):
            self._binding.bind_ortvalue_input(pool.spec.past, pool.value)
            self._binding.bind_ortvalue_output(pool.spec.present, pool.value)
        self._with_pages = any(spec.name == "block_table" for spec in model.inputs)
        self._room = np.empty((capacity.slots, layout.vocabulary), np.float32)
        # Binding an input copies it to a GPU. On the host, a step reads the array itself.
        self._on_host = make_pool is HostPool
        self._bound: _Bound | None = None

    def run(self, pieces: Sequence[Piece]) -> Logits:
        lists = index_lists(pieces, self._with_pages)
        try:
            bound = self._bound
            if bound is not None and bound.sizes == list(map(len, lists)):
                for flat, values in zip(bound.inputs, lists, strict=False):
                    flat[:] = values
                logits = bound.logits
            else:
                logits = self._bind(lists)
            with denormals.flushed(self._flushes_denormals):
                self._session.run_with_iobinding(self._binding)
        except ORT_ERRORS as error:
            raise InferenceError(f"the model failed to run: {one_line(error)}") from None
        return logits

    def _bind(self, lists: IndexLists) -> Logits:
        self._bound = None
        rows, feeds = len(lists.logit_rows), as_feeds(lists)
        fits = rows <= len(self._room)
        logits = self._room[:rows] if fits else np.empty((rows, self._room.shape[1]), np.float32)
        for name, array in feeds.items():
            self._binding.bind_cpu_input(name, array)
        self._binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
        if self._on_host and fits:
            inputs = [array.reshape(-1) for array in feeds.values()]
            self._bound = _Bound(list(map(len, lists)), inputs, logits)
        return logits


class CopyingRunner:
    """For other providers, which may not be safe in place: a step gets a copy of its own rows."""

    def __init__(self, model: LoadedModel, layout: PackedLayout, capacity: Capacity) -> None:
        self.slots = PoolGroup([HostPool(spec, capacity.slots) for spec in layout.slot_states])
        self.pages = PoolGroup([HostPool(spec, capacity.pages) for spec in layout.paged_states])
        self._model = model
        self._with_pages = any(spec.name == "block_table" for spec in model.inputs)

    def run(self, pieces: Sequence[Piece]) -> Logits:
        feeds = as_feeds(index_lists(pieces, self._with_pages))
        slots, feeds["slots"] = feeds["slots"], np.arange(len(pieces), dtype=np.int32)
        used = [(pool, slots) for pool in self.slots.pools]
        if self._with_pages:
            table = feeds["block_table"]
            pages, places = np.unique(table, return_inverse=True)
            feeds["block_table"] = places.reshape(table.shape).astype(np.int32)
            used += [(pool, pages) for pool in self.pages.pools]
        feeds |= {pool.spec.past: pool.array[rows] for pool, rows in used}
        outputs = ["logits", *(pool.spec.present for pool, _ in used)]
        try:
            logits, *presents = self._model.run_unchecked(feeds, outputs)
        except ORT_ERRORS as error:
            raise InferenceError(f"the model failed to run: {one_line(error)}") from None
        for (pool, rows), present in zip(used, presents, strict=True):
            pool.array[rows] = present
        return logits
