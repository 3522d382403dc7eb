"""`ssmrt run`."""

from pathlib import Path
from typing import Annotated

import typer

from ssmrt.cli.options import Device, Model, Threads


def command(
    model: Model,
    source: Annotated[
        Path, typer.Option("--input", "-i", help="An .npz of the inputs by name, or one .npy.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .npz to write.")],
    device: Device = "auto",
    threads: Threads = None,
    allow_non_finite: Annotated[
        bool, typer.Option("--allow-non-finite", help="Write outputs that hold NaN or infinity.")
    ] = False,
) -> None:
    """Run a model once, from one NumPy file to another.

    A language model given only input_ids, or one .npy of them, writes the logits after each token.
    """
    from ssmrt.runtime import InputError
    from ssmrt.runtime.tools.array_files import (
        read_arrays,
        require_finite,
        run_arrays,
        write_arrays,
    )

    if output.suffix in (".onnx", ".data"):
        raise InputError(f"{output} names a model's file; the outputs go to an .npz")
    results, unused = run_arrays(model, read_arrays(source), device, threads)
    if not allow_non_finite:
        require_finite(results)
    write_arrays(output, results)
    if unused:
        typer.echo(f"note: the model has no use for {', '.join(map(repr, unused))}", err=True)
    for name, array in results.items():
        typer.echo(f"{name}: {array.dtype.name} {array.shape}")
