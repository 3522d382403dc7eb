"""Exporting any PyTorch module."""

import os
import time
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import onnx_ir as ir
import torch
from torch import Tensor, nn

from ssmrt.custom_ops.onnx import OPSET
from ssmrt.export.errors import ExportError, own_faults
from ssmrt.export.io.saving import save
from ssmrt.export.io.staging import data_path, staged_file
from ssmrt.export.module.building import build, choose_passes, enforce
from ssmrt.export.module.checking import write_checked
from ssmrt.export.module.plan import Plan
from ssmrt.export.module.preparation import as_call, for_inference, on_cpu, unpack
from ssmrt.export.module.snapshot import Snapshot
from ssmrt.export.passes.inlining import inline_bodies
from ssmrt.export.quantization import Quantization, bits_of
from ssmrt.export.quantization.module import divergence, quantize_weights
from ssmrt.export.report import Report
from ssmrt.export.sizes.dimensions import DynamicAxes, DynamicShapes, free_axes
from ssmrt.export.tracing.translations import Translations
from ssmrt.export.verification.settling import without_a_check
from ssmrt.export.verification.verdict import Verdict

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
            by default, or more for a model that is seen to magnify its own rounding. A quantised
            file may be off by 0.1 in int8 and 0.3 in int4, or by `tolerance` if that is more.
        stream: Write a file that takes the signal in pieces, for `Session.stream()`. Its state
            is among its inputs and outputs.
        inline: Write only standard ops, for tools that know no ONNX functions.
        depthwise: Which depthwise convolutions become `DepthwiseConv`. "auto" leaves those that
            onnxruntime runs faster on a CPU.
        quantize: Store the large weights as "int8" or "int4", after the check.
    """
    started = time.perf_counter()
    if not isinstance(f, str | os.PathLike):
        raise ExportError("export needs the path of the file to write as its third argument")
    notes = _unheeded(torch_options, opset_version)
    passes = choose_passes(optimize, depthwise)
    bits = None if quantize is None else bits_of(quantize)
    if isinstance(model, torch.export.ExportedProgram):
        model, args, kwargs, dynamic_shapes = unpack(model)
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise ExportError(f"cannot export a {type(model).__name__}; give a plain nn.Module")

    with own_faults():
        call = as_call(model, args, kwargs)
        outputs = set(output_names or ())
        input_axes = {n: axes for n, axes in (dynamic_axes or {}).items() if n not in outputs}
        plan = Plan(
            call=call.map(lambda tensor: tensor.detach().cpu()),
            axes=free_axes(model, call, input_names or (), dynamic_shapes, input_axes),
            passes=passes,
            opset=max(opset_version or OPSET, _OLDEST_OPSET),
            input_names=input_names or (),
            output_names=output_names or (),
            translations=custom_translation_table or {},
            stream=stream,
            inline=inline and not bits,
        )
        module = on_cpu(model)
        with staged_file(f) as path, for_inference(module), Snapshot(module) as before:

            def write(model: ir.Model) -> int:
                data_path(path).unlink(missing_ok=True)
                return save(model, path, external_data=external_data)

            if verify:
                built, size, verdict = write_checked(module, plan, before, write, path, tolerance)
            else:
                built = build(module, plan)
                built = enforce(built, without_a_check(built.rules))
                size, verdict = write(built.model), Verdict(built.rules)
            cost = None
            if bits:
                quantize_weights(built.model, bits)
                if inline:
                    inline_bodies(built.model)
                full_size, size = size, write(built.model)
                notes.append(f"{quantize} makes it {size / full_size:.0%} of the size")
                if verify:
                    cost = divergence(built.model, path, verdict.cases, bits, tolerance)
                    notes[-1] += (
                        f" and moves the outputs by {cost:.1e}; the error above is that before"
                    )

    report = replace(
        Report.of(built.model, f, size),
        error=verdict.error,
        checked=verdict.checked,
        divergence=cost,
        conditions=(
            *map(str, built.metadata.conditions),
            *(f"{condition} of the whole signal" for condition in built.whole_conditions),
        ),
        latency=built.metadata.latency,
        independent_rows=built.metadata.independent_rows,
        notes=(*notes, *built.notes, *verdict.notes),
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
