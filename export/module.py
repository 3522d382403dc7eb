"""Exporting any PyTorch module."""

import copy
import io
import os
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ssmrt.custom_ops.onnx import OPSET, attach_bodies
from ssmrt.export.call import Call
from ssmrt.export.dimensions import DynamicAxes, DynamicShapes, free_axes
from ssmrt.export.errors import ExportError
from ssmrt.export.passes.activation_fusion import fuse_activations
from ssmrt.export.passes.causal_convs import generalise_causal_convs, specialise_causal_convs
from ssmrt.export.passes.depthwise_fusion import fuse_depthwise
from ssmrt.export.passes.flip_removal import remove_flips
from ssmrt.export.passes.inlining import inline_bodies
from ssmrt.export.passes.norm_fusion import fuse_norms
from ssmrt.export.passes.scan_fusion import fuse_into_scans
from ssmrt.export.passes.slice_removal import remove_slices
from ssmrt.export.passes.state_exposure import expose_state
from ssmrt.export.passes.transpose_removal import remove_transposes
from ssmrt.export.quantization import Quantization, bits_of
from ssmrt.export.quantizing import divergence, quantize_matrices
from ssmrt.export.report import Report
from ssmrt.export.saving import save
from ssmrt.export.staging import data_path, staged_file
from ssmrt.export.stand_ins import rebound
from ssmrt.export.substitutes import Patch, patched, substituted
from ssmrt.export.tracing import Pass, Traced, trace_call
from ssmrt.export.translations import Translations
from ssmrt.export.verification.cases import Case
from ssmrt.export.verification.reference import refuse_randomness, run_pytorch
from ssmrt.export.verification.verdict import Verdict
from ssmrt.export.verification.verdict import verify as verify_file
from ssmrt.runtime.metadata import write_metadata

_OLDEST_OPSET = 18
# The rest of torch.onnx.export's keywords, each with the value that describes what happens here.
_FIXED_OPTIONS: dict[str, object] = {
    "artifacts_dir": ".",
    "autograd_inlining": True,
    "custom_opsets": None,
    "do_constant_folding": True,
    "dump_exported_program": False,
    "dynamo": True,
    "export_modules_as_functions": False,
    "export_params": True,
    "fallback": False,
    "keep_initializers_as_inputs": False,
    "operator_export_type": torch.onnx.OperatorExportTypes.ONNX,
    "profile": False,
    "report": False,
    "training": torch.onnx.TrainingMode.EVAL,
}


def export(
    model: nn.Module | torch.export.ExportedProgram,
    args: Sequence[Any] | Tensor = (),
    f: str | os.PathLike[str] | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_shapes: DynamicShapes | None = None,
    dynamic_axes: DynamicAxes | None = None,
    opset_version: int | None = None,
    external_data: bool | None = None,
    custom_translation_table: Translations | None = None,
    optimize: bool = True,
    verbose: bool | None = None,
    verify: bool = True,
    tolerance: float | None = None,
    stream: bool = False,
    inline: bool = False,
    depthwise: Literal["auto", "always", "never"] = "auto",
    quantize: Quantization | None = None,
    **torch_options: object,
) -> Report:
    """Write `model`, in eval mode, to the ONNX file `f`, and prove the file against PyTorch.

    The arguments up to `verbose` are torch.onnx.export's. Weights go to `<f>.data` if they are
    large or `external_data` is true. On an `ExportError`, an earlier file at `f` is untouched.

    Args:
        verify: Compare the file with PyTorch on fresh inputs and other sizes.
        tolerance: The relative L2 error to accept: 1e-4 for fp32, 1e-2 for fp16 and 3e-2 for bf16
            by default, or more for a model that is seen to magnify its own rounding.
        stream: Make the state of scans and causal convolutions inputs and outputs of the file,
            for `Session.stream()`.
        inline: Write only standard ops, for tools that know no ONNX functions.
        depthwise: Which depthwise convolutions become `DepthwiseConv`. "auto" leaves those that
            onnxruntime runs faster on a CPU.
        quantize: Store the large matrices as "int8" or "int4", after the check.
    """
    started = time.perf_counter()
    if not isinstance(f, str | os.PathLike):
        raise ExportError("export needs the path of the file to write as its third argument")
    opset = max(opset_version or OPSET, _OLDEST_OPSET)
    notes = _unheeded(torch_options, opset_version)
    passes = _passes(optimize, depthwise, stream)
    bits = None if quantize is None else bits_of(quantize)
    if isinstance(model, torch.export.ExportedProgram):
        model, args, kwargs, dynamic_shapes = _unpack(model)
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise ExportError(f"cannot export a {type(model).__name__}; give a plain nn.Module")
    call = as_call(args, kwargs)
    outputs = set(output_names or ())
    input_axes = {name: axes for name, axes in (dynamic_axes or {}).items() if name not in outputs}
    axes = free_axes(model, call, input_names or (), dynamic_shapes, input_axes)
    module, call = _on_cpu(model), call.map(lambda tensor: tensor.detach().cpu())

    def build(root: nn.Module, output_names: Sequence[str] = ()) -> Traced:
        # PyTorch prints a partial graph when a trace fails.
        with substituted(root), redirect_stderr(io.StringIO()):
            traced = trace_call(
                root,
                call,
                axes,
                input_names or (),
                output_names,
                passes=passes,
                custom_translations=custom_translation_table,
                opset=opset,
            )
        attach_bodies(traced.model)
        if inline and not bits:
            inline_bodies(traced.model)
        traced.model.metadata_props.update(write_metadata())
        return traced

    with staged_file(f) as path, _for_inference(module):
        example = Case("the example", {}, call, run_pytorch(module, call)) if verify else None
        if example:
            refuse_randomness(module, call, example.expected)
        traced = build(module, output_names or ())
        size = save(traced.model, path, external_data=external_data)
        verdict, cost = Verdict(), None
        if example:
            verdict = verify_file(
                module,
                example,
                traced,
                path,
                build=lambda root: build(root).model,
                tolerance=tolerance,
                stream=stream,
            )
        if bits:
            quantize_matrices(traced.model, bits)
            if inline:
                inline_bodies(traced.model)
            data_path(path).unlink(missing_ok=True)
            full_size, size = size, save(traced.model, path, external_data=external_data)
            notes.append(f"{quantize} makes it {size / full_size:.0%} of the size")
            if example:
                cost = divergence(traced.model, path, example)
                notes[-1] += f" and moves the outputs by {cost:.1e}; the error above is that before"

    report = replace(
        Report.of(traced.model, f, size),
        error=verdict.error,
        checked=verdict.checked,
        divergence=cost,
        notes=(*notes, *verdict.notes),
        seconds=time.perf_counter() - started,
    )
    if verbose:
        print(report)
    return report


