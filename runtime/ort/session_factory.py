"""Creating an onnxruntime session on a given device, or saying why that fails."""

import contextlib
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as ort_state

from ssmrt.runtime.errors import DeviceError, InputError, ModelError
from ssmrt.runtime.format.contents import Contents
from ssmrt.runtime.format.model_file import ModelFile, without_overloads
from ssmrt.runtime.host import default_threads
from ssmrt.runtime.native.handles import Model
from ssmrt.runtime.native.library import library_path
from ssmrt.runtime.ort import arena, denormals, gpu_checks, openvino, provider, repacking
from ssmrt.runtime.ort.devices import CPU_PROVIDER, CUDA_PROVIDER, Device
from ssmrt.runtime.ort.errors import ORT_ERRORS, one_line

OLDEST_ONNXRUNTIME = (1, 24)
_FIRST_WITH_OVERLOADS = (1, 27)
_FIRST_THAT_BORROWS = (1, 31)

_FATAL_ONLY = 4  # onnxruntime would also print every error that it raises
_MAX_THREADS = 1024
_FOLDING_LIMIT_KEY = "optimization.constant_folding_max_output_size_in_bytes"
# A region ends by waiting for the GPU, which takes as long as launching a few nodes does.
_LEAST_NODES_BESIDE_CUDA = 6
_CUDA_DEFAULT_STREAM = 1  # cudaStreamLegacy
# Long enough to bridge the gaps between a graph's nodes. By default an idle thread spins for tens
# of milliseconds, which on a busy machine it takes from the thread that has the work.
_SPIN_MICROSECONDS = 100


class NoBf16Error(ModelError):
    """Some bf16 node falls to onnxruntime's CPU provider."""


@dataclass(frozen=True)
class SessionSettings:
    threads: int | None = None
    record_placement: bool = False
    trace_folder: Path | None = None
    """With this, onnxruntime times every node, and `end_profiling` writes a trace there."""
    max_run_bytes: int | None = None

    def __post_init__(self) -> None:
        threads = self.threads
        if threads is not None and not (isinstance(threads, int) and 1 <= threads <= _MAX_THREADS):
            raise InputError(f"threads must be from 1 to {_MAX_THREADS}, not {threads!r}")
        if (most := self.max_run_bytes) is not None and not (isinstance(most, int) and most > 0):
            raise InputError(f"max_run_bytes must be a positive integer, not {most!r}")


def check_version() -> None:
    if _version() < OLDEST_ONNXRUNTIME:
        needed = ".".join(map(str, OLDEST_ONNXRUNTIME))
        raise DeviceError(
            f"onnxruntime {ort.__version__} is installed and ssmrt needs {needed} or later; "
            "upgrade it with pip"
        )


def create_session(
    file: ModelFile, contents: Contents, device: Device, settings: SessionSettings
) -> tuple[ort.InferenceSession, Device, Model | None]:
    """The session reads no file, now or later.

    It comes with `device`, completed by its provider's options, and with the C API's handle if our
    provider compiled the graph.
    """
    if device.target is not None:
        device = replace(device, target=_with_settings(device.target, settings))
    options = _options(file, device, settings)
    native = Model() if device.target else None
    is_portable = device.provider == CPU_PROVIDER and not device.our_kernels
    with (
        repacking.repacked(file, contents, options)
        if is_portable
        else contextlib.nullcontext(contents) as contents,
        denormals.flushed(device.flushes_denormals(file)),
        arena.limited(options, file, settings.max_run_bytes),
    ):
        borrowed = _add_weights(options, file, contents, device)
        if native is None:
            session = _create_node_by_node(file, contents.graph, device, options)
        else:
            session = _create_on_our_provider(file, contents.graph, device, options, native)
    session.borrowed_weights = borrowed  # they must live as long as the session
    session._model_bytes = None  # a copy of any inline weights, kept only for `set_providers`
    return session, device, native


