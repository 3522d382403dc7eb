"""`ssmrt tune`."""

import dataclasses
import itertools
import json
import statistics
from collections import Counter, defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ssmrt.cli.options import AsJson, Device, Model, Threads
from ssmrt.cli.progress import progress_bar
from ssmrt.cli.tables import print_table

if TYPE_CHECKING:
    from ssmrt.runtime.native.kernel_log import Choice


def command(
    model: Model,
    device: Device = "auto",
    threads: Threads = None,
    batch: Annotated[
        list[int] | None, typer.Option(min=1, help="A batch size; may be repeated.")
    ] = None,
    length: Annotated[
        list[int] | None, typer.Option(min=1, help="A size of other free axes; may be repeated.")
    ] = None,
    source: Annotated[
        Path | None, typer.Option("--input", "-i", help="Tune for the inputs in this .npz instead.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check and time the kernels that could run a model, and remember the fastest.

    A language model is tuned for every step of up to --batch sequences (default 64) of up to
    --length tokens (default 4096). Any other is tuned for just those sizes (default 1 and 256).
    Give the --device and --threads that the model will run with.
    """
    from ssmrt.runtime import InputError, Limits
    from ssmrt.runtime.backends import is_url
    from ssmrt.runtime.format.model_file import read_model_file
    from ssmrt.runtime.ort.loaded_model import LoadedModel
    from ssmrt.runtime.session import session_over
    from ssmrt.runtime.tools import tuning
    from ssmrt.runtime.tools.array_files import read_arrays, select_inputs
    from ssmrt.runtime.tools.bench import example_inputs

    if is_url(model):
        raise InputError("timings hold for one machine; run 'ssmrt tune' where the server runs")
    loaded = LoadedModel(read_model_file(model), device, threads)
    session = session_over(loaded)
    with progress_bar() as show:
        show("Tuning", 0)

        def progress(done: int, total: int) -> None:
            show("Tuning", done / total)

        if source is not None:
            runs = [select_inputs(session, read_arrays(source))]
            kernel_log = tuning.tune_runs(loaded, runs, progress)
        elif loaded.layout is not None:
            most = max(batch or [Limits().max_sequences]), max(length or [4096])
            kernel_log = tuning.tune_steps(loaded, *most, progress)
        else:
            sizes = itertools.product(batch or [1], length or [256])
            kernel_log = tuning.tune_runs(
                loaded, [example_inputs(session, *s) for s in sizes], progress
            )

    if as_json:
        choices = [
            dataclasses.asdict(choice) | {"gain": choice.gain} for choice in kernel_log.choices
        ]
        typer.echo(json.dumps({"device": loaded.device, "kernels": choices}))
    elif not kernel_log.choices:
        typer.echo(f"nothing to tune: no op of this model has several kernels on {loaded.device}")
    else:
        _print_summary(kernel_log.choices, loaded.device)
    for warning in tuning.dropped_kernels(kernel_log):
        typer.echo(f"warning: {warning}", err=True)
    if kernel_log.cache_error:
        raise OSError(f"the tuning was not saved: {kernel_log.cache_error}")


def _print_summary(choices: list["Choice"], device: str) -> None:
    typer.echo(f"{len(choices)} buckets of shapes are tuned on {device}")
    by_op: dict[str, list[Choice]] = defaultdict(list)
    for choice in choices:
        by_op[choice.op].append(choice)
    rows = []
    for op, group in by_op.items():
        gains = [choice.gain or 1.0 for choice in group]
        wins = Counter(choice.kernel for choice in group).most_common()
        gain = f"{statistics.geometric_mean(gains):.2f}x on average, at most {max(gains):.2f}x"
        rows.append((op, gain, ", ".join(f"{kernel} ({count})" for kernel, count in wins)))
    print_table("gain over the heuristic, and the kernels chosen", rows)
    changed = sorted((c for c in choices if (c.gain or 1) > 1), key=lambda c: -(c.gain or 1))
    print_table(
        "largest gains (--json lists every bucket)",
        [(f"{c.gain:.2f}x", f"{c.heuristic} -> {c.kernel}", c.op, c.bucket) for c in changed[:10]],
    )
