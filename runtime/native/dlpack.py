"""Tensors that stay on a GPU, shared with other libraries through DLPack."""

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from ctypes import POINTER, c_int, c_void_p
from typing import Any

import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as ort_state

from ssmrt.runtime.errors import InputError
from ssmrt.runtime.format.model_file import ONNX_TYPES
from ssmrt.runtime.ort.errors import ORT_ERRORS, one_line
from ssmrt.runtime.ort.feeds import check_shape
from ssmrt.runtime.types.tensors import TensorSpec

_DLPACK_CUDA = 2
_DEFAULT_STREAM, _NO_WAIT = 1, -1
_NVIDIA = 0x10DE
_SHARING_ERRORS: tuple[type[Exception], ...] = (*ORT_ERRORS, BufferError)


class GpuTensor:
    """Memory on a GPU. `torch.from_dlpack` and its like share it without a copy."""

    def __init__(self, value: ort.OrtValue, spec: TensorSpec) -> None:
        self.value = value
        self.dtype = spec.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape())

    def __dlpack__(self, **_: object) -> Any:
        """A run is complete when it returns, so no stream has to wait."""
        return self.value.__dlpack__()

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, index = self.value.__dlpack_device__()
        return kind, index


def is_on_gpu(value: object) -> bool:
    locate = getattr(value, "__dlpack_device__", None)
    return locate is not None and locate()[0] == _DLPACK_CUDA


def share(spec: TensorSpec, tensor: Any, gpu: int) -> GpuTensor:
    """Another library's tensor as the input `spec`. The default stream waits for its producer."""
    owner = f"input '{spec.name}'"
    if (place := tensor.__dlpack_device__()[1]) != gpu:
        raise InputError(f"{owner} is on GPU {place} and the model on GPU {gpu}; move it")
    if not hasattr(ort.OrtValue, "from_dlpack"):
        raise InputError(f"onnxruntime {ort.__version__} cannot share GPU tensors; upgrade it")
    value = ort.OrtValue(borrow(spec, tensor, gpu))
    if spec.dtype is None or value.element_type() != ONNX_TYPES[spec.dtype]:
        raise InputError(f"{owner} is {value.data_type()} and the model takes {spec}; convert it")
    check_shape(spec, tuple(value.shape()))
    return GpuTensor(value, spec)


class _ExchangeApi(ctypes.Structure):
    """DLPackExchangeAPI, which a library offers from DLPack 1.3 on."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("unused", c_void_p * 5),
        ("current_work_stream", ctypes.PYFUNCTYPE(c_int, c_int, c_int, POINTER(c_void_p))),
    )


@functools.cache
def _stream_query(library: type) -> Callable[..., int] | None:
    capsule = getattr(library, "__dlpack_c_exchange_api__", None)
    if capsule is None:
        return None
    signature = ctypes.PYFUNCTYPE(POINTER(_ExchangeApi), ctypes.py_object, ctypes.c_char_p)
    api = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")
    return api.contents.current_work_stream if api.contents.major == 1 else None


def _works_on_default_stream(library: type, gpu: int) -> bool:
    query, stream = _stream_query(library), c_void_p()
    return query is not None and query(_DLPACK_CUDA, gpu, stream) == 0 and not stream.value


def borrow(spec: TensorSpec, tensor: Any, gpu: int) -> ort_state.OrtValue:
    """What `share` does, for a tensor that is like one that it has accepted."""
    if type(tensor) is GpuTensor:
        return tensor.value._ortvalue
    try:
        # PyTorch takes longer to find that it need not wait than a small model takes to run.
        is_ordered = _works_on_default_stream(type(tensor), gpu)
        capsule = tensor.__dlpack__(stream=_NO_WAIT if is_ordered else _DEFAULT_STREAM)
        return ort_state.OrtValue.from_dlpack(capsule, spec.dtype == bool)
    except _SHARING_ERRORS as error:
        raise InputError(f"input '{spec.name}' cannot be shared ({one_line(error)})") from None


def gpu_layout(inputs: Mapping[str, Any]) -> tuple[object, ...]:
    """All that the checks read of some GPU tensors. Empty if any does not say."""
    try:
        described = [(*x.shape, x.dtype, x.__dlpack_device__()) for x in inputs.values()]
        return (*inputs, *described)
    except (AttributeError, TypeError, ValueError):
        return ()


class GpuRunner:
    """Runs a session with its outputs on a GPU. The outputs are complete on return.

    It calls onnxruntime's extension directly: an IOBinding costs several times as much.
    """

    def __init__(self, outputs: Sequence[TensorSpec], gpu: int) -> None:
        kinds = ort_state.OrtDevice
        self._device = kinds(kinds.cuda(), kinds.default_memory(), _NVIDIA, gpu)
        self._options = ort.RunOptions()
        self._specs = {spec.name: spec for spec in outputs}

    def run(
        self,
        session: ort.InferenceSession,
        feeds: Mapping[str, ort_state.OrtValue],
        outputs: Sequence[str],
    ) -> dict[str, GpuTensor]:
        values, results = ort_state.OrtValueVector(), ort_state.OrtValueVector()
        for value in feeds.values():
            values.push_back(value)
        devices = [self._device] * len(outputs)
        session._sess.run_with_ortvaluevector(
            self._options, [*feeds], values, outputs, results, devices
        )
        return {
            name: GpuTensor(ort.OrtValue(results[at]), self._specs[name])
            for at, name in enumerate(outputs)
        }
