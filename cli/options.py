"""Arguments that the commands which run a model have in common."""

from typing import Annotated, Literal

import typer

Model = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="An exported folder, an ONNX file or a server's URL."),
]
Device = Annotated[
    str,
    typer.Option(
        help="auto, cpu, cuda, cuda:N, cpu:nodes, cuda:nodes, ssmrt, portable or an onnxruntime "
        "provider's name."
    ),
]
Threads = Annotated[int | None, typer.Option(help="CPU threads.  [default: one for each core]")]
StateDtype = Annotated[
    Literal["fp32", "bf16"], typer.Option(help="How a GPU stores the state of Mamba-2 layers.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
