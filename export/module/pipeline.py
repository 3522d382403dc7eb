"""Exporting any PyTorch module."""

import os
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ssmrt.custom_ops.onnx import OPSET
from ssmrt.export.errors import ExportError
from ssmrt.export.io.saving import save
from ssmrt.export.io.staging import data_path, staged_file
from ssmrt.export.module.building import Plan, build, choose_passes
from ssmrt.export.module.dimensions import DynamicAxes, DynamicShapes, free_axes
from ssmrt.export.module.preparation import as_call, for_inference, on_cpu, unpack
from ssmrt.export.passes.inlining import inline_bodies
from ssmrt.export.quantization import Quantization, bits_of
from ssmrt.export.quantization.module import divergence, quantize_matrices
from ssmrt.export.report import Report
from ssmrt.export.tracing.translations import Translations
from ssmrt.export.verification.cases import Case
from ssmrt.export.verification.reference import refuse_randomness, run_pytorch
from ssmrt.export.verification.verdict import Verdict
from ssmrt.export.verification.verdict import verify as verify_file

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
    passes = choose_passes(optimize, depthwise, stream)
    bits = None if quantize is None else bits_of(quantize)
    if isinstance(model, torch.export.ExportedProgram):
        model, args, kwargs, dynamic_shapes = unpack(model)
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise ExportError(f"cannot export a {type(model).__name__}; give a plain nn.Module")
    call = as_call(model, args, kwargs)
    outputs = set(output_names or ())
    input_axes = {name: axes for name, axes in (dynamic_axes or {}).items() if name not in outputs}
    axes = free_axes(model, call, input_names or (), dynamic_shapes, input_axes)
    module, call = on_cpu(model), call.map(lambda tensor: tensor.detach().cpu())
    plan = Plan(
        call,
        axes,
        passes,
        opset,
        input_names or (),
        custom_translation_table or {},
        inline and not bits,
    )

    with staged_file(f) as path, for_inference(module):
        example = Case("the example", {}, call, run_pytorch(module, call)) if verify else None
        if example:
            refuse_randomness(module, call, example.expected)
        traced = build(module, plan, output_names or ())
        size = save(traced.model, path, external_data=external_data)
        verdict, cost = Verdict(), None
        if example:
            verdict = verify_file(module, example, traced, path, plan, tolerance, stream)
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
