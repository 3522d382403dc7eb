"""Opening a model in onnxruntime on the device that was asked for, or saying why that fails."""

import contextlib
import functools
import io
import logging
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as ort_state

from ssmrt.runtime.errors import DeviceError, InputError, ModelError
from ssmrt.runtime.format.model_file import ModelFile, without_overloads
from ssmrt.runtime.host import default_threads
from ssmrt.runtime.native import cuda_driver
from ssmrt.runtime.native.library import describe_library, library_path
from ssmrt.runtime.ort import denormals, provider
from ssmrt.runtime.ort.errors import ORT_ERRORS, one_line
from ssmrt.runtime.ort.provider import HOST, Target

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
OLDEST_ONNXRUNTIME = (1, 24)
_FIRST_WITH_OVERLOADS = (1, 27)

_FATAL_ONLY = 4  # onnxruntime would also print every error that it raises
_MAX_THREADS = 1024
# Long enough to bridge the gaps between a graph's nodes. By default an idle thread spins for tens
# of milliseconds, which on a busy machine it takes from the thread that has the work.
_SPIN_MICROSECONDS = 100
_PROVIDER_ALIASES = {"directml": "dml"}
_log = logging.getLogger("ssmrt.runtime")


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


def open_model(
    file: ModelFile,
    device: str,
    threads: int | None,
    *,
    record_placement: bool = False,
    trace_folder: Path | None = None,
) -> tuple[ort.InferenceSession, Device]:
    """Creates the onnxruntime session. Only "auto" ever tries a second device.

    With `trace_folder`, onnxruntime times every node, and `end_profiling` writes a trace there.
    """
    check_version()
    if re.search("[\ud800-\udfff]", str(file.path)):
        raise ModelError(f"onnxruntime needs a UTF-8 path, not {str(file.path)!a}; rename it")
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= _MAX_THREADS):
        raise InputError(f"threads must be from 1 to {_MAX_THREADS}, not {threads!r}")

    def create(chosen: Device) -> tuple[ort.InferenceSession, Device]:
        options = _options(file, chosen, threads, record_placement)
        if trace_folder is not None:
            options.enable_profiling = True
            options.profile_file_prefix = str(trace_folder / "trace")
            if target := chosen.target:
                traced = {**target.options, "trace": str(trace_folder / "steps")}
                chosen = replace(chosen, target=replace(target, options=traced))
        with denormals.flushed(chosen.flushes_denormals(file)):
            return _create(file, chosen, options), chosen

    def compile_or_create(chosen: Device) -> tuple[ort.InferenceSession, Device]:
        if (target := _where_to_compile(file, chosen)) is not None:
            try:
                return create(replace(chosen, provider=provider.PROVIDER, target=target))
            except provider.GraphNotTakenError as error:
                reason = f"{chosen.reason}; not compiled, as {error.reason}"
                chosen = replace(chosen, reason=reason)
        if chosen.provider == CUDA_PROVIDER and CUDA_PROVIDER not in ort.get_available_providers():
            cause = "the installed onnxruntime has no CUDA (onnxruntime-gpu does)"
            raise _unusable(chosen.name, cause)
        return create(chosen)

    if device != "auto":
        return compile_or_create(_choose(device, file))
    has_gpu = False
    try:
        has_gpu = cuda_driver.gpu_count() > 0
        _check_cuda(0, file.uses_our_ops)
        return compile_or_create(Device("cuda", CUDA_PROVIDER, True, reason="auto: a GPU works"))
    except (DeviceError, ModelError) as error:
        if has_gpu:
            _log.warning("running on the CPU, because %s", error)
        return compile_or_create(Device("cpu", CPU_PROVIDER, True, reason=f"auto: {error}"))


