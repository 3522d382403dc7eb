"""Read, trace, write, prove."""

import gc
import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from ssmrt.export.checkpoint.calibration import write_quantized
from ssmrt.export.checkpoint.check import prepare_trials, prove
from ssmrt.export.checkpoint.description import describe, tokenizer_notes
from ssmrt.export.checkpoint.graph import packed_graph
from ssmrt.export.checkpoint.tokenizer import find_tokenizer
from ssmrt.export.dtypes import DType, torch_type
from ssmrt.export.errors import ExportError
from ssmrt.export.io.saving import save
from ssmrt.export.io.staging import data_path, staged_folder
from ssmrt.export.quantization import Quantization, bits_of
from ssmrt.export.report import Report
from ssmrt.models.config import Mamba3Decay
from ssmrt.models.loading import checkpoint_folder, load
from ssmrt.runtime.format.checksums import write_checksums
from ssmrt.runtime.format.metadata import MODEL_FILE, write_metadata


def export_checkpoint(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    dtype: DType = "fp32",
    quantize: Quantization | None = None,
    *,
    tokenizer: str | os.PathLike[str] | None = None,
    mamba3_decay: Mamba3Decay = "heavy_tail",
    progress: Callable[[str, float], None] | None = None,
) -> Report:
    """Export a language model to the folder `output`, and check the file against PyTorch.

    Whatever goes wrong, `output` is left as it was.

    Args:
        source: a checkpoint's folder or hub id, in the layout of mamba_ssm or of transformers.
        dtype: the type of the matrices and activations.
        quantize: stores the large matrices as "int8" or "int4".
        tokenizer: a folder, a tokenizer.json, a hub id or "bytes". The default is the checkpoint's
            own, or bytes if the vocabulary is 256.
        mamba3_decay: see `ssmrt.models.load`.
        progress: called with the stage at hand and the share that is done: of the export, and
            then of any quantising.

    Raises:
        ssmrt.models.CheckpointError: the checkpoint is missing, damaged or not supported.
        ExportError: any other cause.
    """
    started = time.monotonic()
    announce = progress or (lambda stage, done: None)
    element_type = torch_type(dtype)
    bits = None if quantize is None else bits_of(quantize)

    announce("Reading", 0)
    checkpoint = checkpoint_folder(source)
    if Path(output).is_dir() and checkpoint.samefile(output):
        raise ExportError(f"{output} is the checkpoint's own folder; write elsewhere")
    model = load(checkpoint, dtype=element_type, mamba3_decay=mamba3_decay)
    text = find_tokenizer(tokenizer, checkpoint, model.config)
    metadata = describe(model, dtype, checkpoint, text)

    specs = tuple(model.state_specs())
    notes = (*metadata.notes, *tokenizer_notes(text, model.config))

    tokenizer_file = text.backend.to_str().encode() if text and text.backend else None
    with staged_folder(output, tokenizer_file) as folder:
        announce("Running PyTorch", 0.1)
        trials = prepare_trials(model)

        announce("Tracing", 0.25)
        graph = packed_graph(model)
        graph.metadata_props.update(write_metadata(metadata) | write_checksums(tokenizer_file))

        path = folder / ("unquantised.onnx" if bits else MODEL_FILE)
        size = save(
            graph,
            path,
            external_data=True,
            progress=lambda done, total: announce("Writing", 0.6 + 0.15 * done / max(total, 1)),
        )
        report = Report.of(graph, output, size)

        announce("Checking", 0.75)
        del model, graph  # converted weights must not sit beside onnxruntime's copy
        gc.collect()
        proof = prove(path, trials)

        if bits:
            quantized = write_quantized(
                path, folder / MODEL_FILE, bits, metadata, specs, partial(announce, "Quantising")
            )
            path.unlink()
            data_path(path).unlink(missing_ok=True)
            report = Report.of(quantized.graph, output, quantized.size)
            report = replace(report, divergence=quantized.divergence)
            notes += (
                f"{quantize} makes it {quantized.size / size:.0%} of the size. On text of its own "
                f"it diverges from the unquantised model by {quantized.divergence:.2g} nats (KL), "
                f"with the same likeliest token {quantized.agreement:.1%} of the time. The error "
                "above is that before quantising",
            )

    announce("Done", 1)
    seconds = time.monotonic() - started
    return replace(report, error=proof.error, checked=proof.runs, notes=notes, seconds=seconds)
