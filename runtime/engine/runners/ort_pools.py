"""State pools as onnxruntime's values, for a model that is not compiled."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np
import onnxruntime as ort

from ssmrt.runtime.engine.cache.prefix_cache import Row
from ssmrt.runtime.engine.cache.rows import row_bytes, row_shape, row_spans
from ssmrt.runtime.format.model_file import ONNX_TYPES
from ssmrt.runtime.native.cuda_driver import Gpu
from ssmrt.runtime.ort.loaded_model import host_value
from ssmrt.runtime.types.tensors import StateSpec

_CACHE_LINE = 64


class Pool(ABC):
    """One `past.*` tensor, with a row for each slot or page."""

    spec: StateSpec
    value: ort.OrtValue

    @abstractmethod
    def read(self, rows: Sequence[int], targets: Sequence[Row]) -> None: ...

    @abstractmethod
    def write(self, rows: Sequence[int], sources: Sequence[Row]) -> None: ...


class HostPool(Pool):
    """Zeroed by the operating system on first touch, so rows never used cost no memory."""

    def __init__(self, spec: StateSpec, count: int) -> None:
        self.spec = spec
        size = count * row_bytes(spec)
        memory = np.zeros(size + _CACHE_LINE, np.uint8)
        start = -memory.ctypes.data % _CACHE_LINE
        self._bytes = memory[start : start + size].reshape(count, -1)
        self.array = self._bytes.view(spec.dtype).reshape(count, *row_shape(spec))
        self.value = host_value(self.array)

    def read(self, rows: Sequence[int], targets: Sequence[Row]) -> None:
        for row, target in zip(rows, targets, strict=True):
            target[:] = self._bytes[row]

    def write(self, rows: Sequence[int], sources: Sequence[Row]) -> None:
        for row, source in zip(rows, sources, strict=True):
            self._bytes[row] = source


class GpuPool(Pool):
    """Neighbouring rows cross the bus in one copy."""

    def __init__(self, spec: StateSpec, count: int, gpu: Gpu) -> None:
        self.spec = spec
        self.value = ort.OrtValue.ortvalue_from_shape_and_type(
            [count, *row_shape(spec)], ONNX_TYPES[spec.dtype], "cuda", gpu.index
        )
        self._gpu = gpu
        self._row_bytes = row_bytes(spec)
        self._address: int = self.value.data_ptr()
        gpu.zero(self._address, count * self._row_bytes)

    def read(self, rows: Sequence[int], targets: Sequence[Row]) -> None:
        for address, run in self._runs(rows, targets):
            if len(run) == 1:
                self._gpu.download(address, run[0])
                continue
            staged = np.empty((len(run), self._row_bytes), np.uint8)
            self._gpu.download(address, staged)
            for target, row in zip(run, staged, strict=True):
                target[:] = row

    def write(self, rows: Sequence[int], sources: Sequence[Row]) -> None:
        for address, run in self._runs(rows, sources):
            self._gpu.upload(address, run[0] if len(run) == 1 else np.concatenate(run))

    def _runs(self, rows: Sequence[int], parts: Sequence[Row]) -> Iterator[tuple[int, list[Row]]]:
        for _, group in itertools.groupby(range(len(rows)), key=lambda at: rows[at] - at):
            run = list(group)
            yield self._address + rows[run[0]] * self._row_bytes, [parts[at] for at in run]


P = TypeVar("P", bound=Pool, covariant=True)


class PoolGroup(Generic[P]):
    """The pools that share an index: all those with slots, or all those with pages."""

    def __init__(self, pools: Sequence[P]) -> None:
        self.pools = pools
        self._spans = row_spans([pool.spec for pool in pools])
        self._row_bytes = sum(row_bytes(pool.spec) for pool in pools)

    def read(self, rows: Sequence[int]) -> tuple[Row, ...]:
        copies = tuple(np.empty(self._row_bytes, np.uint8) for _ in rows)
        for pool, span in zip(self.pools, self._spans, strict=True):
            pool.read(rows, [copy[span] for copy in copies])
        return copies

    def write(self, rows: Sequence[int], copies: Sequence[Row]) -> None:
        for pool, span in zip(self.pools, self._spans, strict=True):
            pool.write(rows, [copy[span] for copy in copies])