def _passes(optimize: bool, depthwise: str, stream: bool) -> list[Pass]:
    if depthwise not in ("auto", "always", "never"):
        raise ExportError(f"depthwise is {depthwise!r}; use 'auto', 'always' or 'never'")
    passes: list[Pass] = [remove_slices]
    if optimize:
        if depthwise != "never":
            passes += [partial(fuse_depthwise, everywhere=depthwise == "always")]
        passes += [fuse_norms, generalise_causal_convs, remove_transposes, remove_flips]
        # Activations and gates that a transpose kept apart from their op are beside it now.
        passes += [fuse_activations, fuse_into_scans, specialise_causal_convs]
    return [*passes, expose_state] if stream else passes


def _unheeded(options: Mapping[str, object], opset_version: int | None) -> list[str]:
    notes = []
    for name, value in options.items():
        if name not in _FIXED_OPTIONS:
            raise TypeError(f"export() got an unexpected keyword argument {name!r}")
        if value != _FIXED_OPTIONS[name]:
            notes.append(f"{name}={value!r} has no effect: export acts as {_FIXED_OPTIONS[name]!r}")
    if opset_version is not None and opset_version < _OLDEST_OPSET:
        notes.append(
            f"the file has opset {_OLDEST_OPSET}, the oldest possible, not {opset_version}"
        )
    for note in notes:
        warnings.warn(note, stacklevel=3)
    return notes


def as_call(args: Sequence[Any] | Tensor, kwargs: Mapping[str, Any] | None) -> Call:
    """Read example arguments as torch.onnx.export does."""
    positional = tuple(args) if isinstance(args, tuple | list) else (args,)
    if not kwargs and positional and isinstance(positional[-1], dict):  # torch.onnx's convention
        return Call(positional[:-1], positional[-1])
    return Call(positional, kwargs or {})


def _unpack(
    program: torch.export.ExportedProgram,
) -> tuple[nn.Module, tuple[Any, ...], dict[str, Any], DynamicShapes]:
    """A captured program brings its own example and free sizes."""
    args, kwargs = program.example_inputs
    nodes = program.graph.find_nodes(op="placeholder")
    traced = [
        node.meta["val"] for node in nodes if node.name in program.graph_signature.user_inputs
    ]
    shapes = torch.export.ShapesCollection()
    for tensor, fake in zip(Call(args, kwargs).tensors, Call(tuple(traced)).tensors, strict=True):
        free = [axis for axis, size in enumerate(fake.shape) if not isinstance(size, int)]
        shapes[tensor] = dict.fromkeys(free, torch.export.Dim.AUTO)
    return program.module(check_guards=False), args, kwargs, shapes


def _on_cpu(module: nn.Module) -> nn.Module:
    devices = {tensor.device.type for tensor in chain(module.parameters(), module.buffers())}
    if "meta" in devices:
        raise ExportError("the model has weights on the meta device; load them first")
    return module if devices <= {"cpu"} else copy.deepcopy(module).cpu()


@contextmanager
def _for_inference(module: nn.Module) -> Iterator[None]:
    """The model as both PyTorch and the tracer are to see it. Afterwards it is as it was."""
    parts = list(module.modules())
    configs = [vars(part)["config"] for part in parts if "config" in vars(part)]
    patches = [Patch(part, "training", part.training) for part in parts]
    # transformers returns a cache object by default, which no graph can.
    patches += [Patch(c, "use_cache", False) for c in configs if getattr(c, "use_cache", 0) is True]
    with patched(patches), rebound(module), ExitStack() as stack:
        if any(part.training for part in parts):
            with suppress(NotImplementedError):  # a captured program's mode is fixed
                module.eval()
        # The fused path of nn.TransformerEncoder zeroes padded positions, and cannot be traced.
        stack.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        yield
