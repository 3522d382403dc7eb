"""The C API's handles as Python objects. csrc/include/ssmrt/ssmrt.h says what each call does.

A call that fails raises `InferenceError`.
"""

import ctypes
import functools
import os
import weakref
from array import array
from collections.abc import Callable, Iterable, Sequence
from ctypes import POINTER, byref, c_char_p, c_void_p
from dataclasses import dataclass

import numpy as np
import pydantic
from numpy.typing import NDArray

from ssmrt.runtime.errors import InferenceError
from ssmrt.runtime.native import binding
from ssmrt.runtime.native.library import last_error, native_library
from ssmrt.runtime.types.tensors import Array


@dataclass(frozen=True)
class Program:
    """How many steps of each kind a run takes, and how often each fusion rule matched."""

    steps: dict[str, int]
    fusions: dict[str, int]


@dataclass(frozen=True)
class Compiled:
    """What our provider made of a graph, and how it has run."""

    packed_bytes: int
    """Of the weights that were copied. The host reads the others where they lie."""
    many_tokens: Program
    few_tokens: Program
    replays: int
    """Runs that replayed a captured graph."""
    arena_bytes: int
    """The memory that was planned for the last run's activations."""


@dataclass(frozen=True)
class Region:
    """Some nodes of a module that run as one. Its steps are those for its latest shapes."""

    nodes: int
    steps: dict[str, int]
    fusions: dict[str, int]


@dataclass(frozen=True)
class LeftNode:
    op: str
    reason: str


@dataclass(frozen=True)
class CompiledModule:
    """What our provider made of a graph that is not a language model's, and how it has run."""

    regions: list[Region]
    left: list[LeftNode]
    """The nodes that onnxruntime runs."""
    packed_bytes: int
    plans: int
    """How often a region has been specialised for new shapes."""
    planning_nanoseconds: int
    replays: int
    arena_bytes: int


_REPORT: pydantic.TypeAdapter[Compiled | CompiledModule] = pydantic.TypeAdapter(
    Compiled | CompiledModule, config=pydantic.ConfigDict(defer_build=True)
)


def _check(status: int) -> None:
    if status:
        raise InferenceError(f"the model failed to run: {last_error()}")


def _release(function: Callable[[c_void_p], None], handle: c_void_p, process: int) -> None:
    if os.getpid() == process:  # a forked child lacks the threads that this would wait for
        function(handle)


class _Handle:
    """Released when it is garbage collected. ctypes passes it as its pointer."""

    def __init__(self, kind: str, *arguments: object) -> None:
        library = self._library = native_library()
        handle = self._as_parameter_ = c_void_p()
        _check(getattr(library, f"ssmrt_{kind}_create")(*arguments, byref(handle)))
        release = getattr(library, f"ssmrt_{kind}_release")
        weakref.finalize(self, _release, release, handle, os.getpid()).atexit = False


class Model(_Handle):
    """Empty until a session is made with its `id` as the provider's option "model"."""

    def __init__(self) -> None:
        super().__init__("model", binding.API_VERSION)
        text = c_char_p()
        _check(self._library.ssmrt_model_id(self, byref(text)))
        self.id = (text.value or b"").decode()

    def refusal(self) -> str | None:
        """Why the provider left the graph, if it did."""
        status = self._library.ssmrt_model_report(self, binding.Receiver(lambda _: None))
        return last_error() if status == binding.UNSUPPORTED else None

    def report(self) -> Compiled | CompiledModule:
        received: list[bytes] = []
        _check(self._library.ssmrt_model_report(self, binding.Receiver(received.append)))
        return _REPORT.validate_json(received[0].decode(errors="replace"))

    def release_memory(self) -> None:
        """Frees the arenas and plans of a module's regions."""
        self._library.ssmrt_model_release_memory(self)

    def info(self) -> binding.SsmrtModelInfo:
        """It lasts as long as this handle."""
        info = POINTER(binding.SsmrtModelInfo)()
        _check(self._library.ssmrt_model_info(self, byref(info)))
        return info.contents


