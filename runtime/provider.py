"""`SsmrtExecutionProvider`: naming it as a device, adding it to a session, and its own reports."""

import ctypes
import functools
import json
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime as ort
import pydantic

from ssmrt.runtime.cuda_driver import Gpu
from ssmrt.runtime.errors import DeviceError
from ssmrt.runtime.host import available_memory
from ssmrt.runtime.library import library_path, native_library
from ssmrt.runtime.tensors import Array

PROVIDER = "SsmrtExecutionProvider"
HOST = "host"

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
    """One of the provider's devices, "host" or "cuda:N", and the provider's options."""

    place: str
    options: Mapping[str, str]

    @property
    def gpu(self) -> int | None:
        return None if self.place == HOST else int(self.place.removeprefix("cuda:"))


@dataclass(frozen=True)
class Program:
    """How many steps of each kind a run takes, and how often each fusion rule matched."""

    steps: dict[str, int]
    fusions: dict[str, int]


@dataclass(frozen=True)
class Compiled:
    weight_bytes: int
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
    places = list(_offers())
    place = (match[1] or places[0]).lower()
    place = "cuda:0" if place == "cuda" else place
    if place not in places:
        raise DeviceError(f"{PROVIDER} has no device {place!r} here; use {' or '.join(places)}")
    pairs = [option.partition("=") for option in match[2].split(",")[1:]]
    if not all(re.fullmatch(r"\w+=[\w+]+", "".join(pair), re.ASCII) for pair in pairs):
        raise DeviceError(f"the options in {device!r} must each be written as ,name=value")
    return Target(place, {name: value for name, _, value in pairs})


def add_provider(options: ort.SessionOptions, target: Target) -> None:
    options.add_provider_for_devices([_offers()[target.place]], dict(target.options))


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


def _offers() -> dict[str, Any]:
    """onnxruntime's handle for each of the provider's devices, GPUs first."""
    with _registering:
        return _register()


@functools.cache
def _register() -> dict[str, Any]:
    def offers() -> dict[str, Any]:
        return {d.ep_metadata["device"]: d for d in ort.get_ep_devices() if d.ep_name == PROVIDER}

    if not offers():  # the application may have registered it
        ort.register_execution_provider_library(PROVIDER, library_path())
    return offers()


class HostMemory:
    """The host device's memory, with the methods of a `Gpu`."""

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


def memory_of(target: Target) -> Gpu | HostMemory:
    """Where tensors must be for the provider to work on them in place."""
    location = ("gpu", target.gpu or 0, int(_offers()[target.place].device.vendor_id))
    return HostMemory(location) if target.gpu is None else Gpu(target.gpu, location)
