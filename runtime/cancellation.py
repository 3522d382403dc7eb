"""Stopping a run of a model from another thread."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import onnxruntime as ort

from ssmrt.runtime.native.library import native_library


class Cancellation:
    """Give it to `Session.run`, which raises `InferenceError` soon after `cancel` is called.

    onnxruntime stops between two nodes, and our CPU kernels also stop within one.
    """

    def __init__(self) -> None:
        self.run_options = ort.RunOptions()
        self._flag = ctypes.c_int32(0)

    @property
    def is_cancelled(self) -> bool:
        return bool(self._flag.value)

    def cancel(self) -> None:
        self._flag.value = 1
        self.run_options.terminate = True

    @contextmanager
    def watched_by_kernels(self) -> Iterator[None]:
        """For the kernels that this thread starts within the block."""
        library = native_library()
        library.ssmrt_watch_cancellation(ctypes.addressof(self._flag))
        try:
            yield
        finally:
            library.ssmrt_watch_cancellation(None)
