"""`ssmrt run`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ssmrt.cli.options import Device, Model, Threads

if TYPE_CHECKING:
    from ssmrt.runtime.types.tensors import Array


def command(
    model: Model,
    files: Annotated[
        list[Path] | None,
        typer.Option(
            "--input",
            "-i",
            help="An image, an audio file, or a file with a text on each line; may be repeated. "
            "Or an .npz of the inputs by name, or one .npy.",
        ),
    ] = None,
    texts: Annotated[
        list[str] | None, typer.Option("--text", "-t", help="A text; may be repeated.")
    ] = None,
    query: Annotated[str | None, typer.Option(help="Rank the texts by relevance to this.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The .npz to write. Default: print.")
    ] = None,
    top: Annotated[int, typer.Option(min=1, help="How many labels to print.")] = 5,
    truncate: Annotated[
        bool, typer.Option("--truncate", help="Cut texts that are over the model's limit.")
    ] = False,
    max_seconds: Annotated[float, typer.Option(help="The longest audio to accept.")] = 120,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a line of JSON for each input.")
    ] = False,
    device: Device = "auto",
    threads: Threads = None,
    allow_non_finite: Annotated[
        bool, typer.Option("--allow-non-finite", help="Write outputs that hold NaN or infinity.")
    ] = False,
) -> None:
    """Run a model on text, images or audio, or from one NumPy file to another.

    A language model gives embeddings of texts. Given only input_ids, or one .npy of them, it writes
    the logits after each token.
    """
    from ssmrt.runtime import InputError, MediaLimits, Pipeline
    from ssmrt.runtime.tools import array_files, task_files

    files, texts, limits = files or [], texts or [], MediaLimits(max_seconds=max_seconds)
    if output is not None and output.suffix in (".onnx", ".data"):
        raise InputError(f"{output} names a model's file; the outputs go to an .npz")
    if not files and not texts:
        raise InputError("there is no input; give --input FILE or --text TEXT")

    arrays: dict[str, Array]
    notes: list[str] = []
    if texts or query or (task_files.has_task(model) and not array_files.holds_arrays(files[0])):
        with Pipeline(model, device, threads, limits=limits) as pipeline:
            inputs = task_files.gather_inputs(pipeline, files, texts)
            results = task_files.run_task(pipeline, inputs, query, top, -1 if truncate else None)
        if output is None or not results.arrays:
            if output is not None or not results.records:
                wanted = "leave out --output" if output else "name an .npz as --output"
                raise InputError(f"the model's task is {pipeline.kind}; {wanted}")
            for line in map(json.dumps, results.records) if as_json else results.lines:
                typer.echo(line)
            return
        arrays = results.arrays
    elif len(files) > 1 or output is None:
        raise InputError("for tensors, give one --input, and name an .npz as --output")
    else:
        given, notes = task_files.read_tensors(model, files[0], limits)
        arrays, unused = array_files.run_arrays(model, given, device, threads)
        notes += [f"the model has no use for {', '.join(map(repr, unused))}"] if unused else []
    if not allow_non_finite:
        array_files.require_finite(arrays)
    array_files.write_arrays(output, arrays)
    for note in notes:
        typer.echo(f"note: {note}", err=True)
    for name, array in arrays.items():
        typer.echo(f"{name}: {array.dtype.name} {array.shape}")
