"""Copies of slots that stay on the GPU. One of a large model would hold up decoding for dozens of
steps on its way to the host."""

from collections.abc import Sequence

import numpy as np
import onnxruntime as ort

from ssmrt.runtime.engine.cache.prefix_cache import KeptRow
from ssmrt.runtime.engine.cache.state_pools import GpuPool, PoolGroup, row_bytes
from ssmrt.runtime.native.gpu_memory import GpuMemory
from ssmrt.runtime.native.stepper import Stepper


class _GpuRow:
    """Gives its memory back to `spares` when the last snapshot drops it."""

    def __init__(self, memory: ort.OrtValue, nbytes: int, spares: list[ort.OrtValue]) -> None:
        self.address: int = memory.data_ptr()
        self.nbytes = nbytes
        self._memory, self._spares = memory, spares

    def __del__(self) -> None:
        self._spares.append(self._memory)


class GpuSlots(PoolGroup[GpuPool]):
    """Keeps copies in up to a quarter of the memory that is free at first, then on the host."""

    def __init__(self, pools: Sequence[GpuPool], stepper: Stepper, gpu: GpuMemory) -> None:
        self._stepper, self._gpu = stepper, gpu
        super().__init__(pools)
        self._sizes = [row_bytes(pool.spec) for pool in pools]
        self._rows_left = gpu.free_memory() // 4 // max(self._row_bytes, 1)
        self._spares: list[ort.OrtValue] = []

    def keep(self, slot: int) -> KeptRow:
        if not self._spares and self._rows_left:
            self._allocate()
        if not self._spares:
            return super().keep(slot)
        row = _GpuRow(self._spares.pop(), self._row_bytes, self._spares)
        self._stepper.copy(self._parts_of(row), self._parts_at(slot), self._sizes)
        return row

    def restore(self, slot: int, kept: KeptRow) -> None:
        if isinstance(kept, _GpuRow):
            self._stepper.copy(self._parts_at(slot), self._parts_of(kept), self._sizes)
        else:
            super().restore(slot, kept)

    def _allocate(self) -> None:
        self._rows_left -= 1
        make = ort.OrtValue.ortvalue_from_shape_and_type
        memory = make([self._row_bytes], np.uint8, *self._gpu.location)
        if memory.data_ptr():  # or there was no room
            self._spares.append(memory)

    def _parts_of(self, row: _GpuRow) -> list[int]:
        return [row.address + span.start for span in self._spans]

    def _parts_at(self, slot: int) -> list[int]:
        return [p.address + slot * size for p, size in zip(self.pools, self._sizes, strict=True)]