def _with_settings(target: provider.Target, settings: SessionSettings) -> provider.Target:
    options = dict(target.options)
    if settings.trace_folder is not None and not target.is_shared:
        options["trace"] = str(settings.trace_folder / "steps")
    if _shares_with_cuda(target):
        options.setdefault("least_nodes", str(_LEAST_NODES_BESIDE_CUDA))
    if settings.max_run_bytes is not None:
        options["max_run_bytes"] = str(min(settings.max_run_bytes, sys.maxsize))
    return replace(target, options=options)


def _version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", ort.__version__)[:2]))


def _options(file: ModelFile, device: Device, settings: SessionSettings) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    if threads := settings.threads or default_threads():
        options.intra_op_num_threads = threads
        options.add_session_config_entry("ssmrt.threads", str(threads))  # kernels cannot ask
    options.add_session_config_entry("session.intra_op.spin_duration_us", str(_SPIN_MICROSECONDS))
    if file.language is not None or file.task is not None or device.target is not None:
        # A plan is kept for every set of input shapes, and a server meets new ones for ever.
        options.enable_mem_pattern = False
    if file.language is not None:
        # Past its own limit, onnxruntime would cast a 16-bit weight to fp32 again in every run.
        options.add_session_config_entry(_FOLDING_LIMIT_KEY, str(max(2 * file.size, 1 << 30)))
    if device.flushes_denormals(file):
        options.add_session_config_entry(denormals.SESSION_KEY, "1")
    if settings.record_placement:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if settings.trace_folder is not None:
        options.enable_profiling = True
        options.profile_file_prefix = str(settings.trace_folder / "trace")
    if ("com.microsoft", "EPContext") in file.ops:  # a provider's compiled engine lies beside it
        options.add_session_config_entry("ep.context_file_path", str(file.graph_file.path))
    return options


def _add_weights(
    options: ort.SessionOptions, file: ModelFile, contents: Contents, device: Device
) -> list[memoryview]:
    """Returns the memory that the session will go on reading.

    onnxruntime's own providers get a copy, from which they free each weight as they pack it or
    send it to a GPU. Ours packs none on the CPU, so it borrows them. On a GPU it has sent all of a
    language model's weights by the time that the session exists.
    """
    side_files = {name: data for name, data in contents.side_files.items() if data}
    if not side_files:
        return []
    arrays = [np.frombuffer(data, np.uint8) for data in side_files.values()]
    options.add_external_initializers_from_files_in_memory(
        list(side_files), arrays, [len(array) for array in arrays]
    )
    target = device.target
    if target is None or file.language is None or _version() < _FIRST_THAT_BORROWS:
        return []
    options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    return list(side_files.values()) if target.place == provider.HOST else []


def _register_library(options: ort.SessionOptions) -> None:
    try:
        options.register_custom_ops_library(library_path())
    except ORT_ERRORS as error:
        if "another copy of onnxruntime" in str(error):
            raise DeviceError(
                "the C API has loaded its own onnxruntime; open a Generator before calling it"
            ) from None
        raise DeviceError(
            f"the native library does not load ({one_line(error)}); reinstall ssmrt, "
            "or use device 'portable'"
        ) from None


def _create_on_our_provider(
    file: ModelFile, graph: bytes, device: Device, options: ort.SessionOptions, native: Model
) -> ort.InferenceSession:
    target = device.target
    assert target is not None
    if (gpu := target.gpu) is not None:
        if gpu >= provider.MOST_GPUS:
            raise provider.GraphNotTakenError(f"it has only the first {provider.MOST_GPUS} GPUs")
        gpu_checks.load_cublaslt()
    if not target.is_shared:
        # The provider does its own rewriting, and a refusal should speak of the file's nodes.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    try:
        provider.request_provider(options, target, native)
        _register_library(options)
        if gpu is not None and _shares_with_cuda(target):
            _add_cuda_provider(options, gpu)
        return ort.InferenceSession(graph, options, enable_fallback=False)
    except ORT_ERRORS as error:
        if reason := native.refusal():
            raise provider.GraphNotTakenError(reason) from None
        if gpu is None and file.has_bf16 and isinstance(error, ort_state.NotImplemented):
            raise _no_bf16(file) from None
        if _is_damage(error) or device.name == "cpu":
            raise _cannot_load(file, error) from None
        raise DeviceError(f"{provider.PROVIDER} cannot open the model: {one_line(error)}") from None


