"""The memory in which our provider's devices, the mock among them, keep their tensors."""

import ctypes

import numpy as np

from ssmrt.runtime.host import available_memory
from ssmrt.runtime.native.cuda_driver import Gpu
from ssmrt.runtime.ort.provider import HOST, Target, vendor_of
from ssmrt.runtime.types.tensors import Array


class MockGpu:
    """The memory of the provider's mock device, which is the host's."""

    def __init__(self, location: tuple[str, int, int]) -> None:
        self.location = location

    def free_memory(self) -> int:
        return available_memory()

    def zero(self, address: int, size: int) -> None:
        # Fresh pages read as zeros, and cost no memory until they are written.
        if size and np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address)).max():
            ctypes.memset(address, 0, size)

    def download(self, address: int, target: Array) -> None:
        ctypes.memmove(target.ctypes.data, address, target.nbytes)

    def upload(self, address: int, source: Array) -> None:
        ctypes.memmove(address, source.ctypes.data, source.nbytes)


GpuMemory = Gpu | MockGpu


def memory_of(target: Target) -> GpuMemory | None:
    """Where tensors must be for the provider to work on them in place, unless in host memory."""
    if target.place == HOST:
        return None
    location = ("gpu", target.gpu or 0, vendor_of(target))
    return MockGpu(location) if target.gpu is None else Gpu(target.gpu, location)
