"""The provider's own way to step a language model on a GPU, as graph/stepper.h declares it."""

import ctypes
import functools
import weakref
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int32, c_int64, c_void_p

import numpy as np
from numpy.typing import NDArray

from ssmrt.runtime.errors import InferenceError
from ssmrt.runtime.native.library import native_library
from ssmrt.runtime.types.sampling import MAX_TOP_LOGPROBS
from ssmrt.runtime.types.tensors import Array

_LOGPROB = np.dtype([("token", np.int32), ("value", np.float32)])
_PARAMETERS = {
    "is_ssd_pool": [c_void_p, c_char_p, c_void_p],
    "make_stepper": [c_void_p, c_int64, c_int64, c_int32, c_void_p],
    "bind_pool": [c_void_p, c_char_p, c_void_p, c_int64],
    "start_step": [c_void_p, c_int32, c_char_p, c_char_p, c_int64],
    "finish_step": [c_void_p, c_int32],
    "step_tokens": [c_void_p, c_int32],
    "step_logprobs": [c_void_p, c_int32],
    "read_logits": [c_void_p, c_void_p, c_int64, c_int64],
    "copy_on_device": [c_void_p, c_int64, c_void_p, c_void_p, c_void_p],
}


@functools.cache
def _declared(library: ctypes.CDLL) -> ctypes.CDLL:
    for name, parameters in _PARAMETERS.items():
        getattr(library, f"ssmrt_{name}").argtypes = parameters
    for name in ("last_program", "step_tokens", "step_logprobs"):
        getattr(library, f"ssmrt_{name}").restype = c_void_p
    library.ssmrt_last_error.restype = c_char_p
    return library


def _check(library: ctypes.CDLL, status: int) -> None:
    if status:
        reason = library.ssmrt_last_error().decode(errors="replace")
        raise InferenceError(f"the model failed to run: {reason}")


class CompiledGraph:
    """The graph of the session that this thread has just made on the provider."""

    def __init__(self) -> None:
        self.library = _declared(native_library())
        self.handle = c_void_p(self.library.ssmrt_last_program())
        weakref.finalize(self, self.library.ssmrt_release_program, self.handle)

    def is_ssd_pool(self, name: str) -> bool:
        answer = c_int32()
        status = self.library.ssmrt_is_ssd_pool(self.handle, name.encode(), byref(answer))
        _check(self.library, status)
        return bool(answer.value)


class Stepper:
    """Up to two steps are under way, as turns 0 and 1. Every method may raise `InferenceError`."""

    def __init__(self, graph: CompiledGraph, most_draws: int, token_count: int, bf16: bool) -> None:
        library = self._library = graph.library
        handle = self._handle = c_void_p()
        status = library.ssmrt_make_stepper(
            graph.handle, most_draws, token_count, bf16, byref(handle)
        )
        _check(library, status)
        weakref.finalize(self, library.ssmrt_release_stepper, handle).atexit = False
        self._tokens = [
            _view(library.ssmrt_step_tokens(handle, turn), np.dtype(np.int32), most_draws)
            for turn in (0, 1)
        ]
        per_draw = np.dtype((_LOGPROB, 1 + MAX_TOP_LOGPROBS))
        self._logprobs = [
            _view(library.ssmrt_step_logprobs(handle, turn), per_draw, most_draws)
            for turn in (0, 1)
        ]

    def bind(self, name: str, address: int, rows: int) -> None:
        status = self._library.ssmrt_bind_pool(self._handle, name.encode(), address, rows)
        _check(self._library, status)

    def start(self, turn: int, step: bytes, requests: bytes) -> None:
        status = self._library.ssmrt_start_step(self._handle, turn, step, requests, len(requests))
        _check(self._library, status)

    def finish(self, turn: int, draws: int) -> list[int]:
        """Waits for the tokens."""
        _check(self._library, self._library.ssmrt_finish_step(self._handle, turn))
        return list(self._tokens[turn][:draws].tolist())

    def logprobs(self, turn: int, draw: int, top: int) -> list[tuple[int, float]]:
        return list(self._logprobs[turn][draw, : 1 + top].tolist())

    def read_logits(self, first_row: int, target: NDArray[np.float32]) -> None:
        """Of the last step that was started."""
        address = target.ctypes.data
        status = self._library.ssmrt_read_logits(self._handle, address, first_row, len(target))
        _check(self._library, status)

    def copy(self, targets: Sequence[int], sources: Sequence[int], sizes: Sequence[int]) -> None:
        """Within the GPU's memory, after the steps under way. Complete on return."""
        lists = [(c_int64 * len(sizes))(*values) for values in (targets, sources, sizes)]
        _check(self._library, self._library.ssmrt_copy_on_device(self._handle, len(sizes), *lists))


def _view(address: int, dtype: np.dtype[np.generic], count: int) -> Array:
    memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype)