class Context(_Handle):
    def __init__(self, model: Model, options: binding.SsmrtContextOptions) -> None:
        super().__init__("context", model, byref(options))

    def truncate(self, slot: int, length: int) -> None:
        """Undoes the slot's drafts beyond `length`. Call it before copying a slot that has any."""
        _check(self._library.ssmrt_context_truncate(self, slot, length))

    def read(self, kind: int, indices: Sequence[int], copies: Sequence[Array]) -> None:
        """Fills the contiguous arrays `copies` from these slots or pages."""
        self._copy(self._library.ssmrt_context_read, kind, indices, copies)

    def write(self, kind: int, indices: Sequence[int], copies: Sequence[Array]) -> None:
        self._copy(self._library.ssmrt_context_write, kind, indices, copies)

    def copy_pages(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        assert len(sources) == len(targets)
        if sources:
            pages = (array("i", each).tobytes() for each in (sources, targets))
            _check(self._library.ssmrt_context_copy_pages(self, *pages, len(sources)))

    def _copy(
        self,
        function: Callable[..., int],
        kind: int,
        indices: Sequence[int],
        copies: Sequence[Array],
    ) -> None:
        assert len(indices) == len(copies)
        if copies:
            numbers, size = array("i", indices), min(copy.nbytes for copy in copies)
            addresses = (c_void_p * len(copies))(*(copy.ctypes.data for copy in copies))
            _check(function(self, kind, numbers.buffer_info()[0], len(copies), addresses, size))


class Snapshot(_Handle):
    def __init__(self, context: Context) -> None:
        super().__init__("snapshot", context)

    def save(self, slot: int) -> None:
        _check(self._library.ssmrt_snapshot_save(self, slot))

    def restore(self, slot: int) -> None:
        _check(self._library.ssmrt_snapshot_restore(self, slot))


class Batch(_Handle):
    def __init__(self, context: Context) -> None:
        super().__init__("batch", context)
        self._count = 0

    def submit(self, sequences: Sequence[bytes], outputs: Iterable[str], drafts: int = 0) -> None:
        """Each sequence is a packed `SsmrtChunk`, and `drafts` is the sum of theirs."""
        packed, self._count = b"".join(sequences), len(sequences) + drafts
        _check(self._library.ssmrt_batch_submit(self, packed, len(sequences), _names(*outputs)))

    def set_token_states(self, states: NDArray[np.float32]) -> None:
        states = np.ascontiguousarray(states, np.float32)
        _check(self._library.ssmrt_batch_set_token_states(self, states.ctypes.data, states.size))

    def sample(self, samplings: Sequence[int]) -> None:
        """For each sample, the address of its `SsmrtSampling`, or 0."""
        _check(
            self._library.ssmrt_batch_sample(self, array("Q", samplings).tobytes(), len(samplings))
        )

    def keep(self) -> None:
        _check(self._library.ssmrt_batch_keep(self))

    def wait(self) -> NDArray[np.void]:
        """The samples, of the type `SAMPLE`. Use them only until the next `submit`."""
        first = c_void_p()
        _check(self._library.ssmrt_batch_wait(self, byref(first)))
        memory = ctypes.c_char * (self._count * binding.SAMPLE.itemsize)
        return np.frombuffer(memoryview(memory.from_address(first.value or 0)), binding.SAMPLE)

    def read(self, output: str, first_row: int, target: Array) -> None:
        """Fills the contiguous array `target`, which has a row for each row that is wanted."""
        place = first_row, len(target), target.ctypes.data, target.nbytes
        _check(self._library.ssmrt_batch_read(self, output.encode(), *place))


@functools.cache
def _names(*names: str) -> "ctypes.Array[c_char_p]":
    return (c_char_p * (len(names) + 1))(*(name.encode() for name in names))


def sample(
    logits: NDArray[np.float32], position: int, sampling: binding.SsmrtSampling
) -> NDArray[np.void]:
    """One `SAMPLE` from a row of logits that has no padding."""
    logits, result = np.ascontiguousarray(logits, np.float32), np.empty(1, binding.SAMPLE)
    arguments = logits.ctypes.data, len(logits), position, byref(sampling), result.ctypes.data
    _check(native_library().ssmrt_sample(*arguments))
    return result
