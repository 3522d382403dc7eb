"""What this install can do on this machine, and how to get what it lacks."""

import os
import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import metadata
from typing import Literal

import onnxruntime as ort

from ssmrt.runtime.errors import DeviceError
from ssmrt.runtime.host import available_memory, default_threads
from ssmrt.runtime.native import cuda_driver
from ssmrt.runtime.native.library import LibraryInfo, describe_library, library_path, probe_gpu
from ssmrt.runtime.ort import devices, gpu_checks
from ssmrt.runtime.ort.session_factory import check_version

Status = Literal["ok", "absent", "broken"]

_EXTRAS = {
    "export": (
        "exporting",
        (
            "torch",
            "onnx",
            "onnx-ir",
            "onnxscript",
            "safetensors",
            "huggingface_hub",
            "sentencepiece",
            "transformers",
        ),
    ),
    "grpc": ("serving gRPC", ("grpcio",)),
    "otel": ("sending traces", ("opentelemetry-sdk", "opentelemetry-exporter-otlp-proto-http")),
    "ray": ("serving on Ray", ("ray",)),
}
_REINSTALL = "pip install --force-reinstall --no-deps --no-cache-dir, from ssmrt's source"
_ONE_ONNXRUNTIME = "pip uninstall onnxruntime onnxruntime-gpu, then pip install onnxruntime-gpu"


@dataclass(frozen=True)
class Finding:
    subject: str
    status: Status
    """What is absent is optional; what is broken stops models from running on the CPU."""
    detail: str
    fix: str | None = None


def diagnose() -> list[Finding]:
    """Loads no model and imports none of the extras."""
    version = _installed_version("ssmrt")
    python = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    library, kernels = _kernels(version)
    return [
        Finding("ssmrt", "ok", f"{version or 'not installed by pip'}, {python}"),
        kernels,
        _cpu(library),
        _onnxruntime(),
        Finding("providers", "ok", ", ".join(ort.get_available_providers())),
        *_cuda(library),
        *(_extra(name, *extra) for name, extra in _EXTRAS.items()),
    ]


def _kernels(version: str | None) -> tuple[LibraryInfo | None, Finding]:
    try:
        library = describe_library()
    except DeviceError as error:
        return None, _finding("kernels", "broken", error)
    if version not in (None, library.version):
        detail = f"{library_path()} is from ssmrt {library.version}"
        fix = "unset SSMRT_LIBRARY" if os.environ.get("SSMRT_LIBRARY") else _REINSTALL
        return library, Finding("kernels", "broken", detail, fix)
    built = "the CPU and CUDA" if library.cuda_built else "the CPU only"
    count = len(library.ops[devices.CPU_PROVIDER])
    return library, Finding("kernels", "ok", f"{count} ops for {built}, in {library_path()}")


def _cpu(library: LibraryInfo | None) -> Finding:
    cores = default_threads() or os.cpu_count()
    detail = f"{cores} logical cores, {available_memory() / 1e9:.1f} GB of memory free"
    if library is not None:
        cap = os.environ.get("SSMRT_SIMD")
        detail = f"SIMD level {library.simd}{f' (SSMRT_SIMD={cap})' if cap else ''}, {detail}"
    return Finding("cpu", "ok", detail)


def _onnxruntime() -> Finding:
    try:
        check_version()
    except DeviceError as error:
        return _finding("onnxruntime", "broken", error)
    if _installed_version("onnxruntime") and _installed_version("onnxruntime-gpu"):
        detail = f"{ort.__version__}, but onnxruntime and onnxruntime-gpu overwrite each other"
        return Finding("onnxruntime", "ok", detail, _ONE_ONNXRUNTIME)
    return Finding("onnxruntime", "ok", ort.__version__)


def _cuda(library: LibraryInfo | None) -> Iterator[Finding]:
    """The GPU and, only if there is one, each thing that running on it needs."""
    try:
        names = [cuda_driver.gpu_name(index) for index in range(cuda_driver.gpu_count())]
        if not names:
            raise DeviceError("the NVIDIA driver sees no GPU")
    except DeviceError as error:
        fix = "if there is an NVIDIA GPU, check nvidia-smi and CUDA_VISIBLE_DEVICES"
        yield Finding("gpu", "absent", str(error), fix)
        return
    yield Finding("gpu", "ok", ", ".join(f"cuda:{i} {name}" for i, name in enumerate(names)))
    if library is not None and not library.cuda_built:
        fix = f"put nvcc on the PATH, then {_REINSTALL}"
        yield Finding("cuda kernels", "absent", "ssmrt was built without them", fix)
    elif library is not None:
        yield _on_each_gpu("cuda kernels", probe_gpu, len(names))
    try:
        yield Finding("cuBLASLt", "ok", f"version {gpu_checks.load_cublaslt()}")
    except DeviceError as error:
        yield _finding("cuBLASLt", "absent", error)
    if devices.CUDA_PROVIDER not in ort.get_available_providers():
        detail = "this onnxruntime has none, so only language models can use the GPU"
        fix = _ONE_ONNXRUNTIME if platform.machine() != "aarch64" else "install a build with CUDA"
        yield Finding("cuda provider", "absent", detail, fix)
    elif missing := gpu_checks.preload_nvidia_libraries():
        detail = f"{', '.join(missing)} did not load"
        yield Finding("cuda provider", "absent", detail, "pip install 'ssmrt[cuda]'")
    else:
        yield _on_each_gpu("cuda provider", gpu_checks.require_cuda_provider, len(names))


def _on_each_gpu(subject: str, probe: Callable[[int], None], count: int) -> Finding:
    try:
        for index in range(count):
            probe(index)
    except DeviceError as error:
        return _finding(subject, "absent", error)
    return Finding(subject, "ok", "a kernel ran on each GPU")


def _extra(name: str, purpose: str, packages: tuple[str, ...]) -> Finding:
    versions = {package: _installed_version(package) for package in packages}
    if missing := [package for package, version in versions.items() if version is None]:
        detail = f"{purpose} needs {', '.join(missing)}"
        return Finding(f"{name} extra", "absent", detail, f"pip install 'ssmrt[{name}]'")
    return Finding(f"{name} extra", "ok", ", ".join(f"{p} {v}" for p, v in versions.items()))


def _installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _finding(subject: str, status: Status, error: DeviceError) -> Finding:
    cause, separator, fix = str(error).rpartition("; ")
    return Finding(subject, status, cause, fix) if separator else Finding(subject, status, fix)
