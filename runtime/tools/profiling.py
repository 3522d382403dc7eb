"""Where a model's time goes, from onnxruntime's profiler."""

import contextlib
import json
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ssmrt.runtime.engine.local import LocalEngine
from ssmrt.runtime.errors import InputError
from ssmrt.runtime.format.model_file import ModelFile
from ssmrt.runtime.ort.loaded_model import LoadedModel
from ssmrt.runtime.replacing import replacing
from ssmrt.runtime.session import session_over
from ssmrt.runtime.types.limits import Limits
from ssmrt.runtime.types.sampling import Sampling
from ssmrt.runtime.types.tensors import Array

_BETWEEN_NODES = "(between nodes)"
_MAX_EVENTS = 1_000_000  # past this many, onnxruntime records no more

_Event = dict[str, Any]
"""In Chrome's trace format: `ts` and `dur` are microseconds."""


@dataclass(frozen=True)
class OpTime:
    op: str
    calls: int
    ms: float


@dataclass(frozen=True)
class Phase:
    """Consecutive runs of the graph. Their ops, slowest first, add up to `ms`."""

    name: str
    runs: int
    ms: float
    ops: tuple[OpTime, ...]


def profile_generation(
    file: ModelFile,
    device: str,
    threads: int | None,
    trace: Path,
    *,
    prompt: int,
    generate: int,
    batch: int,
) -> list[Phase]:
    """Reads `batch` random prompts, then takes `generate` steps, and writes their trace."""
    limits = Limits(max_sequences=batch, cache_bytes=0)
    sampling = Sampling(max_tokens=generate + 1, temperature=0, ignore_end_tokens=True)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(
            LocalEngine(file, device, threads, limits, trace_folder=Path(folder))
        ) as engine,
    ):
        prompts = np.random.default_rng(0).integers(
            engine.metadata.token_count, size=(batch, prompt)
        )
        engine.submit([0], Sampling(max_tokens=1)).result()
        for request in [engine.submit(ids.tolist(), sampling) for ids in prompts]:
            request.result()
        runs = _collect(engine.model, trace)
    return [_summarise("prefill", runs[:-generate]), _summarise("decode", runs[-generate:])]


def profile_runs(
    file: ModelFile,
    device: str,
    threads: int | None,
    trace: Path,
    *,
    inputs: Mapping[str, Array],
    repeats: int,
) -> list[Phase]:
    """Runs any model `repeats` times, and writes the trace."""
    with tempfile.TemporaryDirectory() as folder:
        model = LoadedModel(file, device, threads, trace_folder=Path(folder))
        with session_over(model) as session:
            for _ in range(1 + repeats):
                session.run(inputs)
            return [_summarise("run", _collect(model, trace))]


def _collect(model: LoadedModel, trace: Path) -> list[list[_Event]]:
    """Each run's own event and then its nodes'. The first run is a warm-up, and is left out."""
    events = json.loads(Path(model.session.end_profiling()).read_text(errors="replace"))
    if len(events) >= _MAX_EVENTS:
        raise InputError("that is too long to profile; lower --prompt, --generate or --repeats")
    runs: list[list[_Event]] = []
    nodes: list[_Event] = []
    target = model.placement.target
    steps = iter(Path(target.options["trace"]).read_text().splitlines() if target else ())
    for event in events:  # in the order in which they ended
        if event["cat"] == "Node" and target:
            nodes += _steps_within(event, json.loads(next(steps)))
        elif event["cat"] == "Node":
            nodes.append(_named_by_op(event))
        elif event["name"] == "model_run":
            runs.append([event, *nodes])
            nodes = []
    with replacing(trace) as file:
        file.write(json.dumps({"traceEvents": [e for run in runs[1:] for e in run]}).encode())
    return runs[1:]


def _steps_within(node: _Event, steps: Sequence[tuple[str, int, int]]) -> list[_Event]:
    """Our provider is one node to onnxruntime, and times its own steps, in nanoseconds."""
    return [
        node
        | {
            "name": op,
            "ts": node["ts"] + begin / 1e3,
            "dur": (end - begin) / 1e3,
            "args": {"step": at},
        }
        for at, (op, begin, end) in enumerate(steps)
    ]


def _named_by_op(event: _Event) -> _Event:
    """Trace viewers colour and total their slices by name."""
    node = event["name"].removesuffix("_kernel_time")
    return event | {"name": event["args"]["op_name"], "args": {"node": node, **event["args"]}}


def _summarise(name: str, runs: Sequence[Sequence[_Event]]) -> Phase:
    calls, microseconds = Counter[str](), Counter[str]()
    for run, *nodes in runs:
        microseconds[_BETWEEN_NODES] += run["dur"]
        start = run["ts"] + run["dur"]
        for node in reversed(nodes):
            if node["ts"] >= start and node["ts"] + node["dur"] > start:
                continue  # in the body of the Loop or If that was just counted
            start = node["ts"]
            calls[node["name"]] += 1
            microseconds[node["name"]] += node["dur"]
            microseconds[_BETWEEN_NODES] -= node["dur"]
    ops = tuple(OpTime(op, calls[op], time / 1e3) for op, time in microseconds.most_common())
    return Phase(name, len(runs), microseconds.total() / 1e3, ops)