def _shares_with_cuda(target: provider.Target) -> bool:
    """Otherwise the nodes that our provider leaves run on the CPU."""
    is_installed = CUDA_PROVIDER in ort.get_available_providers()
    return target.is_shared and target.gpu is not None and is_installed


def _add_cuda_provider(options: ort.SessionOptions, gpu: int) -> None:
    """It works on CUDA's default stream, which our regions and our copies wait for."""
    gpu_checks.preload_nvidia_libraries()
    gpu_checks.require_cuda_provider(gpu)
    name, settings = gpu_checks.cuda_provider(gpu)
    options.add_provider(name, settings | {"user_compute_stream": str(_CUDA_DEFAULT_STREAM)})


def _create_node_by_node(
    file: ModelFile, graph: bytes, device: Device, options: ort.SessionOptions
) -> ort.InferenceSession:
    on_cpu = device.provider == CPU_PROVIDER
    if on_cpu and file.language is not None and file.language.dtype == "bf16":
        raise _no_bf16(file)
    if device.provider == CUDA_PROVIDER and CUDA_PROVIDER not in ort.get_available_providers():
        raise DeviceError(
            f"device '{device.name}' cannot be used: the installed onnxruntime has no CUDA "
            "(onnxruntime-gpu does); fix that, or use device 'cpu'"
        )
    if file.uses_our_ops and device.our_kernels:
        _register_library(options)
    elif file.uses_our_ops and _version() < _FIRST_WITH_OVERLOADS:
        graph = without_overloads(graph)
    if device.provider == openvino.PROVIDER:
        graph = openvino.with_safe_control_flow(graph)
    providers = _providers(device, options.intra_op_num_threads)
    missing = gpu_checks.preload_nvidia_libraries() if providers[-1][0] == CUDA_PROVIDER else ()
    try:
        session = ort.InferenceSession(graph, options, providers, enable_fallback=False)
    except ORT_ERRORS as error:
        if on_cpu and file.has_bf16 and isinstance(error, ort_state.NotImplemented):
            raise _no_bf16(file) from None
        if on_cpu or _is_damage(error):
            raise _cannot_load(file, error) from None
        raise _provider_error(device, missing, one_line(error)) from None
    if device.provider not in session.get_providers():
        raise _provider_error(device, missing, "its libraries or its hardware were not found")
    if device.provider == CUDA_PROVIDER:
        gpu_checks.require_cuda_provider(device.gpu)
    return session


def _providers(device: Device, threads: int) -> list[tuple[str, dict[str, str]]]:
    cuda = gpu_checks.cuda_provider(device.gpu)
    if device.provider == CUDA_PROVIDER:
        return [cuda]
    if device.provider == "TensorrtExecutionProvider":
        return [(device.provider, {}), cuda]
    if device.provider == openvino.PROVIDER and threads:  # it has a pool of its own
        return [(device.provider, {"num_of_threads": str(threads)})]
    return [(device.provider, {})]


def _is_damage(error: Exception) -> bool:
    return isinstance(error, ort_state.InvalidGraph | ort_state.InvalidProtobuf)


def _cannot_load(file: ModelFile, error: Exception) -> ModelError:
    return ModelError(f"onnxruntime cannot load {file.path}: {one_line(error)}")


def _no_bf16(file: ModelFile) -> ModelError:
    devices = "'cuda'" if file.language is None else "'cpu' or 'cuda'"
    return NoBf16Error(
        f"{file.path} is a bf16 model and onnxruntime's CPU provider has no bf16 arithmetic; "
        f"use device {devices}, or export it again with --dtype fp32"
    )


def _provider_error(device: Device, missing: tuple[str, ...], cause: str) -> DeviceError:
    fix = "choose another device"
    if missing:
        fix = f"{', '.join(missing)} did not load, so try pip install 'ssmrt[cuda]'"
    return DeviceError(f"{device.provider} cannot open the model ({cause}); {fix}")
