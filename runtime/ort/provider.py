"""`SsmrtExecutionProvider`: naming it as a device, adding it to a session, and its own reports."""

import contextlib
import ctypes
import functools
import importlib.util
import json
import os
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime as ort
import pydantic

from ssmrt.runtime.errors import DeviceError
from ssmrt.runtime.native.library import library_path, native_library

PROVIDER = "SsmrtExecutionProvider"
HOST = "host"
MOST_GPUS = 8  # onnxruntime has room for no more devices of one provider

_NAME = re.compile(r"ssmrt(?:executionprovider)?(?::([^,]*))?((?:,[^,]*)*)", re.IGNORECASE)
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


def find_target(device: str) -> Target | None:
    """Reads `ssmrt[:PLACE][,OPTION=VALUE...]`. The default place is the first GPU, or the host."""
    if not (match := _NAME.fullmatch(device)):
        return None
    place = (match[1] or ("cuda" if "cuda:0" in _offers() else HOST)).lower()
    place = "cuda:0" if place == "cuda" else place
    if place not in _offers(place):
        raise DeviceError(f"{PROVIDER} has no device {place!r} here; use {', '.join(_offers())}")
    pairs = [option.partition("=") for option in match[2].split(",")[1:]]
    if not all(re.fullmatch(r"\w+=[\w+]+", "".join(pair), re.ASCII) for pair in pairs):
        raise DeviceError(f"the options in {device!r} must each be written as ,name=value")
    return Target(place, {name: value for name, _, value in pairs})


def add_provider(options: ort.SessionOptions, target: Target) -> None:
    if target.place not in _offers(target.place):
        raise DeviceError(
            f"ssmrt's CUDA runtime does not see {target.place}; update the NVIDIA driver, "
            "or use device 'cpu'"
        )
    if target.gpu is not None:
        _preload_cublas()
    options.add_provider_for_devices([_offers(target.place)[target.place]], dict(target.options))


def vendor_of(target: Target) -> int:
    return int(_offers()[target.place].device.vendor_id)


def take_refusal() -> str:
    """Why the provider left the graph of this thread's last session, if it did. Clears it."""
    return " ".join(_ask("ssmrt_take_refusal").split())


def last_compiled() -> Compiled:
    return pydantic.TypeAdapter(Compiled).validate_json(_ask("ssmrt_last_compiled"))


def last_run() -> Run:
    """How the provider last ran a graph on this thread."""
    return Run(**json.loads(_ask("ssmrt_last_run")))


def load_cublas() -> bool:
    """Whether it opens by the names that csrc/cuda/provider/cublas.cc tries."""
    _preload_cublas()
    for version in (13, 12):
        name = f"cublasLt64_{version}.dll" if os.name == "nt" else f"libcublasLt.so.{version}"
        with contextlib.suppress(OSError):
            return bool(ctypes.CDLL(name))
    return False


def _ask(name: str) -> str:
    function = getattr(native_library(), name)
    function.restype = ctypes.c_char_p
    return str(function().decode(errors="replace"))


@functools.cache
def _preload_cublas() -> None:
    """The provider opens it by name, and pip puts it where the system's loader does not look."""
    package = importlib.util.find_spec("nvidia")
    for folder in (package and package.submodule_search_locations) or ():
        for pattern in ("*/lib/libcublasLt.so.1[23]", "*/bin/**/cublasLt64_1[23].dll"):
            for path in Path(folder).glob(pattern):
                with contextlib.suppress(OSError):
                    ctypes.CDLL(str(path))


def _offers(wanted: str = "") -> dict[str, Any]:
    """onnxruntime's handle for each of the provider's devices. The host alone starts no CUDA."""
    with _registering:
        return _register(wanted == HOST)


@functools.cache
def _register(host_only: bool) -> dict[str, Any]:
    def offers() -> dict[str, Any]:
        return {d.ep_metadata["device"]: d for d in ort.get_ep_devices() if d.ep_name == PROVIDER}

    known = offers().keys()  # the application may have registered it
    if HOST not in known if host_only else not known - {HOST}:
        name = f"{PROVIDER}.{HOST}" if host_only else PROVIDER
        ort.register_execution_provider_library(name, library_path())
    return offers()
