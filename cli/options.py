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
DraftTokens = Annotated[
    int | None,
    typer.Option(
        min=0,
        help="Most tokens to draft in a step; 0 turns speculative decoding off. Default: the "
        "engine decides.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

AnyModel = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="An export, a server's URL, or a checkpoint or hub id to export into a cache.",
    ),
]
Dtype = Annotated[
    Literal["fp32", "fp16", "bf16"] | None,
    typer.Option(
        help="The type in which to export a checkpoint. Default: bf16 for a language model on a "
        "GPU, else that of 'ssmrt export'."
    ),
]
Quantize = Annotated[
    Literal["int8", "int4"] | None,
    typer.Option(help="Export a checkpoint's large matrices as integers."),
]

Temperature = Annotated[float | None, typer.Option(help="0 is greedy.")]
TopK = Annotated[int | None, typer.Option(help="Keep the likeliest K tokens.")]
TopP = Annotated[float | None, typer.Option(help="Keep this much probability.")]
MinP = Annotated[float | None, typer.Option(help="Drop tokens this far below the best.")]
RepetitionPenalty = Annotated[float | None, typer.Option(help="1 is none.")]
Seed = Annotated[int | None, typer.Option(help="Repeat an earlier sample.")]
