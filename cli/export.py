"""`ssmrt export`."""

import gc
import importlib.util
from pathlib import Path
from typing import Annotated, Literal

import typer

from ssmrt.cli.progress import progress_bar

_EXPORT_EXTRA = ("torch", "onnx", "onnx_ir", "onnxscript", "safetensors")


def command(
    source: Annotated[
        str,
        typer.Argument(
            help="The folder, weights file or hub id of a transformers, timm or mamba_ssm model or "
            "a LoRA adapter; timm:NAME; or file.py:function that returns (module, example_args)."
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A folder; for a module, also an .onnx file.")
    ],
    dtype: Annotated[
        Literal["fp32", "fp16", "bf16"] | None,
        typer.Option(
            help="The type of weights and activations. Default: fp32, with a language model's "
            "weights in 16 bits if the checkpoint has them so."
        ),
    ] = None,
    quantize: Annotated[
        Literal["int8", "int4"] | None, typer.Option(help="Store the large matrices as integers.")
    ] = None,
    format: Annotated[
        Literal["ssmrt", "genai"],
        typer.Option(help="genai adds the files with which onnxruntime-genai opens the folder."),
    ] = "ssmrt",
    allow_text_differences: Annotated[
        bool,
        typer.Option(
            "--allow-text-differences",
            help="With --format genai, accept a tokenizer or chat template whose results there are "
            "not always the checkpoint's.",
        ),
    ] = False,
    tolerance: Annotated[
        float | None,
        typer.Option(
            help="How far off the file may be: the relative L2 error of a module, or the KL "
            "divergence in nats of a quantised language model."
        ),
    ] = None,
    revision: Annotated[
        str | None, typer.Option(help="A branch, tag or commit of the source's hub id.")
    ] = None,
    tokenizer: Annotated[
        str | None,
        typer.Option(
            help="A folder, a hub id or 'bytes'. Default: the checkpoint's own, or bytes if the "
            "vocabulary is 256."
        ),
    ] = None,
    tokenizer_revision: Annotated[
        str | None, typer.Option(help="A branch, tag or commit of the tokenizer's hub id.")
    ] = None,
    generation_config: Annotated[
        Path | None, typer.Option(help="A file to use as the checkpoint's generation_config.json.")
    ] = None,
    pooling: Annotated[
        Literal["mean", "cls", "max", "lasttoken"] | None,
        typer.Option(
            help="Export only the backbone, as an embedder that pools its tokens in this way. For "
            "a classifier of a class that transformers lacks, how its head pools them."
        ),
    ] = None,
    mamba3_decay: Annotated[
        Literal["heavy_tail", "softplus"] | None,
        typer.Option(
            help="Mamba-3's A: softplus if trained with mamba_ssm 2.3.2.post1 or earlier. "
            "Default: the one with the lower loss on a short text."
        ),
    ] = None,
) -> None:
    """Export a model to ONNX, and check the file against PyTorch."""
    from ssmrt.runtime import SsmrtError

    if missing := [name for name in _EXPORT_EXTRA if importlib.util.find_spec(name) is None]:
        raise SsmrtError(f"exporting needs {', '.join(missing)}; install ssmrt's [export] extra")

    gc.set_threshold(50_000)  # at the default, tracing spends a tenth of its time collecting
    from ssmrt.export import ExportError, export_checkpoint
    from ssmrt.export.module.sources import export_source, is_module_source
    from ssmrt.models import CheckpointError

    if is_module_source(source):
        for_checkpoints = {
            "--revision": revision,
            "--pooling": pooling,
            "--generation-config": generation_config,
            "--mamba3-decay": mamba3_decay,
            f"--format {format}": None if format == "ssmrt" else format,
            "--allow-text-differences": allow_text_differences or None,
        }
        for flag, value in for_checkpoints.items():
            if value is not None:
                raise ExportError(f"{flag} is for checkpoints; leave it out")
        report = export_source(
            source,
            output,
            dtype=dtype or "fp32",
            quantize=quantize,
            tolerance=tolerance,
            tokenizer=tokenizer,
            tokenizer_revision=tokenizer_revision,
        )
        typer.echo(report)
        return
    try:
        with progress_bar() as progress:
            report = export_checkpoint(
                source,
                output,
                dtype,
                quantize,
                revision=revision,
                tokenizer=tokenizer,
                tokenizer_revision=tokenizer_revision,
                generation_config=generation_config,
                mamba3_decay=mamba3_decay,
                pooling=pooling,
                tolerance=tolerance,
                format=format,
                allow_text_differences=allow_text_differences,
                progress=progress,
            )
    except CheckpointError as error:
        raise ExportError(str(error)) from error
    typer.echo(report)
