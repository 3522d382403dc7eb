"""A model loaded into onnxruntime in this process."""

import ctypes
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as ort_state

from ssmrt.runtime import denormals, provider
from ssmrt.runtime.devices import ORT_ERRORS, one_line, open_model
from ssmrt.runtime.errors import InferenceError, InputError, SsmrtError
from ssmrt.runtime.feeds import named_sizes
from ssmrt.runtime.model_file import BFLOAT16, ONNX_TYPES, ModelFile
from ssmrt.runtime.packed import PackedLayout, check_packed
from ssmrt.runtime.tensors import Array

# A graph that loaded and then fails for any other reason was given inputs that it cannot take.
_SYSTEM_FAILURES = (
    "allocate memory",
    "bad_alloc",
    "CUDA failure",
    "CUDA, ",
    "CUBLAS failure",
    "CUDNN fail",
)
_RUN_ERRORS: tuple[type[Exception], ...] = (*ORT_ERRORS, ValueError, TypeError)


class LoadedModel:
    """The local `SessionBackend`, and the weights that a `Generator` runs on."""

    def __init__(
        self,
        file: ModelFile,
        device: str,
        threads: int | None,
        *,
        record_placement: bool = False,
        trace_folder: Path | None = None,
    ) -> None:
        self.file = file
        self.inputs, self.outputs = file.inputs, file.outputs
        self.layout = None if file.language is None else PackedLayout.of(file)
        self._session, self.placement = open_model(
            file, device, threads, record_placement=record_placement, trace_folder=trace_folder
        )
        self.compiled = provider.last_compiled() if self.placement.target else None
        """What our own provider made of the graph."""
        self.device = self.placement.name
        self.flushes_denormals = self.placement.flushes_denormals(file)
        self._output_types = {spec.name: spec.dtype for spec in file.outputs}
        self._has_bf16_ends = any(spec.dtype == BFLOAT16 for spec in file.inputs + file.outputs)

    @property
    def runs_our_kernels(self) -> bool:
        return self.placement.our_kernels and self.file.uses_our_ops

    @property
    def session(self) -> ort.InferenceSession:
        if (session := self._session) is None:
            raise SsmrtError("the model has been closed; open it again")
        return session

    def run(self, feeds: Mapping[str, Array], outputs: Sequence[str]) -> dict[str, Array]:
        if self.layout is not None:
            check_packed(self.layout, feeds)
        elif self.file.uses_our_ops:  # other exporters reuse a name for unrelated dimensions
            named_sizes(self.inputs, feeds, must_agree=True)
        try:
            return dict(zip(outputs, self.run_unchecked(feeds, outputs), strict=True))
        except _RUN_ERRORS as error:
            reason = one_line(error)
            if isinstance(error, ort_state.EPFail | MemoryError) or any(
                sign in reason for sign in _SYSTEM_FAILURES
            ):
                raise InferenceError(f"the model failed to run: {reason}") from None
            raise InputError(f"the model cannot run on these inputs: {reason}") from None

    def run_unchecked(self, feeds: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
        """Raises onnxruntime's own errors."""
        with denormals.flushed(self.flushes_denormals):
            if not self._has_bf16_ends:
                return list(self.session.run(list(outputs), dict(feeds)))
            values = {name: host_value(array) for name, array in feeds.items()}
            results = self.session.run_with_ort_values(list(outputs), values)
        return [
            _copy_bf16(result) if self._output_types[name] == BFLOAT16 else result.numpy().copy()
            for name, result in zip(outputs, results, strict=True)
        ]

    def close(self) -> None:
        self._session = None


def host_value(array: Array) -> ort.OrtValue:
    """An OrtValue over the memory of a contiguous array."""
    if array.dtype == BFLOAT16:
        bits = array.view(np.uint16)
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, ONNX_TYPES[BFLOAT16])
    return ort.OrtValue.ortvalue_from_numpy(array)


def _copy_bf16(value: ort.OrtValue) -> Array:
    array = np.empty(value.shape(), BFLOAT16)
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array
