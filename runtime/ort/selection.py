"""Choosing the provider for a device's name, and falling back where that name allows it."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace

import onnxruntime as ort

from ssmrt.runtime.errors import DeviceError, ModelError
from ssmrt.runtime.format.contents import Contents, read_contents
from ssmrt.runtime.format.model_file import ModelFile
from ssmrt.runtime.host import release_free_memory
from ssmrt.runtime.native import cuda_driver
from ssmrt.runtime.native.handles import CompiledModule, Model
from ssmrt.runtime.ort import gpu_checks, provider
from ssmrt.runtime.ort.devices import CPU_PROVIDER, CUDA_PROVIDER, Device, DeviceName
from ssmrt.runtime.ort.provider import HOST, Target
from ssmrt.runtime.ort.session_factory import (
    NoBf16Error,
    SessionSettings,
    check_version,
    create_session,
)

_log = logging.getLogger("ssmrt.runtime")


@dataclass(frozen=True)
class OpenModel:
    session: ort.InferenceSession
    device: Device
    native: Model | None
    """The C API's handle, if our provider compiled the graph."""
    digest: str
    """See `Contents.digest`."""


def open_model(file: ModelFile, device: str, settings: SessionSettings) -> OpenModel:
    """Creates the onnxruntime session. Only "auto" ever tries a second device."""
    check_version()
    name = DeviceName.parse(device)
    if name.kind == "auto":
        opened = _open_anywhere(file, read_contents(file), settings)
    else:
        chosen = _resolve(name, file)  # before the weights are read, which takes a while
        opened = _open(file, read_contents(file), name, chosen, settings)
    release_free_memory()  # onnxruntime has freed the weights that it packed or sent to a GPU
    return opened


def _open_anywhere(file: ModelFile, contents: Contents, settings: SessionSettings) -> OpenModel:
    has_gpu = False
    try:
        has_gpu = cuda_driver.gpu_count() > 0
        gpu_checks.require_gpu(0, our_kernels=file.uses_our_ops)
        gpu = Device("cuda", CUDA_PROVIDER, True, reason="auto: a GPU works")
        return _open(file, contents, DeviceName("cuda", "cuda"), gpu, settings)
    except (DeviceError, ModelError) as error:
        if has_gpu:
            _log.warning("running on the CPU, because %s", error)
        cpu = Device("cpu", CPU_PROVIDER, True, reason=f"auto: {error}")
    return _open(file, contents, DeviceName("cpu", "cpu"), cpu, settings)


def _resolve(name: DeviceName, file: ModelFile) -> Device:
    """Raises `DeviceError` if this machine does not have the device."""
    if name.kind in ("cpu", "portable"):
        return Device(name.text, CPU_PROVIDER, our_kernels=name.kind == "cpu")
    if name.kind == "ssmrt":
        target = Target(name.place or _best_place(), name.options)
        provider.require_place(target.place)
        if target.gpu is not None:
            _require_gpu(name, target.gpu, our_kernels=True)
        reason = f"asked for; it runs on {target.place}"
        return Device(name.text, provider.PROVIDER, True, target.gpu or 0, reason, target)
    if name.kind == "cuda":
        _require_gpu(name, name.gpu, our_kernels=file.uses_our_ops)
        return Device(name.text, CUDA_PROVIDER, True, name.gpu)
    if name.text not in (available := ort.get_available_providers()):
        raise DeviceError(
            f"this build of onnxruntime lacks the provider "
            f"{name.text.removesuffix('ExecutionProvider')!r}; install one that has it, or use one "
            f"of {', '.join(available)}"
        )
    return Device(name.text, name.text, our_kernels=False)


def _best_place() -> str:
    if "cuda:0" not in provider.places():
        return HOST
    try:
        gpu_checks.require_gpu(0, our_kernels=True)
        gpu_checks.load_cublaslt()
    except DeviceError as error:
        _log.warning("running on the CPU, because %s", error)
        return HOST
    return "cuda:0"


def _require_gpu(name: DeviceName, gpu: int, *, our_kernels: bool) -> None:
    try:
        gpu_checks.require_gpu(gpu, our_kernels=our_kernels)
    except DeviceError as error:
        raise DeviceError(f"device '{name.text}' cannot be used: {error}") from None


def _open(
    file: ModelFile, contents: Contents, name: DeviceName, device: Device, settings: SessionSettings
) -> OpenModel:
    """Devices "cpu" and "cuda" give every model to our provider first."""

    def on(chosen: Device) -> OpenModel:
        return OpenModel(*create_session(file, contents, chosen, settings), contents.digest)

    if device.target is not None:
        is_whole = file.language or device.target.options.get("front_end") == "language"
        return on(device) if is_whole else _open_module(on, device)
    if not _compiles(name):
        return on(device)
    place = HOST if name.kind == "cpu" else f"cuda:{name.gpu}"
    target = Target(place, {} if file.language else {"front_end": "module"})
    compiled = replace(device, provider=provider.PROVIDER, target=target)
    try:
        if file.language is not None:
            return on(compiled)
        if target.gpu is not None and not file.uses_our_ops:
            gpu_checks.require_gpu(target.gpu, our_kernels=True)
        if _has_regions(opened := _open_module(on, compiled)):
            return opened
        del opened  # before the weights are loaded again
        return on(replace(device, reason=f"{device.reason}; no region would be faster"))
    except provider.GraphNotTakenError as error:
        reason = error.reason
    except (DeviceError, ModelError) as error:
        if file.language is not None or isinstance(error, NoBf16Error):
            raise
        reason = str(error)
    opened = on(replace(device, reason=f"{device.reason}; not compiled, as {reason}"))
    _log.warning("%s runs node by node, which is slower, as %s", file.path, reason)
    return opened


def _open_module(on: Callable[[Device], OpenModel], device: Device) -> OpenModel:
    """Most modules are one region, and need neither onnxruntime's rewrites nor its CUDA provider.

    The others are opened a second time, with both. The first attempt compiles nothing.
    """
    target = device.target
    assert target is not None
    whole = replace(target, options={**target.options, "whole": "1"})
    try:
        return on(replace(device, target=whole))
    except provider.GraphNotTakenError as refusal:
        cause = refusal.reason
    try:
        return on(replace(device, target=replace(target, is_shared=True)))
    except NoBf16Error as error:
        raise NoBf16Error(f"{error}. That provider is needed because {cause}") from None


def _has_regions(opened: OpenModel) -> bool:
    report = opened.native and opened.native.report()
    return isinstance(report, CompiledModule) and bool(report.regions)


def _compiles(name: DeviceName) -> bool:
    if name.kind not in ("cpu", "cuda") or name.node_by_node:
        return False
    mode = (name.kind == "cpu" and os.environ.get("SSMRT_CPU")) or "compiled"
    if mode not in ("compiled", "nodes"):
        raise DeviceError(f"SSMRT_CPU must be compiled or nodes, not {mode!r}")
    return mode == "compiled"
