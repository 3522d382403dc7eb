import ctypes

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest

from ssmrt.runtime import StateSpec
from ssmrt.runtime.engine.cache.state_pools import GpuPool, HostPool, PoolGroup
from ssmrt.runtime.native.cuda_driver import Gpu

SPECS = [
    StateSpec("0.key", np.dtype(ml_dtypes.bfloat16), (2, 4, 3)),
    StateSpec("0.value", np.dtype(np.float32), (5,)),
]


class HostMemoryAsGpu:
    """Checks the addresses that `GpuPool` computes, where there is no GPU."""

    location = ("cpu", 0)

    def zero(self, address, size):
        ctypes.memset(address, 0, size)

    def download(self, address, target):
        ctypes.memmove(target.ctypes.data, address, target.nbytes)

    def upload(self, address, source):
        ctypes.memmove(address, source.ctypes.data, source.nbytes)


@pytest.mark.parametrize("place", ["host", "mock", pytest.param("gpu", marks=pytest.mark.cuda)])
def test_rows_come_back_as_written_and_the_others_stay_zero(place, monkeypatch):
    if place == "mock":
        allocate = ort.OrtValue.ortvalue_from_shape_and_type
        monkeypatch.setattr(
            ort.OrtValue, allocate.__name__, lambda shape, kind, *_: allocate(shape, kind)
        )
    if place == "host":
        group = PoolGroup([HostPool(spec, 9) for spec in SPECS])
    else:
        gpu = Gpu(0) if place == "gpu" else HostMemoryAsGpu()
        group = PoolGroup([GpuPool(spec, 9, gpu) for spec in SPECS])
    rows = [7, 1, 2, 3, 0, 5]
    expected = np.zeros((9, 48 + 20), np.uint8)
    expected[rows] = np.random.default_rng(0).integers(256, size=(6, 68))

    group.write(rows, list(expected[rows]))

    assert np.array_equal(group.read(range(9)), expected)
    assert np.array_equal(group.read([5, 2, 3]), expected[[5, 2, 3]])
    assert group.pools[1].value.numpy().tobytes() == expected[:, 48:].tobytes()
