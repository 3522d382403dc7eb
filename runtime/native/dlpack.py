"""Tensors that stay on a GPU, shared with other libraries through DLPack."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnxruntime as ort

from ssmrt.runtime.errors import InputError
from ssmrt.runtime.format.model_file import ONNX_TYPES
from ssmrt.runtime.ort.errors import ORT_ERRORS, one_line
from ssmrt.runtime.ort.feeds import check_shape
from ssmrt.runtime.types.tensors import TensorSpec

_DLPACK_CUDA = 2
_DEFAULT_STREAM = 1
_SHARING_ERRORS: tuple[type[Exception], ...] = (*ORT_ERRORS, BufferError)


class GpuTensor:
    """Memory on a GPU. `torch.from_dlpack` and its like share it without a copy."""

    def __init__(self, value: ort.OrtValue, spec: TensorSpec) -> None:
        self.value = value
        self.shape: tuple[int, ...] = tuple(value.shape())
        self.dtype = spec.dtype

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
    try:
        is_bool = spec.dtype is not None and spec.dtype.kind == "b"
        capsule = tensor.__dlpack__(stream=_DEFAULT_STREAM)
        value = ort.OrtValue(ort.capi._pybind_state.OrtValue.from_dlpack(capsule, is_bool))
    except _SHARING_ERRORS as error:
        raise InputError(f"{owner} cannot be shared ({one_line(error)})") from None
    if spec.dtype is None or value.element_type() != ONNX_TYPES[spec.dtype]:
        raise InputError(f"{owner} is {value.data_type()} and the model takes {spec}; convert it")
    check_shape(spec, tuple(value.shape()))
    return GpuTensor(value, spec)


def run_bound(
    session: ort.InferenceSession,
    feeds: Mapping[str, ort.OrtValue],
    outputs: Sequence[TensorSpec],
    gpu: int,
) -> list[GpuTensor]:
    binding = session.io_binding()
    for name, value in feeds.items():
        binding.bind_ortvalue_input(name, value)
    for spec in outputs:
        binding.bind_output(spec.name, "cuda", gpu)
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
    return [GpuTensor(*pair) for pair in zip(binding.get_outputs(), outputs, strict=True)]