def _where_to_compile(file: ModelFile, device: Device) -> Target | None:
    """Devices "cpu" and "cuda" give language models to our own provider."""
    if device.name == "cpu":
        mode = os.environ.get("SSMRT_CPU") or "compiled"
        if mode not in ("compiled", "nodes"):
            raise DeviceError(f"SSMRT_CPU must be compiled or nodes, not {mode!r}")
        return Target(HOST, {}) if mode == "compiled" and file.language is not None else None
    on_gpu = re.fullmatch(r"cuda(:[0-9]+)?", device.name) and file.language is not None
    return Target(f"cuda:{device.gpu}", {}) if on_gpu and device.gpu < provider.MOST_GPUS else None


def _unusable(device: str, cause: object) -> DeviceError:
    return DeviceError(f"device '{device}' cannot be used: {cause}; fix that, or use device 'cpu'")


def _version() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", ort.__version__)[:2]))


def check_version() -> None:
    if _version() < OLDEST_ONNXRUNTIME:
        needed = ".".join(map(str, OLDEST_ONNXRUNTIME))
        raise DeviceError(
            f"onnxruntime {ort.__version__} is installed and ssmrt needs {needed} or later; "
            "upgrade it with pip"
        )


def _choose(device: str, file: ModelFile) -> Device:
    if ours := _choose_our_provider(str(device)):
        return ours
    name = str(device).lower()
    if name in ("cpu", "cpu:nodes", "portable"):
        return Device(name, CPU_PROVIDER, name != "portable")
    if match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?(?::nodes)?", name):
        gpu = int(match[1] or 0)
        try:
            _check_cuda(gpu, file.uses_our_ops)
        except DeviceError as error:
            raise _unusable(name, error) from None
        return Device(name, CUDA_PROVIDER, True, gpu)
    available = ort.get_available_providers()
    short = name.removesuffix("executionprovider")
    wanted = _PROVIDER_ALIASES.get(short, short) + "executionprovider"
    for known in available:
        if known.lower() == wanted:
            return Device(known, known, False)
    if any(known.lower() == wanted for known in ort.get_all_providers()):
        raise DeviceError(
            f"this build of onnxruntime lacks the provider {device!r}; install one that has it, "
            f"or use one of {', '.join(available)}"
        )
    raise DeviceError(
        f"there is no device {device!r}; use auto, cpu, cuda, cuda:N, cpu:nodes, cuda:nodes, "
        f"ssmrt, portable or one of {', '.join(available)}"
    )


def _choose_our_provider(device: str) -> Device | None:
    try:
        target = provider.find_target(device)
    except ORT_ERRORS as error:
        raise DeviceError(f"{provider.PROVIDER} does not load ({one_line(error)})") from None
    if target is None:
        return None
    name = re.sub("^[^:,]*", provider.PROVIDER, device)
    reason = f"asked for; it runs on {target.place}"
    return Device(name, provider.PROVIDER, True, target.gpu or 0, reason, target)


def _check_cuda(gpu: int, needs_our_kernels: bool) -> None:
    if gpu >= (count := cuda_driver.gpu_count()):
        raise DeviceError(f"this machine has {count} GPU(s), numbered from 0")
    if needs_our_kernels and not describe_library().cuda_built:
        raise DeviceError("ssmrt was built without CUDA kernels (it needs nvcc on the PATH)")


