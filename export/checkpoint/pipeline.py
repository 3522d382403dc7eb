"""Exporting a checkpoint: read it, trace it, write the file and check that against PyTorch."""

import gc
import os
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Literal, get_args

from ssmrt.export.checkpoint.calibration import divergence_limit, write_quantized
from ssmrt.export.checkpoint.check import prove, pytorch_references
from ssmrt.export.checkpoint.description import describe
from ssmrt.export.checkpoint.faults import blaming_ssmrt
from ssmrt.export.checkpoint.generation import read_generation_settings
from ssmrt.export.checkpoint.graph import packed_graph
from ssmrt.export.checkpoint.narrowing import narrow_weights
from ssmrt.export.checkpoint.prediction_head import HeadExport
from ssmrt.export.checkpoint.probe import choose_mamba3_decay
from ssmrt.export.checkpoint.tokenizer import named_tokenizer, own_tokenizer
from ssmrt.export.checkpoint.tokenizer_check import check_fit, prove_tokenizer
from ssmrt.export.dtypes import DType, torch_type
from ssmrt.export.errors import ExportError
from ssmrt.export.genai import prepare_genai, require_genai
from ssmrt.export.io.saving import save
from ssmrt.export.io.staging import data_path, staged_folder
from ssmrt.export.quantization import Quantization, bits_of
from ssmrt.export.report import Report
from ssmrt.export.tasks.choice import is_language_model, require_exportable
from ssmrt.export.tasks.pipeline import export_task
from ssmrt.export.tasks.pooling import Pooling
from ssmrt.models.checkpoint.weights import Storage
from ssmrt.models.config import Mamba3Decay
from ssmrt.models.loading import apply_decay, check_decay, find_checkpoint, read_model
from ssmrt.runtime.format.checksums import write_checksums
from ssmrt.runtime.format.metadata import MODEL_FILE, write_metadata

Format = Literal["ssmrt", "genai"]


