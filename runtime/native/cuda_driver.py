"""The few CUDA driver calls that onnxruntime's Python API lacks: partial copies and free memory."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint64, c_void_p

from ssmrt.runtime.errors import DeviceError
from ssmrt.runtime.types.tensors import Array


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        raise DeviceError("no NVIDIA driver is installed") from None


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        text = c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        reason = (text.value or b"unknown error").decode()
        raise DeviceError(f"the NVIDIA driver reports '{reason}' from {function}")


def gpu_count() -> int:
    """Raises `DeviceError` where there is no working driver."""
    _call("cuInit", 0)
    count = c_int()
    _call("cuDeviceGetCount", byref(count))
    return count.value


def cuda_version() -> tuple[int, int]:
    """The newest CUDA that the driver runs, such as (12, 4)."""
    version = c_int()
    _call("cuDriverGetVersion", byref(version))
    return version.value // 1000, version.value % 1000 // 10


def gpu_name(index: int) -> str:
    device, name = c_int(), ctypes.create_string_buffer(256)
    _call("cuInit", 0)
    _call("cuDeviceGet", byref(device), index)
    _call("cuDeviceGetName", name, len(name), device)
    return name.value.decode(errors="replace")


class Gpu:
    """One GPU's primary context, which onnxruntime uses too. Every call is complete on return."""

    def __init__(self, index: int) -> None:
        self.index = index
        device, self._context = c_int(), c_void_p()
        _call("cuInit", 0)
        _call("cuDeviceGet", byref(device), index)
        _call("cuDevicePrimaryCtxRetain", byref(self._context), device)

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        _call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
            # Uploads and fills may return early, and onnxruntime's stream does not wait for them.
            _call("cuStreamSynchronize", c_void_p())
        finally:
            _call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def wait(self) -> None:
        """Waits for the default stream."""
        with self._current():
            pass

    def free_memory(self) -> int:
        free, total = c_size_t(), c_size_t()
        with self._current():
            _call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value

    def zero(self, address: int, size: int) -> None:
        with self._current():
            _call("cuMemsetD8_v2", c_uint64(address), c_ubyte(0), c_size_t(size))

    def download(self, address: int, target: Array) -> None:
        """Fills the contiguous array `target`."""
        host = c_void_p(target.ctypes.data)
        with self._current():
            _call("cuMemcpyDtoH_v2", host, c_uint64(address), c_size_t(target.nbytes))

    def upload(self, address: int, source: Array) -> None:
        """Copies the contiguous array `source`."""
        host = c_void_p(source.ctypes.data)
        with self._current():
            _call("cuMemcpyHtoD_v2", c_uint64(address), host, c_size_t(source.nbytes))
