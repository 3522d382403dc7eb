"""Devices: the name that a user gives, parsed, and the place where a model then runs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Self

import onnxruntime as ort

from ssmrt.runtime.errors import DeviceError
from ssmrt.runtime.format.model_file import ModelFile
from ssmrt.runtime.ort.provider import HOST, PROVIDER, Target

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"

_CUDA = re.compile(r"cuda(?::([0-9]{1,4}))?(:nodes)?")
_OURS = re.compile(r"ssmrt(?:executionprovider)?(?::([^,]*))?((?:,[^,]*)*)", re.IGNORECASE)
_PROVIDER_ALIASES = {"directml": "dml"}


@dataclass(frozen=True)
class DeviceName:
    """What a device's name asks for. Parsing it neither loads our library nor starts CUDA."""

    text: str
    """In its usual spelling; for "provider", the name of onnxruntime's provider."""
    kind: Literal["auto", "cpu", "cuda", "portable", "ssmrt", "provider"]
    gpu: int = 0
    node_by_node: bool = False
    place: str | None = None
    """For "ssmrt": which of our provider's devices, or None for the best."""
    options: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def parse(cls, device: str) -> Self:
        device = str(device)
        name = device.lower()
        if name == "auto":
            return cls(name, "auto")
        if name == "portable":
            return cls(name, "portable")
        if name in ("cpu", "cpu:nodes"):
            return cls(name, "cpu", node_by_node=name != "cpu")
        if match := _CUDA.fullmatch(name):
            return cls(name, "cuda", gpu=int(match[1] or 0), node_by_node=bool(match[2]))
        if match := _OURS.fullmatch(device):
            place = match[1].lower() if match[1] else None
            text, options = re.sub("^[^:,]*", PROVIDER, device), _parse_options(device, match[2])
            return cls(text, "ssmrt", place="cuda:0" if place == "cuda" else place, options=options)
        return cls(_find_provider(device), "provider")

    @property
    def may_use_gpu(self) -> bool:
        on_host = self.kind in ("cpu", "portable") or self.place == HOST
        return not on_host and self.text != CPU_PROVIDER


@dataclass(frozen=True)
class Device:
    """Where a model runs."""

    name: str
    provider: str
    our_kernels: bool
    """False where the `ai.ssmrt` nodes run as their function bodies."""
    gpu: int = 0
    reason: str = "asked for"
    target: Target | None = None
    """Only with our own provider."""

    @property
    def on_cuda(self) -> bool:
        return self.target.gpu is not None if self.target else self.provider == CUDA_PROVIDER

    def flushes_denormals(self, file: ModelFile) -> bool:
        return self.name in ("cpu", "cpu:nodes") and file.uses_our_ops


def _parse_options(device: str, text: str) -> dict[str, str]:
    options = text.split(",")[1:]
    if not all(re.fullmatch(r"\w+=[^=]+", option, re.ASCII) for option in options):
        raise DeviceError(f"the options in {device!r} must each be written as ,name=value")
    return dict(option.split("=") for option in options)


def _find_provider(device: str) -> str:
    short = device.lower().removesuffix("executionprovider")
    wanted = _PROVIDER_ALIASES.get(short, short) + "executionprovider"
    available = ort.get_available_providers()
    for known in (*available, *ort.get_all_providers()):
        if known.lower() == wanted:
            return str(known)
    raise DeviceError(
        f"there is no device {device!r}; use auto, cpu, cuda, cuda:N, cpu:nodes, cuda:nodes, "
        f"ssmrt, portable or one of {', '.join(available)}"
    )
