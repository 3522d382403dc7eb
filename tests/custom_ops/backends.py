"""Every way to run an op, and the check that holds each of them to the reference.

`-k ssd_scan` selects an op, `-k "eager and avx2"` or `-k portable` a back end, and `-m cuda` the
GPU's. Outputs are written into NaN between guard bands, so a missed or a stray write shows.
"""

import ctypes
import functools
import json
import math
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from unittest import mock

import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch

from ssmrt.custom_ops.core import native
from ssmrt.runtime.native.library import describe_library, library_path
from tests.custom_ops.calls import BF16, FP16, FP32, TOLERANCES, mismatch
from tests.custom_ops.one_node import ELEMENT_TYPES, bare_model, fixed_axes, portable_model

_GUARD = 256  # elements on each side of a buffer


class Guarded:
    """A tensor with room around it, which must stay as it is."""

    def __init__(self, like, device, *, blank=False):
        self._mark = math.nan if like.is_floating_point() else 1
        size = like.numel() + 2 * _GUARD
        self._all = torch.full((size,), self._mark, dtype=like.dtype, device=device)
        self.tensor = self._all[_GUARD : size - _GUARD].view(like.shape)
        self.address = self._all[_GUARD:].data_ptr()
        if not blank:
            self.tensor.copy_(like)

    def result(self, name):
        bands = torch.cat([self._all[:_GUARD], self._all[-_GUARD:]])
        assert bands.isnan().all(), f"the kernel wrote outside {name}"
        return self.tensor.cpu()


def _place(tensor, device):
    return "cpu" if tensor.dtype == torch.int32 else device


def _output_buffers(call, device, in_place):
    kept = call.inputs if in_place else {}
    return {
        name: Guarded(kept.get(name, blank), device, blank=name not in kept)
        for name, blank in call.blank_outputs().items()
    }


def _spread(tensor, row_axes):
    """The same values as a view with NaN between the tokens, at an odd address."""
    tokens, row = tensor.shape[:-row_axes], math.prod(tensor.shape[-row_axes:])
    view = tensor.new_full((*tokens, row + 3), math.nan)[..., 1 : row + 1].view(tensor.shape)
    return view.copy_(tensor)


class Backend:
    def run(self, call, in_place=False):
        """The outputs by name, on the CPU."""
        with self.bound(call, in_place) as (launch, _, outputs):
            launch()
        return {name: output.result(name) for name, output in outputs.items()}


@dataclass(frozen=True)
class Eager(Backend):
    """The native kernels on torch tensors. Its in-place run also reads strided inputs."""

    name: str
    device: str = "cpu"
    simd: str | None = None
    dtypes = (FP32, FP16, BF16)

    def runs(self, call):
        """The results, in place and not, of every candidate kernel that takes the call."""
        with self.selected():
            library = native._library()
        library.ssmrt_end_kernel_log.restype = ctypes.c_char_p
        for in_place in (False, True):
            way = ", in place" if in_place else ""
            library.ssmrt_begin_kernel_log(0)
            try:
                results = self.run(call, in_place)
            finally:
                choices = json.loads(library.ssmrt_end_kernel_log())["choices"]
            chosen = [choice["kernel"] for choice in choices]
            yield "".join([way, *(f", {name}" for name in chosen)]), results
            offers = [offer for choice in choices for offer in choice["candidates"]]
            for name in [
                o["name"] for o in offers if "declined" not in o and o["name"] not in chosen
            ]:
                library.ssmrt_prefer_kernel(name.encode())
                try:
                    results = self.run(call, in_place)
                finally:
                    library.ssmrt_prefer_kernel(None)
                yield f"{way}, {name}", results

    @contextmanager
    def bound(self, call, in_place):
        """Gives a function that runs the op, the tensors that it reads, and its output buffers."""
        outputs = _output_buffers(call, self.device, in_place)
        inputs = {n: Guarded(x, _place(x, self.device)).tensor for n, x in call.inputs.items()}
        if in_place:
            rows = call.op.row_axes_in(inputs)
            inputs |= {name: _spread(inputs[name], axes) for name, axes in rows.items()}
            inputs |= {name: outputs[name].tensor for name in outputs.keys() & inputs.keys()}
        written, attributes = [output.tensor for output in outputs.values()], call.attributes
        with self.selected():
            yield lambda: call.op.run_into(written, **inputs, **attributes), inputs, outputs

    def selected(self):
        if self.simd is None:
            return nullcontext()
        library = _library_capped_at(self.simd)
        if library is None:
            pytest.skip(f"{self.simd} is not one of this CPU's lower SIMD levels")
        return mock.patch.object(native, "_library", lambda: library)


@functools.cache
def _library_capped_at(level):
    """A library picks its SIMD level once, so each level needs a copy of its own."""
    if describe_library().simd == level:
        return None
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copy(library_path(), f"{folder}/libssmrt_{level}.so")
        with mock.patch.dict(os.environ, SSMRT_LIBRARY=copy, SSMRT_SIMD=level):
            library = native._library.__wrapped__()
            return library if json.loads(library.ssmrt_describe())["simd"] == level else None


