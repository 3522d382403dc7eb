"""`ssmrt generate`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from ssmrt.cli.options import Device, Model, Threads


def command(
    model: Model,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="Text, or - to read stdin.")],
    max_tokens: Annotated[
        int | None, typer.Option(help="The longest reply. Default: 256, or the model's if lower.")
    ] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Keep the likeliest K tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Keep this much probability.")] = None,
    min_p: Annotated[
        float | None, typer.Option(help="Drop tokens this far below the best.")
    ] = None,
    repetition_penalty: Annotated[float | None, typer.Option(help="1 is none.")] = None,
    seed: Annotated[int | None, typer.Option(help="Repeat an earlier draw.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="End before this text.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send PROMPT as a user's message.")] = False,
    system: Annotated[str | None, typer.Option(help="A system message; implies --chat.")] = None,
    json_schema: Annotated[Path | None, typer.Option(help="A schema file to follow.")] = None,
    device: Device = "auto",
    threads: Threads = None,
) -> None:
    """Continue a prompt, printing the reply as it is written.

    Sampling options that are left out take the model's own defaults.
    """
    from ssmrt.runtime import Chat, Generator, InputError, Limits, Sampling
    from ssmrt.runtime.backends import is_url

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

    limits = None if is_url(model) else Limits(max_sequences=1, cache_bytes=0)
    with Generator(model, device, threads, limits=limits) as generator:
        encoding = sys.stdout.encoding or "utf-8"
        for chunk in generator.stream(as_chat or prompt, sampling):
            print(chunk.text.encode(encoding, "replace").decode(encoding), end="", flush=True)
    print()
