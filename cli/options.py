"""Arguments that the commands which run a model have in common."""

from typing import Annotated

import typer

Model = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="An exported folder, an ONNX file or a server's URL."),
]
Device = Annotated[
    str,
    typer.Option(
        help="auto, cpu, cuda, cuda:N, ssmrt, portable or an onnxruntime provider's name."
    ),
]
Threads = Annotated[int | None, typer.Option(help="CPU threads.  [default: one for each core]")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
