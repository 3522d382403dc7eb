"""Calls into libssmrt's C interface (csrc/capi/internal.h) on torch tensors."""

import ctypes
import functools
import json
import os
import sys
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# ONNX's numbers for the element types.
_ELEMENT_TYPES = {
    torch.float32: 1,
    torch.uint8: 2,
    torch.int32: 6,
    torch.int64: 7,
    torch.bool: 9,
    torch.float16: 10,
    torch.float64: 11,
    torch.bfloat16: 16,
}
_KERNEL_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.uint8)
_STATUS_ERRORS = {1: ValueError, 2: RuntimeError}
_Allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("element_type", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("row_stride", ctypes.c_int64),
    )


class _Attribute(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("text", ctypes.c_char_p),
        ("integers", ctypes.POINTER(ctypes.c_int64)),
        ("count", ctypes.c_int64),
        ("real", ctypes.c_float),
    )


class _Call(ctypes.Structure):
    _fields_ = (
        ("op_type", ctypes.c_char_p),
        ("inputs", ctypes.POINTER(_Tensor)),
        ("outputs", ctypes.POINTER(_Tensor)),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("input_count", ctypes.c_int32),
        ("output_count", ctypes.c_int32),
        ("attribute_count", ctypes.c_int32),
        ("threads", ctypes.c_int32),
        ("cuda_device", ctypes.c_int32),
        ("cuda_stream", ctypes.c_void_p),
        ("allocate_scratch", _Allocate),
        ("run_team", ctypes.c_void_p),
    )


class Ring(ctypes.Structure):
    """`SsmrtRing`: memory and cursors with which an op runs as it does in a context's step."""

    _fields_ = (
        ("memory", ctypes.c_void_p),
        ("bytes", ctypes.c_int64),
        ("cursors", ctypes.c_void_p),
        ("max_length", ctypes.c_int32),
    )


class _Scratch:
    """Scratch memory from torch's allocator, which counts it and gets it back after the call."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tensors: list[Tensor] = []
        self.failure: RuntimeError | None = None

    def allocate(self, size: int) -> int | None:
        try:
            self._tensors.append(torch.empty(max(size, 1), dtype=torch.uint8, device=self._device))
        except RuntimeError as error:  # it cannot pass through the library
            self._tensors.clear()
            self.failure = error
            return None
        return self._tensors[-1].data_ptr()


@functools.cache
def _library() -> ctypes.CDLL:
    """The file that `ssmrt.runtime.library_path` names; neither package may import the other."""
    name = {"win32": "ssmrt.dll", "darwin": "libssmrt.dylib"}.get(sys.platform, "libssmrt.so")
    installed = resources.files("ssmrt") / "lib" / name
    path = Path(os.environ.get("SSMRT_LIBRARY") or str(installed))
    library = ctypes.CDLL(str(path.resolve()))
    library.ssmrt_describe.restype = ctypes.c_char_p
    library.ssmrt_last_error.restype = ctypes.c_char_p
    return library


@functools.cache
def _built_with_cuda() -> bool:
    return bool(json.loads(_library().ssmrt_describe())["cuda_built"])


@functools.cache
def _torchs_team() -> int | None:
    """The way into torch's OpenMP threads. They spin after each op, and would slow any others."""
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return None if entry is None else ctypes.cast(entry, ctypes.c_void_p).value


def has_kernels_for(first_input: Tensor) -> bool:
    if first_input.dtype not in _KERNEL_TYPES:
        return False
    return first_input.is_cpu or (first_input.is_cuda and _built_with_cuda())


def run(
    op_type: str,
    inputs: Sequence[tuple[Tensor | None, int]],
    attributes: Mapping[str, Any],
    outputs: Sequence[Tensor],
    *,
    borrows: bool = False,
    ring: Ring | None = None,
) -> None:
    """Run one op on torch's current stream. Each input comes with its number of row axes.

    An op that `borrows` takes its scratch memory on a GPU from torch.
    """
    device = outputs[0].device
    if any(output.device != device or not output.is_contiguous() for output in outputs):
        raise ValueError(f"{op_type}: the outputs must be contiguous and on one device")
    readable = [_readable(op_type, tensor, row_axes, device) for tensor, row_axes in inputs]
    given = [_attribute(name, value) for name, value in attributes.items() if value is not None]
    on_gpu = device.type == "cuda"
    scratch = _Scratch(device)
    call = _Call(
        op_type.encode(),
        (_Tensor * len(inputs))(*(_describe(*pair) for pair in readable)),
        (_Tensor * len(outputs))(*(_describe(output, 0) for output in outputs)),
        (_Attribute * len(given))(*given),
        len(inputs),
        len(outputs),
        len(given),
        torch.get_num_threads(),
        device.index if on_gpu else -1,
        torch.cuda.current_stream(device).cuda_stream if on_gpu else None,
        _Allocate(scratch.allocate) if on_gpu and borrows else _Allocate(),
        _torchs_team(),
    )
    if status := _library().ssmrt_run_on_ring(ctypes.byref(call), ring and ctypes.byref(ring)):
        message = _library().ssmrt_last_error().decode(errors="replace")
        raise scratch.failure or _STATUS_ERRORS[status](message)


def _readable(
    op_type: str, tensor: Tensor | None, row_axes: int, device: torch.device
) -> tuple[Tensor | None, int]:
    """The tensor as a kernel can read it, and its stride between tokens (0 when contiguous)."""
    if tensor is None:
        return None, 0
    if tensor.dtype == torch.int32:  # indices are checked on the host
        return tensor.cpu().contiguous(), 0
    if tensor.device != device:
        raise ValueError(f"{op_type}: the inputs are on both {device} and {tensor.device}")
    if tensor.is_contiguous():
        return tensor, 0
    if 0 < row_axes < tensor.dim():
        rows = tensor.flatten(0, -row_axes - 1)
        if rows[0].is_contiguous() and rows.stride(0) >= rows[0].numel():
            return rows.view(tensor.shape), rows.stride(0)
    return tensor.contiguous(), 0


def _describe(tensor: Tensor | None, row_stride: int) -> _Tensor:
    if tensor is None:
        return _Tensor()
    shape = (ctypes.c_int64 * tensor.dim())(*tensor.shape)
    element_type = _ELEMENT_TYPES.get(tensor.dtype, -1)
    return _Tensor(tensor.data_ptr(), element_type, tensor.dim(), shape, row_stride)


def _attribute(name: str, value: str | float | Sequence[int]) -> _Attribute:
    if isinstance(value, str):
        return _Attribute(name.encode(), text=value.encode())
    if isinstance(value, float):
        return _Attribute(name.encode(), real=value)
    values = [value] if isinstance(value, int) else value
    integers = (ctypes.c_int64 * len(values))(*values)
    return _Attribute(name.encode(), integers=integers, count=len(values))
