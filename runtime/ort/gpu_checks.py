"""Whether a GPU can run a model, found out on opening it rather than in the first request.

Each check raises `DeviceError` with the cause and the fix.
"""

import contextlib
import ctypes
import functools
import importlib.util
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime as ort

from ssmrt.runtime.errors import DeviceError
from ssmrt.runtime.format.model_file import ONNX_TYPES
from ssmrt.runtime.format.protobuf import bytes_field, number_field
from ssmrt.runtime.native import cuda_driver
from ssmrt.runtime.native.library import probe_gpu
from ssmrt.runtime.ort.devices import CUDA_PROVIDER
from ssmrt.runtime.ort.errors import ORT_ERRORS, one_line

_CUBLASLT_VERSIONS = (13, 12)


def require_gpu(gpu: int, *, our_kernels: bool) -> None:
    """The GPU exists and, with `our_kernels`, one of them has just run on it."""
    try:
        count = cuda_driver.gpu_count()
    except DeviceError as error:
        raise DeviceError(f"{error}; fix that, or use device 'cpu'") from None
    if gpu >= count:
        raise DeviceError(
            f"this machine has {count} GPU(s), numbered from 0; choose another device"
        )
    if our_kernels:
        probe_gpu(gpu)


def load_cublaslt() -> int:
    """Loads the newest cuBLASLt that the driver can run, and returns its major version.

    Our library opens it by name, and pip puts it where the system's loader does not look.
    """
    driver = cuda_driver.cuda_version()
    for version in _CUBLASLT_VERSIONS:
        if version <= driver[0] and _load_cublaslt(version):
            return version
    if driver[0] >= _CUBLASLT_VERSIONS[0]:
        raise DeviceError(
            "compiled models need cuBLASLt, which is missing; pip install 'ssmrt[cuda]'"
        )
    raise DeviceError(
        f"the NVIDIA driver runs CUDA up to {driver[0]}.{driver[1]}, and no cuBLASLt that old is "
        "installed; pip install nvidia-cublas-cu12, or update the driver to 580 or later"
    )


def require_cuda_provider(gpu: int) -> None:
    """onnxruntime's CUDA provider opens on a card that it has no code for, so run one node."""
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        session = ort.InferenceSession(
            _one_relu(), options, [cuda_provider(gpu)], enable_fallback=False
        )
        session.run(None, {"x": np.ones(4, np.float32)})
    except ORT_ERRORS as error:
        cause = one_line(error)
    else:
        if CUDA_PROVIDER in session.get_providers():
            return
        cause = "it did not start"
    major, minor = cuda_driver.cuda_version()
    raise DeviceError(
        f"{CUDA_PROVIDER} does not run on {cuda_driver.gpu_name(gpu)}, whose driver has CUDA "
        f"{major}.{minor} ({cause}); install an onnxruntime-gpu that is built for both"
    )


def cuda_provider(gpu: int) -> tuple[str, dict[str, str]]:
    # Naming a GPU makes some versions print a needless warning, so the default one goes unnamed.
    return CUDA_PROVIDER, {"use_tf32": "0"} | ({"device_id": str(gpu)} if gpu else {})


@functools.cache
def preload_nvidia_libraries() -> tuple[str, ...]:
    """Loads those that the CUDA provider needs from pip's nvidia/, and returns the missing."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        ort.preload_dlls()
    return tuple(re.findall(r"Failed to load (\S+?):? ", printed.getvalue()))


def _load_cublaslt(version: int) -> bool:
    name = f"cublasLt64_{version}.dll" if os.name == "nt" else f"libcublasLt.so.{version}"
    for candidate in (*_installed_by_pip(name), name):
        with contextlib.suppress(OSError):
            return bool(ctypes.CDLL(candidate))
    return False


def _installed_by_pip(name: str) -> Iterator[str]:
    package = importlib.util.find_spec("nvidia")
    for folder in (package and package.submodule_search_locations) or ():
        for pattern in (f"*/lib/{name}", f"*/bin/**/{name}"):
            yield from map(str, Path(folder).glob(pattern))


def _one_relu() -> bytes:
    """The ONNX model y = Relu(x), written with the field numbers of onnx.proto."""
    floats = bytes_field(2, bytes_field(1, number_field(1, ONNX_TYPES[np.dtype(np.float32)])))
    node = bytes_field(1, b"x") + bytes_field(2, b"y") + bytes_field(4, b"Relu")
    graph = bytes_field(1, node) + bytes_field(2, b"probe")
    graph += bytes_field(11, bytes_field(1, b"x") + floats)
    graph += bytes_field(12, bytes_field(1, b"y") + floats)
    return number_field(1, 10) + bytes_field(7, graph) + bytes_field(8, number_field(2, 18))
