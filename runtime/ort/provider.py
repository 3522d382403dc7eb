"""`SsmrtExecutionProvider`: its devices, and adding it to a session."""

import functools
import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass

import onnxruntime as ort

from ssmrt.runtime.errors import DeviceError
from ssmrt.runtime.native.handles import Model
from ssmrt.runtime.native.library import describe_library, library_path

PROVIDER = "SsmrtExecutionProvider"
HOST = "host"
MOST_GPUS = 8  # onnxruntime has room for no more devices of one provider

_registering = threading.Lock()


class GraphNotTakenError(DeviceError):
    """The provider was asked for a whole graph, and cannot take some node of it."""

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
    is_shared: bool = False
    """onnxruntime's own providers run the nodes that ours leaves."""

    @property
    def gpu(self) -> int | None:
        return int(self.place.removeprefix("cuda:")) if self.place.startswith("cuda:") else None


def places() -> list[str]:
    """The provider's devices on this machine. Asking starts CUDA."""
    return [*(f"cuda:{gpu}" for gpu in range(min(describe_library().gpu_count, MOST_GPUS))), HOST]


def require_place(place: str) -> None:
    is_mock = place == "mock" and "SSMRT_MOCK_GPU" in os.environ  # only tests set it
    if place != HOST and not is_mock and place not in (known := places()):
        raise DeviceError(f"{PROVIDER} has no device {place!r} here; use {', '.join(known)}")


def request_provider(options: ort.SessionOptions, target: Target, model: Model) -> None:
    """Makes our library add the provider to this one session, when it is registered with it.

    onnxruntime is never told of the provider's devices. It would put them first in every session
    of the application that chooses its providers by policy. The provider compiles the graph into
    `model`.
    """
    if target.place != HOST:
        with _registering:
            _register_copies()
    options.add_session_config_entry("ssmrt.provider.device", target.place)
    for name, value in {**target.options, "model": model.id}.items():
        options.add_session_config_entry(f"ep.{PROVIDER.lower()}.{name}", value)


@functools.cache
def _register_copies() -> None:
    """Lets onnxruntime copy to and from the provider's memory outside a session."""
    ort.register_execution_provider_library(f"{PROVIDER}.unlisted", library_path())
