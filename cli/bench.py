"""`ssmrt bench`."""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ssmrt.cli.options import AsJson, Device, Model, StateDtype, Threads
from ssmrt.cli.tables import print_table

if TYPE_CHECKING:
    from ssmrt.runtime.tools.profiling import Phase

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
    profile: Annotated[
        bool, typer.Option("--profile", help="Then show the time by op, and write a trace.")
    ] = False,
    trace: Annotated[
        Path | None, typer.Option(help="Profile into this file.  [default: ssmrt-trace.json]")
    ] = None,
    state_dtype: StateDtype = "fp32",
    device: Device = "auto",
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Measure a language model's tokens per second, or any other model's time per run."""
    from ssmrt.runtime import Generator, InputError, Limits, Session
    from ssmrt.runtime.backends import is_url
    from ssmrt.runtime.format.model_file import read_model_file
    from ssmrt.runtime.tools import bench, profiling
    from ssmrt.runtime.tools.array_files import read_arrays, select_inputs

    file = None if is_url(model) else read_model_file(model)
    language = file.language if file else None
    trace = trace or (Path("ssmrt-trace.json") if profile else None)
    if trace and file is None:
        raise InputError("a model on a server cannot be profiled; give its file or folder")
    if state_dtype != "fp32" and (trace or source or language is None):
        raise InputError(
            "--state-dtype is for a local language model, without --profile or --input"
        )
    phases: list[Phase] = []
    if source is None and (language is not None or is_url(model)):
        own = Limits(max_sequences=batch, cache_bytes=0, draft_tokens=0, state_dtype=state_dtype)
        limits = own if language else None
        with Generator(model, device, threads, limits=limits) as generator:
            if language and (slots := generator.statistics().slots) < batch:
                raise InputError(f"memory holds the state of {slots} sequences; lower --batch")
            rates = bench.time_generation(
                generator,
                prompt=prompt,
                generate=generate,
                batch=batch,
                repeats=repeats,
                vocabulary=language.token_count if language else _REMOTE_VOCABULARY,
            )
        if trace and file:
            phases = profiling.profile_generation(
                file, device, threads, trace, prompt=prompt, generate=generate, batch=batch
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
                inputs = bench.example_inputs(session, batch, prompt)
            else:
                inputs = select_inputs(session, read_arrays(source))
            speed = bench.time_runs(session, inputs, repeats)
        if trace and file:
            phases = profiling.profile_runs(
                file, device, threads, trace, inputs=inputs, repeats=repeats
            )
        shapes = {name: array.shape for name, array in inputs.items()}
        report = {"device": session.device, "inputs": shapes, **dataclasses.asdict(speed)}
        text = (
            f"{session.device}, {', '.join(f'{name} {shape}' for name, shape in shapes.items())}\n"
            f"best {speed.best_ms:,.3f} ms, median {speed.median_ms:,.3f} ms of {speed.runs} runs"
        )
    if trace:
        report |= {"trace": str(trace), "profile": [dataclasses.asdict(p) for p in phases]}
    if as_json:
        typer.echo(json.dumps({"model": model, "threads": threads, **report}))
        return
    typer.echo(text)
    for phase in phases:
        _print_phase(phase)
    if trace:
        if "cuda" in str(report["device"]).lower():
            typer.echo("\nOn a GPU these are the host's times, of launches and of waits.")
        typer.echo(f"\nwrote {trace}; open it at ui.perfetto.dev")


def _print_phase(phase: "Phase") -> None:
    rows = [
        (op.op, f"{op.calls or '':>7}", f"{op.ms:10,.3f}", f"{op.ms / (phase.ms or 1):6.1%}")
        for op in phase.ops
    ]
    title = f"{phase.name}: {phase.ms:,.3f} ms in {phase.runs} run{'s' * (phase.runs != 1)}"
    print_table(title, [("op", f"{'calls':>7}", f"{'ms':>10}", f"{'share':>6}"), *rows])
