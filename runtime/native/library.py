"""Finding and loading the native library, and asking it what it holds."""

import ctypes
import functools
import json
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from ssmrt.runtime.errors import DeviceError
from ssmrt.runtime.native.binding import declare_functions

_FILE_NAME = {"win32": "ssmrt.dll", "darwin": "libssmrt.dylib"}.get(sys.platform, "libssmrt.so")


@dataclass(frozen=True)
class LibraryInfo:
    """What the native library was built with, and what it found on this machine."""

    version: str
    simd: str
    cuda_built: bool
    gpu_count: int
    ops: Mapping[str, tuple[str, ...]]
    """The ops that have a kernel, by execution provider."""


def library_path() -> str:
    """The native library, for `SessionOptions.register_custom_ops_library`.

    The environment variable SSMRT_LIBRARY selects another build.
    """
    if override := os.environ.get("SSMRT_LIBRARY"):
        if not Path(override).is_file():
            raise DeviceError(f"SSMRT_LIBRARY names {override!r}, which is not a file; unset it")
        return str(Path(override).resolve())
    installed = resources.files("ssmrt") / "lib" / _FILE_NAME
    if not installed.is_file():
        raise DeviceError(
            f"{_FILE_NAME} is missing from this install; reinstall ssmrt, or use device 'portable'"
        )
    return str(installed)


def include_path() -> str:
    """The folder that holds ssmrt/ssmrt.h and ssmrt/ssmrt.hpp, for a compiler's -I."""
    return str(Path(str(resources.files("ssmrt") / "include" / "ssmrt" / "ssmrt.h")).parents[1])


def cmake_prefix_path() -> str:
    """The folder to add to CMAKE_PREFIX_PATH, for find_package(ssmrt)."""
    return str(Path(include_path()).parent)


def native_library() -> ctypes.CDLL:
    """The library's C interface. It shares its state with the copy that onnxruntime loads."""
    return _load(os.environ.get("SSMRT_LIBRARY"))


@functools.cache
def _load(_override: str | None) -> ctypes.CDLL:
    """Every run comes here, and finding the file takes longer than a small model does."""
    path = library_path()
    try:
        library = ctypes.CDLL(path)
        declare_functions(library)
    except (OSError, AttributeError) as error:
        raise DeviceError(
            f"the native library does not load ({error}); reinstall ssmrt, or use device 'portable'"
        ) from None
    return library


def last_error() -> str:
    """Why this thread's last failed call into the library failed."""
    return " ".join(native_library().ssmrt_last_error().decode(errors="replace").split())


def probe_gpu(index: int) -> None:
    """Runs one of our kernels on that GPU. The error names the cause and the fix."""
    if native_library().ssmrt_probe_gpu(index):
        raise DeviceError(last_error())


def describe_library() -> LibraryInfo:
    """Loads the native library and returns its own account of itself."""
    found = json.loads(native_library().ssmrt_describe())
    return LibraryInfo(
        version=found["version"],
        simd=found["simd"],
        cuda_built=found["cuda_built"],
        gpu_count=found["gpu_count"],
        ops={provider: tuple(ops) for provider, ops in found["ops"].items()},
    )