@functools.cache
def preload_nvidia_libraries() -> tuple[str, ...]:
    """Loads the libraries that pip put under nvidia/, and returns the names of those missing."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        ort.preload_dlls()
    return tuple(re.findall(r"Failed to load (\S+?):? ", printed.getvalue()))


def _options(
    file: ModelFile, device: Device, threads: int | None, record_placement: bool
) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    if threads := threads or default_threads():
        options.intra_op_num_threads = threads
        options.add_session_config_entry("ssmrt.threads", str(threads))  # kernels cannot ask
    options.add_session_config_entry("session.intra_op.spin_duration_us", str(_SPIN_MICROSECONDS))
    if file.language is not None:
        # A plan is kept for every set of input shapes, and a server meets new ones for ever.
        options.enable_mem_pattern = False
    if device.flushes_denormals(file):
        options.add_session_config_entry(denormals.SESSION_KEY, "1")
    if record_placement:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if device.our_kernels and file.uses_our_ops:
        try:
            options.register_custom_ops_library(library_path())
        except ORT_ERRORS as error:
            raise DeviceError(
                f"the native library does not load ({one_line(error)}); reinstall ssmrt, "
                "or use device 'portable'"
            ) from None
    return options


def _providers(device: Device, threads: int) -> list[tuple[str, dict[str, str]]]:
    # Naming a GPU makes some versions print a needless warning, so the default one goes unnamed.
    cuda = (
        CUDA_PROVIDER,
        {"use_tf32": "0"} | ({"device_id": str(device.gpu)} if device.gpu else {}),
    )
    if device.provider == CUDA_PROVIDER:
        return [cuda]
    if device.provider == "TensorrtExecutionProvider":
        return [(device.provider, {}), cuda]
    if device.provider == "OpenVINOExecutionProvider" and threads:  # it has a pool of its own
        return [(device.provider, {"num_of_threads": str(threads)})]
    return [(device.provider, {})]


def _source(file: ModelFile, device: Device, options: ort.SessionOptions) -> Path | bytes:
    if device.our_kernels or not file.uses_our_ops or _version() >= _FIRST_WITH_OVERLOADS:
        return file.path
    folder = str(file.path.absolute().parent)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    return without_overloads(file)


def _create(file: ModelFile, device: Device, options: ort.SessionOptions) -> ort.InferenceSession:
    if device.target is not None:
        return _create_on_our_provider(file, device, options)
    on_cpu = device.provider == CPU_PROVIDER
    devices = "'cuda'" if file.language is None else "'cpu' or 'cuda'"
    no_bf16 = ModelError(
        f"{file.path} is a bf16 model and onnxruntime's CPU provider has no bf16 arithmetic; "
        f"use device {devices}, or export it again with --dtype fp32"
    )
    if on_cpu and file.language is not None and file.language.dtype == "bf16":
        raise no_bf16
    source = _source(file, device, options)
    providers = _providers(device, options.intra_op_num_threads)
    missing = preload_nvidia_libraries() if providers[-1][0] == CUDA_PROVIDER else ()
    try:
        session = ort.InferenceSession(source, options, providers, enable_fallback=False)
    except ORT_ERRORS as error:
        if on_cpu and file.has_bf16 and isinstance(error, ort_state.NotImplemented):
            raise no_bf16 from None
        if not on_cpu and not isinstance(error, ort_state.InvalidGraph | ort_state.InvalidProtobuf):
            raise _provider_error(device, missing, one_line(error)) from None
        raise ModelError(f"onnxruntime cannot load {file.path}: {one_line(error)}") from None
    if device.provider not in session.get_providers():
        raise _provider_error(device, missing, "its libraries or its hardware were not found")
    return session


def _create_on_our_provider(
    file: ModelFile, device: Device, options: ort.SessionOptions
) -> ort.InferenceSession:
    assert device.target is not None
    # The provider does its own rewriting, and a refusal should speak of the file's nodes.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    provider.take_refusal()
    try:
        provider.add_provider(options, device.target)
        return ort.InferenceSession(file.path, options, enable_fallback=False)
    except ORT_ERRORS as error:
        if reason := provider.take_refusal():
            raise provider.GraphNotTakenError(reason) from None
        damaged = isinstance(error, ort_state.InvalidGraph | ort_state.InvalidProtobuf)
        if damaged or device.name == "cpu":
            raise ModelError(f"onnxruntime cannot load {file.path}: {one_line(error)}") from None
        raise DeviceError(f"{provider.PROVIDER} cannot open the model: {one_line(error)}") from None


def _provider_error(device: Device, missing: tuple[str, ...], cause: str) -> DeviceError:
    fix = "choose another device"
    if missing:
        fix = f"{', '.join(missing)} did not load, so try pip install 'ssmrt[cuda]'"
    return DeviceError(f"{device.provider} cannot open the model ({cause}); {fix}")
