"""`SsmrtExecutionProvider`: its devices, adding it to a session, and its own reports."""

import ctypes
import functools
import json
import threading
from collections.abc import Mapping
from dataclasses import dataclass

import onnxruntime as ort
import pydantic

from ssmrt.runtime.errors import DeviceError
from ssmrt.runtime.native.library import describe_library, library_path, native_library

PROVIDER = "SsmrtExecutionProvider"
HOST = "host"
MOST_GPUS = 8  # onnxruntime has room for no more devices of one provider

_NVIDIA, _OUR_VENDOR = 0x10DE, 0x5353  # as in csrc/ort/provider_devices.h
_registering = threading.Lock()


class GraphNotTakenError(DeviceError):
    """The provider takes a graph whole or not at all."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"{PROVIDER} cannot take the graph, as {self.reason}; use device 'cpu' or 'cuda'"


@dataclass(frozen=True)
class Target:
    """One of the provider's devices, "host", "mock" or "cuda:N", and the provider's options."""

    place: str
    options: Mapping[str, str]

    @property
    def gpu(self) -> int | None:
        return int(self.place.removeprefix("cuda:")) if self.place.startswith("cuda:") else None


@dataclass(frozen=True)
class Program:
    """How many steps of each kind a run takes, and how often each fusion rule matched."""

    steps: dict[str, int]
    fusions: dict[str, int]


@dataclass(frozen=True)
class Compiled:
    packed_bytes: int
    """Of the weights that were copied. The host reads the others where they lie."""
    many_tokens: Program
    few_tokens: Program


@dataclass(frozen=True)
class Run:
    few_tokens: bool
    replayed: bool
    arena_bytes: int


def places() -> list[str]:
    """The provider's devices on this machine. Asking starts CUDA."""
    return [*(f"cuda:{gpu}" for gpu in range(min(describe_library().gpu_count, MOST_GPUS))), HOST]


def require_place(place: str) -> None:
    if place not in (HOST, "mock") and place not in (known := places()):
        raise DeviceError(f"{PROVIDER} has no device {place!r} here; use {', '.join(known)}")


def request_provider(options: ort.SessionOptions, target: Target) -> None:
    """Makes our library add the provider to this one session, when it is registered with it.

    onnxruntime is never told of the provider's devices. It would put them first in every session
    of the application that chooses its providers by policy.
    """
    if target.place != HOST:
        with _registering:
            _register_copies()
    options.add_session_config_entry("ssmrt.provider.device", target.place)
    for name, value in target.options.items():
        options.add_session_config_entry(f"ep.{PROVIDER.lower()}.{name}", value)


def vendor_of(target: Target) -> int:
    return _OUR_VENDOR if target.gpu is None else _NVIDIA


def take_refusal() -> str:
    """Why the provider left the graph of this thread's last session, if it did. Clears it."""
    return " ".join(_ask("ssmrt_take_refusal").split())


def last_compiled() -> Compiled:
    return pydantic.TypeAdapter(Compiled).validate_json(_ask("ssmrt_last_compiled"))


def last_run() -> Run:
    """How the provider last ran a graph on this thread."""
    return Run(**json.loads(_ask("ssmrt_last_run")))


def _ask(name: str) -> str:
    function = getattr(native_library(), name)
    function.restype = ctypes.c_char_p
    return str(function().decode(errors="replace"))


@functools.cache
def _register_copies() -> None:
    """Lets onnxruntime copy to and from the provider's memory outside a session."""
    ort.register_execution_provider_library(f"{PROVIDER}.unlisted", library_path())
