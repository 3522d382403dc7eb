"""`ssmrt generate`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from ssmrt.cli.options import (
    AnyModel,
    Device,
    DraftTokens,
    Dtype,
    MinP,
    Quantize,
    RepetitionPenalty,
    Seed,
    Temperature,
    Threads,
    TopK,
    TopP,
)


def command(
    model: AnyModel,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="Text, or - to read stdin.")],
    max_tokens: Annotated[
        int | None, typer.Option(help="The longest reply. Default: 256, or the model's if lower.")
    ] = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: RepetitionPenalty = None,
    seed: Seed = None,
    stop: Annotated[list[str] | None, typer.Option(help="End before this text.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send PROMPT as a user's message.")] = False,
    system: Annotated[str | None, typer.Option(help="A system message; implies --chat.")] = None,
    json_schema: Annotated[Path | None, typer.Option(help="A schema file to follow.")] = None,
    draft_tokens: DraftTokens = None,
    device: Device = "auto",
    threads: Threads = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
) -> None:
    """Continue a prompt, printing the reply as it is written.

    Sampling options that are left out take the model's own defaults.
    """
    from ssmrt.cli.replies import open_generator, print_text
    from ssmrt.runtime import Chat, InputError, Limits, Sampling

    try:
        schema = None if json_schema is None else json.loads(json_schema.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{json_schema} is not JSON ({error}); give a JSON schema") from None
    sampling = Sampling(
        max_tokens=Sampling.max_tokens if max_tokens is None else max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
        stop=stop or (),
        json_schema=schema,
    )
    if prompt == "-":
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", errors="surrogateescape")
    messages = [] if system is None else [{"role": "system", "content": system}]
    as_chat = Chat([*messages, {"role": "user", "content": prompt}]) if chat or messages else None

    limits = Limits(max_sequences=1, cache_bytes=0, draft_tokens=draft_tokens)
    with open_generator(model, device, threads, dtype, quantize, limits) as generator:
        for chunk in generator.stream(as_chat or prompt, sampling):
            print_text(chunk.text)
    print()
