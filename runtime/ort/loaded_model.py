"""A model loaded into onnxruntime in this process."""

import contextlib
import ctypes
import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as ort_state

from ssmrt.runtime.cancellation import Cancellation
from ssmrt.runtime.errors import InferenceError, InputError, MemoryLimitError, SsmrtError, printable
from ssmrt.runtime.format.model_file import BFLOAT16, ONNX_TYPES, ModelFile
from ssmrt.runtime.format.signature import PackedLayout, check_packed
from ssmrt.runtime.host import release_free_memory
from ssmrt.runtime.native.cuda_driver import Gpu
from ssmrt.runtime.native.dlpack import GpuRunner, GpuTensor
from ssmrt.runtime.native.handles import Compiled, CompiledModule
from ssmrt.runtime.ort import arena, denormals, provider
from ssmrt.runtime.ort.errors import ORT_ERRORS, one_line
from ssmrt.runtime.ort.feeds import check_conditions, named_sizes
from ssmrt.runtime.ort.selection import open_model
from ssmrt.runtime.ort.session_factory import SessionSettings
from ssmrt.runtime.types.tensors import Array

# A graph that loaded and then fails for any other reason was given inputs that it cannot take.
_SYSTEM_FAILURES = (
    "allocate memory",
    "bad_alloc",
    "CUDA failure",
    "CUDA, ",
    "CUBLAS failure",
    "CUDNN fail",
)
# An exported graph checks a condition in a node that is named after it.
_GRAPHS_REFUSAL = re.compile(r"'The model needs (.*?)' Status")
_REGIONS_LIMIT = "more memory than max_run_bytes allows"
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
        max_run_bytes: int | None = None,
    ) -> None:
        self.file = file
        self.inputs, self.outputs = file.inputs, file.outputs
        self.layout = None if file.language is None else PackedLayout.of(file)
        self._max_run_bytes = max_run_bytes
        settings = SessionSettings(threads, record_placement, trace_folder, max_run_bytes)
        opened = open_model(file, device, settings)
        self._session: ort.InferenceSession | None = opened.session
        self.placement = opened.device
        self.digest = opened.digest
        """Identifies the graph and the weights that were loaded, whatever the files hold now."""
        self.native = opened.native
        """The C API's handle, if our provider compiled the graph."""
        self.threads = threads
        self.device = self.placement.name
        self.flushes_denormals = self.placement.flushes_denormals(file)
        self._output_types = {spec.name: spec.dtype for spec in file.outputs}
        self._has_bf16_ends = any(spec.dtype == BFLOAT16 for spec in file.inputs + file.outputs)
        target = self.placement.target
        if self.layout is not None and target is not None and target.place == provider.HOST:
            self._reveal_weights()

    def _reveal_weights(self) -> None:
        """Only a run, even a refused one, shows the provider where onnxruntime has the weights."""
        feeds = {
            spec.name: np.zeros(
                [s if isinstance(s, int) else 0 for s in spec.shape or ()], spec.dtype
            )
            for spec in self.inputs
        }
        with contextlib.suppress(*ORT_ERRORS):
            self.run_unchecked(feeds, ["logits"])

    @property
    def compiled(self) -> Compiled | CompiledModule | None:
        """What our own provider made of the graph."""
        return None if self.native is None else self.native.report()

    @property
    def runs_our_kernels(self) -> bool:
        return self.native is not None or (self.placement.our_kernels and self.file.uses_our_ops)

    @property
    def session(self) -> ort.InferenceSession:
        return self.require_open()

    def require_open(self) -> ort.InferenceSession:
        if (session := self._session) is None:
            raise SsmrtError("the model has been closed; open it again")
        return session

    def run(
        self,
        feeds: Mapping[str, Array],
        outputs: Sequence[str],
        cancellation: Cancellation | None = None,
    ) -> dict[str, Array]:
        self._check(feeds)
        return dict(zip(outputs, self.run_checked(feeds, outputs, cancellation), strict=True))

    def run_checked(
        self, feeds: Mapping[str, Array], outputs: Sequence[str], cancellation: Cancellation | None
    ) -> list[Array]:
        """For inputs of the same shapes as some that `run` has accepted."""
        run = self._run if self._max_run_bytes is None else self._run_within_limit
        try:
            if cancellation is None or not self.runs_our_kernels:
                return run(feeds, outputs, cancellation and cancellation.run_options)
            with cancellation.watched_by_kernels():
                return run(feeds, outputs, cancellation.run_options)
        except SsmrtError:
            raise
        except _RUN_ERRORS as error:
            raise _with_its_cause(error, cancellation) from None

    def _run_within_limit(
        self, feeds: Mapping[str, Array], outputs: Sequence[str], options: ort.RunOptions | None
    ) -> list[Array]:
        for _ in range(2):  # at first the arena may be full of free regions that are too small
            try:
                results = self._run(feeds, outputs, options)
            except ORT_ERRORS as error:
                if _REGIONS_LIMIT in str(error):
                    break
                if not arena.is_full(error):
                    raise
                self.release_memory()
            else:  # an output that stayed in the arena would keep its whole region there
                return [r.copy() if isinstance(r, np.ndarray) else r for r in results]
        most = self._max_run_bytes or 0
        limit = f"{most >> 20} MiB" if most >> 20 else f"{most} bytes"
        raise MemoryLimitError(
            f"these inputs need more than the {limit} that one run "
            "may take; split them, or raise the limit (--max-run-mib, or max_run_bytes)"
        )

    def release_memory(self) -> None:
        """Gives the host memory that earlier runs took back to the system."""
        feeds = {
            spec.name: np.zeros(
                [s if isinstance(s, int) else 1 for s in spec.shape or ()], spec.dtype
            )
            for spec in self.inputs
            if spec.dtype is not None
        }
        with contextlib.suppress(*ORT_ERRORS):  # the run stops before its first node
            self._run(feeds, [self.outputs[0].name], arena.shrinking_run())
        if self.native is not None:
            self.native.release_memory()
        release_free_memory()

    def run_on_gpu(
        self, feeds: Mapping[str, Array | GpuTensor], outputs: Sequence[str]
    ) -> dict[str, GpuTensor]:
        if self.layout is not None:  # a language model's indices are checked on the host
            self._gpu.wait()
            feeds = {
                name: feed.value.numpy()
                if isinstance(feed, GpuTensor) and not name.startswith("past.")
                else feed
                for name, feed in feeds.items()
            }
        self._check(cast(Mapping[str, Array], feeds))  # which reads no other values
        values = {
            n: v.value if isinstance(v, GpuTensor) else host_value(v) for n, v in feeds.items()
        }
        return self.run_checked_on_gpu({n: v._ortvalue for n, v in values.items()}, outputs)

    def run_checked_on_gpu(
        self, feeds: Mapping[str, ort_state.OrtValue], outputs: Sequence[str]
    ) -> dict[str, GpuTensor]:
        """For inputs like some that `run_on_gpu` has accepted."""
        if not self._has_regions:  # which wait for the default stream themselves
            self._gpu.wait()
        try:
            return self._gpu_runner.run(self.require_open(), feeds, outputs)
        except SsmrtError:
            raise
        except _RUN_ERRORS as error:
            raise _with_its_cause(error) from None

    @functools.cached_property
    def _has_regions(self) -> bool:
        return isinstance(self.compiled, CompiledModule)

    @functools.cached_property
    def _gpu(self) -> Gpu:
        return Gpu(self.placement.gpu)

    @functools.cached_property
    def _gpu_runner(self) -> GpuRunner:
        return GpuRunner(self.outputs, self.placement.gpu)

    def _check(self, feeds: Mapping[str, Array]) -> None:
        if self.layout is not None:
            check_packed(self.layout, feeds)
        elif self.file.uses_our_ops:  # other exporters reuse a name for unrelated dimensions
            named_sizes(self.inputs, feeds, must_agree=True)
        check_conditions(self.file.module.conditions, feeds)

    def run_unchecked(self, feeds: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
        """Raises onnxruntime's own errors."""
        return self._run(feeds, outputs, None)

    def _run(
        self, feeds: Mapping[str, Array], outputs: Sequence[str], options: ort.RunOptions | None
    ) -> list[Array]:
        with denormals.flushed(self.flushes_denormals):
            if not self._has_bf16_ends:
                # The public `run` only repeats our checks of the names, at 1 us for each input.
                return list(self.require_open()._sess.run(list(outputs), dict(feeds), options))
            values = {name: host_value(array) for name, array in feeds.items()}
            results = self.session.run_with_ort_values(list(outputs), values, options)
        return [
            _copy_bf16(result) if self._output_types[name] == BFLOAT16 else result.numpy().copy()
            for name, result in zip(outputs, results, strict=True)
        ]

    def single_threaded(self) -> "LoadedModel":
        """Another copy of the model, whose runs each stay on their caller's thread."""
        return LoadedModel(self.file, self.device, 1, max_run_bytes=self._max_run_bytes)

    def close(self) -> None:
        self._session = None


def _with_its_cause(error: Exception, cancellation: Cancellation | None = None) -> SsmrtError:
    if cancellation is not None and cancellation.is_cancelled:
        return InferenceError("the run was cancelled")
    if needs := _GRAPHS_REFUSAL.search(str(error)):
        return InputError(f"the model needs {printable(needs[1], most=600)}")
    reason = one_line(error)
    if isinstance(error, ort_state.EPFail | MemoryError) or any(
        sign in reason for sign in _SYSTEM_FAILURES
    ):
        return InferenceError(f"the model failed to run: {reason}")
    return InputError(f"the model cannot run on these inputs: {reason}")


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