def export_checkpoint(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    dtype: DType | None = None,
    quantize: Quantization | None = None,
    *,
    revision: str | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    tokenizer_revision: str | None = None,
    generation_config: str | os.PathLike[str] | None = None,
    mamba3_decay: Mamba3Decay | None = None,
    pooling: Pooling | None = None,
    tolerance: float | None = None,
    format: Format = "ssmrt",
    allow_text_differences: bool = False,
    progress: Callable[[str, float], None] | None = None,
) -> Report:
    """Export a checkpoint to the folder `output`, and check the file against PyTorch.

    A language model of one of our families is exported for `Generator`. Any other transformers or
    timm model is exported for `Pipeline`, with its tokenizer, preprocessing and labels.

    Whatever goes wrong, `output` is left as it was.

    Args:
        source: a checkpoint's folder or hub id, in the layout of mamba_ssm or of transformers, or
            those of a PEFT LoRA adapter.
        dtype: the type of the matrices and activations. By default the activations are fp32, and
            a language model's matrices keep the 16-bit type that the checkpoint has them in.
        quantize: stores the large matrices as "int8" or "int4".
        revision: a branch, tag or commit, if `source` is a hub id.
        tokenizer: a folder, a tokenizer.json, a hub id or "bytes". The default is the checkpoint's
            own, or bytes if the vocabulary is 256.
        tokenizer_revision: a branch, tag or commit, if `tokenizer` is a hub id.
        generation_config: a file to use in place of the checkpoint's generation_config.json.
        mamba3_decay: see `ssmrt.models.load`. By default, the model's loss on a short text decides.
        pooling: export only the backbone, as an embedder that pools its tokens in this way. For a
            classifier of a class that transformers lacks, this says how its head pools them.
        tolerance: with `quantize`, a language model's KL divergence from the unquantised model to
            accept, in nats. For any other model, the relative L2 error.
        format: "genai" adds the files with which onnxruntime-genai opens a language model.
        allow_text_differences: with "genai", accept a tokenizer or chat template whose results in
            onnxruntime-genai are not always the checkpoint's. The report's notes say where.
        progress: called with the stage at hand and the share that is done, which never falls.

    Raises:
        ssmrt.models.CheckpointError: the checkpoint is missing, damaged or not supported.
        ExportError: any other cause.
    """
    started = time.monotonic()
    element_type = torch_type("fp32" if dtype is None else dtype)
    bits = None if quantize is None else bits_of(quantize)
    check_decay(mamba3_decay)
    if format not in get_args(Format):
        raise ExportError(f"the format must be {' or '.join(get_args(Format))}, not {format!r}")
    if format == "genai":
        require_genai()
    elif allow_text_differences:
        raise ExportError("--allow-text-differences is for --format genai; leave it out")
    if tokenizer is None and tokenizer_revision is not None:
        raise ExportError("--tokenizer-revision needs --tokenizer; for the source, use --revision")
    if tokenizer == source and tokenizer_revision is None:
        tokenizer_revision = revision

    with blaming_ssmrt(progress) as announce:
        announce("Reading", 0)
        share = 0.5 if bits else 1  # of the whole, before quantising
        text = None if tokenizer is None else named_tokenizer(tokenizer, tokenizer_revision)
        checkpoint = find_checkpoint(source, revision, require_exportable)
        if Path(output).is_dir() and any(at.folder.samefile(output) for at in checkpoint.locations):
            raise ExportError(f"{output} is the checkpoint's own folder; write elsewhere")
        if pooling is not None or not is_language_model(checkpoint):
            if generation_config is not None:
                raise ExportError("--generation-config is for models that generate; leave it out")
            if format == "genai":
                raise ExportError("--format genai is for models that generate; leave it out")
            report = export_task(
                checkpoint,
                output,
                element_type,
                quantize,
                text,
                pooling,
                mamba3_decay,
                tolerance,
                announce,
            )
            return replace(report, seconds=time.monotonic() - started)
        limit = divergence_limit(tolerance, is_quantized=bits is not None)
        model = read_model(checkpoint, element_type, memory_mapped=True)
        generation = read_generation_settings(generation_config, checkpoint.locations, model)
        text = text or own_tokenizer(checkpoint.locations, model.config.token_count)
        text_notes = check_fit(text, model, is_own=tokenizer is None)
        if mamba3_decay is None and model.has_mamba3:
            choose_mamba3_decay(model, text.runtime if text else None)
        else:
            apply_decay(model, mamba3_decay)
        metadata = describe(model, dtype or "fp32", generation, text)
        if text is not None:
            prove_tokenizer(text, metadata)
        tokenizer_file = text.file if text else None
        specs = tuple(model.state_specs())
        storage = model.storage if dtype is None else Storage()
        notes = (*metadata.notes, *text_notes)
        genai = None
        if format == "genai":
            genai = prepare_genai(
                model, metadata, generation, text, allow_text_differences=allow_text_differences
            )

        head = HeadExport(checkpoint, model)
        others = (*head.names, *(genai.names if genai else ()))

        with staged_folder(output, tokenizer_file, others) as folder:
            announce("Running PyTorch", 0.1 * share)
            references = pytorch_references(model)

            announce("Tracing", 0.25 * share)
            graph = packed_graph(model)
            if not bits:  # quantising looks for matrices that nodes read directly
                narrow_weights(graph, storage)
            graph.metadata_props.update(write_metadata(metadata) | write_checksums(tokenizer_file))
            graph.metadata_props.update(head.add_to(folder, metadata))
            notes += head.notes

            def writing(done: int, total: int) -> None:
                announce("Writing", (0.6 + 0.15 * done / max(total, 1)) * share)

            path = folder / ("unquantised.onnx" if bits else MODEL_FILE)
            size = save(graph, path, external_data=True, progress=writing)
            report = Report.of(graph, output, size)

            announce("Checking", 0.75 * share)
            del model, graph, text  # converted weights must not sit beside onnxruntime's copy
            gc.collect()
            proof = prove(path, references)

            if bits:
                quantized = write_quantized(
                    path,
                    folder / MODEL_FILE,
                    bits,
                    metadata,
                    specs,
                    storage,
                    lambda done: announce("Quantising", share + done * (1 - share)),
                )
                quantized.require_within(limit)
                path.unlink()
                data_path(path).unlink(missing_ok=True)
                report = Report.of(quantized.graph, output, quantized.size)
                report = replace(report, divergence=quantized.divergence)
                notes += (quantized.summary(size),)
            if genai:
                announce("Checking in onnxruntime-genai", 1)
                notes += (genai.add_to(folder), *genai.notes)
        announce("Done", 1)

    seconds = time.monotonic() - started
    return replace(report, error=proof.error, checked=proof.runs, notes=notes, seconds=seconds)
