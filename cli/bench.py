"""`ssmrt bench`."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

from ssmrt.cli.options import AsJson, Device, Model, Threads

_REMOTE_VOCABULARY = 128  # a server does not say how many tokens its model has


def command(
    model: Model,
    prompt: Annotated[
        int, typer.Option(min=1, help="Tokens in each prompt, or the size of other free axes.")
    ] = 512,
    generate: Annotated[int, typer.Option(min=1, help="Tokens to generate for each.")] = 64,
    batch: Annotated[int, typer.Option(min=1, help="Sequences that run together.")] = 1,
    repeats: Annotated[int, typer.Option(min=1, help="Passes; the best is reported.")] = 3,
    source: Annotated[
        Path | None, typer.Option("--input", "-i", help="Time runs on this .npz instead.")
    ] = None,
    device: Device = "auto",
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Measure a language model's tokens per second, or any other model's time per run."""
    from ssmrt.runtime import Generator, InputError, Limits, Session, timing
    from ssmrt.runtime.array_files import read_arrays, select_inputs
    from ssmrt.runtime.backends import is_url
    from ssmrt.runtime.model_file import read_model_file

    language = None if is_url(model) else read_model_file(model).language
    if source is None and (language is not None or is_url(model)):
        limits = Limits(max_sequences=batch, cache_bytes=0) if language else None
        with Generator(model, device, threads, limits=limits) as generator:
            if language and (slots := generator.statistics().slots) < batch:
                raise InputError(f"memory holds the state of {slots} sequences; lower --batch")
            rates = timing.time_generation(
                generator,
                prompt=prompt,
                generate=generate,
                batch=batch,
                repeats=repeats,
                vocabulary=language.token_count if language else _REMOTE_VOCABULARY,
            )
        report = {"device": generator.device, "prompt": prompt, "generate": generate}
        report |= {"batch": batch, **dataclasses.asdict(rates)}
        text = (
            f"{generator.device}, {batch} x ({prompt} + {generate}) tokens\n"
            f"prefill      {rates.prefill_tokens_per_s:10,.1f} tokens/s\n"
            f"decode       {rates.decode_tokens_per_s:10,.1f} tokens/s\n"
            f"first token  {rates.time_to_first_token_ms:10,.1f} ms"
        )
    else:
        with Session(model, device, threads) as session:
            if source is None:
                inputs = timing.example_inputs(session, batch, prompt)
            else:
                inputs = select_inputs(session, read_arrays(source))
            speed = timing.time_runs(session, inputs, repeats)
        shapes = {name: array.shape for name, array in inputs.items()}
        report = {"device": session.device, "inputs": shapes, **dataclasses.asdict(speed)}
        text = (
            f"{session.device}, {', '.join(f'{name} {shape}' for name, shape in shapes.items())}\n"
            f"best {speed.best_ms:,.3f} ms, median {speed.median_ms:,.3f} ms of {speed.runs} runs"
        )
    typer.echo(json.dumps({"model": model, "threads": threads, **report}) if as_json else text)