@dataclass(frozen=True)
class Onnxruntime(Backend):
    """A model of one node, on our kernels or, without the library, on the node's body."""

    name: str
    model: Callable
    device: str = "cpu"
    library: bool = True
    dtypes: tuple = (FP32, FP16, BF16)

    def runs(self, call):
        yield "", self.run(call)
        if call.inputs.keys() & call.output_names:
            yield ", in place", self.run(call, in_place=True)

    @contextmanager
    def bound(self, call, in_place):
        provider = "CUDAExecutionProvider" if self.device == "cuda" else "CPUExecutionProvider"
        if provider not in ort.get_available_providers():
            pytest.skip(f"this onnxruntime has no {provider}")
        session = _session(_serialized(self.model, call), provider, self.library)
        outputs = _output_buffers(call, self.device, in_place)
        inputs = {
            name: outputs[name]
            if in_place and name in outputs
            else Guarded(x, _place(x, self.device))
            for name, x in call.inputs.items()
            if fixed_axes(call, name) is not None
        }
        binding = session.io_binding()
        for name, buffer in inputs.items():
            binding.bind_input(name, *_location(buffer))
        for name, buffer in outputs.items():
            binding.bind_output(f"new_{name}", *_location(buffer))

        def launch():
            if self.device == "cuda":
                torch.cuda.synchronize()
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()

        yield launch, {name: buffer.tensor for name, buffer in inputs.items()}, outputs


def _location(buffer):
    x = buffer.tensor
    return x.device.type, 0, int(ELEMENT_TYPES[x.dtype]), list(x.shape), buffer.address


@functools.lru_cache(maxsize=1)
def _serialized(model, call):
    return ir.to_proto(model(call)).SerializeToString()


@functools.lru_cache(maxsize=4)
def _session(model, provider, library):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 3 if library else 1  # three divide few sizes evenly
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if library:
        options.register_custom_ops_library(library_path())
    settings = {}
    if provider == "CUDAExecutionProvider":
        settings["use_tf32"] = "0"
        # A body's index arithmetic runs on the CPU, but one of our nodes must not.
        options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(library)))
    return ort.InferenceSession(model, options, [(provider, settings)], enable_fallback=False)


EAGER_CPU, EAGER_CUDA = Eager("eager_cpu"), Eager("eager_cuda", device="cuda")
PORTABLE = Onnxruntime("portable", portable_model, library=False, dtypes=(FP32, FP16))
STANDARD = Onnxruntime(
    "standard",
    lambda call: portable_model(call, standard_only=True),
    library=False,
    dtypes=(FP32, FP16),
)
ORT_CPU = Onnxruntime("ort_cpu", bare_model)
ORT_CUDA = Onnxruntime("ort_cuda", bare_model, device="cuda")
LOWER_LEVELS = [Eager(f"eager_{level}", simd=level) for level in ("avx2", "scalar")]


def on(*backends):
    """Runs a test with each of `backends` as its argument `backend`."""
    marks = {"cpu": [], "cuda": [pytest.mark.cuda]}
    choices = [pytest.param(b, id=b.name, marks=marks[b.device]) for b in backends]
    return pytest.mark.parametrize("backend", choices)


EVERY_BACKEND = (EAGER_CPU, *LOWER_LEVELS, ORT_CPU, PORTABLE, EAGER_CUDA, ORT_CUDA)
on_every_backend = on(*EVERY_BACKEND)
on_each_implementation = on(EAGER_CPU, PORTABLE, EAGER_CUDA)
on_each_host = on(EAGER_CPU, ORT_CPU, EAGER_CUDA, ORT_CUDA)


def check(backend, call, dtypes=None, *, at_least=0):
    """Holds `backend` to the reference in each type, in place and not, and lists every failure.

    `at_least` widens the tolerances, where the definition or fp32 itself allows a larger error.
    """
    __tracebackhide__ = True
    problems = []
    for dtype in dtypes or backend.dtypes:
        rounded = call.to(dtype)
        type_name = str(dtype).removeprefix("torch.")
        try:
            for way, results in backend.runs(rounded):
                found = _problems(backend, rounded, results, at_least)
                problems += [f"{type_name}{way}: {problem}" for problem in found if problem]
        except Exception as error:
            error.add_note("\n  ".join([f"{backend.name}, {type_name}: {call}", *problems]))
            raise
    if problems:
        pytest.fail("\n  ".join([f"{backend.name}: {call}", *problems]), pytrace=False)


def _problems(backend, call, results, at_least):
    for name, got in results.items():
        # Tensor cores multiply in the activations' type, which limits an fp32 state too.
        dtype = call.dtype if backend.device == "cuda" and name != "sum" else got.dtype
        tolerance = max(at_least, TOLERANCES[dtype], TOLERANCES[got.dtype])
        yield mismatch(name, got, call.expected[name], tolerance)
        if "slots" in call.inputs and name in call.inputs:
            others = sorted(set(range(len(got))) - set(call.inputs["slots"].tolist()))
            yield mismatch(f"other slots of {name}", got[others], call.inputs[name][others], 0)
