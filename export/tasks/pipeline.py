"""Exporting a transformers or timm checkpoint: as a module first, and then with its task."""

import gc
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from ssmrt.export.checkpoint.faults import Progress
from ssmrt.export.checkpoint.tokenizer import ExportedTokenizer
from ssmrt.export.errors import ExportError, InternalError
from ssmrt.export.io.saving import save
from ssmrt.export.io.staging import data_path, staged_folder
from ssmrt.export.module.call import Call
from ssmrt.export.module.eager import run_pytorch
from ssmrt.export.module.pipeline import export
from ssmrt.export.module.preparation import for_inference
from ssmrt.export.quantization import Quantization
from ssmrt.export.report import Report
from ssmrt.export.tasks.attaching import summary
from ssmrt.export.tasks.batching import find_batching, probe_texts
from ssmrt.export.tasks.inputs import Inputs, describe_inputs
from ssmrt.export.tasks.loading import load_model
from ssmrt.export.tasks.outputs import HIDDEN, TaskModule, describe_outputs
from ssmrt.export.tasks.packing import pack_tokens
from ssmrt.export.tasks.pooling import Pooling
from ssmrt.export.tasks.sentence_files import read_sentence_files
from ssmrt.export.tracing.trace import quiet
from ssmrt.export.verification.comparison import largest_distance, tolerance_for
from ssmrt.export.verification.running import DEVICES, open_session, runnable
from ssmrt.models.config import Mamba3Decay
from ssmrt.models.loading import Checkpoint
from ssmrt.runtime.format.metadata import MODEL_FILE
from ssmrt.runtime.format.model_file import read_model_file
from ssmrt.runtime.format.task import MASK, Task, TextInput, write_task
from ssmrt.runtime.tasks.batches import feeds_for
from ssmrt.runtime.types.tensors import Array

_QUANTIZED_TOLERANCE = 3e-2  # a rounding of activations that falls the other way moves more


def export_task(
    checkpoint: Checkpoint,
    output: str | os.PathLike[str],
    dtype: torch.dtype,
    quantize: Quantization | None,
    tokenizer: ExportedTokenizer | None,
    pooling: Pooling | None,
    mamba3_decay: Mamba3Decay | None,
    tolerance: float | None,
    announce: Progress,
) -> Report:
    """The arguments are those of `export_checkpoint`."""
    locations = checkpoint.locations
    sentence = read_sentence_files(locations)
    is_embedder = pooling is not None or bool(sentence and sentence.pooler)
    loaded = load_model(checkpoint, dtype, mamba3_decay, backbone=is_embedder)
    with quiet():
        inputs = describe_inputs(loaded, locations, sentence, tokenizer, dtype)
    module, task, notes = describe_outputs(loaded, inputs, locations, sentence, pooling)
    notes = (*loaded.notes, *inputs.notes, *notes)

    with staged_folder(output) as folder:
        announce("Tracing and checking", 0.1)
        padded, path = folder / "padded.onnx", folder / MODEL_FILE
        report = _export(module, inputs, padded, quantize, tolerance)
        if task is not None:
            task = _with_batching(task, module, padded, tolerance_for(dtype))
        del loaded, module
        gc.collect()

        announce("Writing", 0.85)
        graph = ir.load(padded)
        if task is not None:
            # Packing zeroes the hidden states of padding, so it is for results that ignore those.
            is_pooled = is_embedder or task.kind == "classification"
            spec = task.input
            may_pack = is_pooled and task.batching == "padded"
            if may_pack and isinstance(spec, TextInput) and pack_tokens(graph, spec.max_tokens):
                task = replace(task, batching="packed")
            graph.metadata_props.update(write_task(task))
        size = save(graph, path, external_data=True)
        read_model_file(path)
        if task and task.batching == "packed":
            limit = max(tolerance_for(dtype), _QUANTIZED_TOLERANCE if quantize else 0)
            _prove_packing(task, graph, path, padded, limit)
        padded.unlink()
        data_path(padded).unlink(missing_ok=True)
    announce("Done", 1)
    written = Report.of(graph, output, size)
    return replace(
        report,
        path=written.path,
        size=size,
        node_count=written.node_count,
        conditions=tuple(text for text in report.conditions if "(both are" not in text),
        notes=(*([summary(task)] if task else []), *notes, *report.notes),
    )


def _export(
    module: TaskModule,
    inputs: Inputs,
    path: Path,
    quantize: Quantization | None,
    tolerance: float | None,
) -> Report:
    """The sizes of an image are fixed if the model cannot be traced with them free."""

    def attempt(axes: list[Mapping[int, object]]) -> Report:
        return export(
            module,
            tuple(inputs.example.values()),
            path,
            input_names=module.inputs,
            output_names=module.outputs,
            dynamic_shapes=axes,
            external_data=True,
            quantize=quantize,
            tolerance=tolerance,
        )

    free = [inputs.axes[name] for name in module.inputs]
    named = [{axis: size for axis, size in each.items() if isinstance(size, str)} for each in free]
    with quiet():
        try:
            return attempt(free)
        except ExportError as error:
            if named == free or inputs.preprocessing or isinstance(error, InternalError):
                raise
        return attempt(list(named))


def _with_batching(task: Task, module: TaskModule, path: Path, tolerance: float) -> Task:
    def run(feeds: Mapping[str, Array]) -> dict[str, Array]:
        call = Call(tuple(torch.from_numpy(feeds[name]) for name in module.inputs))
        return dict(zip(module.outputs, run_pytorch(module, call), strict=True))

    file = read_model_file(path)
    vocabulary = task.input.vocabulary if isinstance(task.input, TextInput) else None
    with for_inference(module), quiet():
        batching = find_batching(
            task,
            file.inputs,
            run,
            vocabulary or 0,
            tolerance,
            independent_rows=file.module.independent_rows,
        )
    return replace(task, batching=batching)


def _prove_packing(task: Task, graph: ir.Model, path: Path, padded: Path, limit: float) -> None:
    """Against the padded file, which was proved against PyTorch."""
    assert isinstance(task.input, TextInput) and task.input.vocabulary
    inputs, longest = read_model_file(path).inputs, min(task.input.max_tokens, 150)
    batches = [
        feeds_for(task, inputs, probe_texts(task.input, task.input.vocabulary, lengths))
        for lengths in ((5, longest, 1, 18), (1,))
    ]

    def results(model: ir.Model, file: Path, device: str) -> list[Array]:
        with runnable(model, file) as usable, open_session(model, usable, device) as session:
            return [
                (output[feeds[MASK] != 0] if name == HIDDEN else output).astype(np.float32)
                for feeds in batches
                for name, output in session.run(feeds).items()
            ]

    for device in DEVICES:
        error = largest_distance(results(graph, path, device), results(graph, padded, device))
        if not error <= limit:
            raise InternalError(f"packing the tokens moved the outputs by {error:.1e} on {device}")
