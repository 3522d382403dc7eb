"""Where a model's time goes, from onnxruntime's profiler or our provider's own trace."""

import contextlib
import json
import os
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
from ssmrt.runtime.ort.provider import PROVIDER
from ssmrt.runtime.replacing import replacing
from ssmrt.runtime.session import session_over
from ssmrt.runtime.types.limits import Limits
from ssmrt.runtime.types.sampling import Sampling
from ssmrt.runtime.types.tensors import Array

_BETWEEN_NODES = "(between nodes)"
_REGION = "(compiled region)"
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
    """Prefills `batch` random prompts, then takes `generate` steps, and writes their trace."""
    limits = Limits(max_sequences=batch, cache_bytes=0, draft_tokens=0)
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
        warm_up_steps = engine.statistics().steps
        for request in [engine.submit(ids.tolist(), sampling) for ids in prompts]:
            request.result()
        runs = _collect(engine.model, engine.statistics().steps - warm_up_steps, trace)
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
            return [_summarise("run", _collect(model, repeats, trace))]


def _collect(model: LoadedModel, count: int, trace: Path) -> list[list[_Event]]:
    """The last `count` runs, each as its own event and then its nodes'. Writes them to `trace`."""
    events = json.loads(Path(model.session.end_profiling()).read_text("utf-8", "replace"))
    if len(events) >= _MAX_EVENTS:
        raise InputError("that is too long to profile; lower --prompt, --generate or --repeats")
    target = model.placement.target
    steps = target and target.options.get("trace")
    runs = _compiled_runs(Path(steps)) if steps else _node_runs(events)
    runs = runs[-count:]
    with replacing(trace) as file:
        file.write(json.dumps({"traceEvents": [e for run in runs for e in run]}).encode())
    return runs


def _node_runs(events: Sequence[_Event]) -> list[list[_Event]]:
    runs: list[list[_Event]] = []
    nodes: list[_Event] = []
    for event in events:  # in the order in which they ended
        if event["cat"] == "Node":
            nodes.append(_named_by_op(event))
        elif event["name"] == "model_run":
            runs.append([event, *nodes])
            nodes = []
    return runs


def _compiled_runs(path: Path) -> list[list[_Event]]:
    """Our provider times its own steps, in nanoseconds, and writes a line for each run."""
    lines = [json.loads(line) for line in path.read_bytes().splitlines()]
    origin = lines[0][0][1]

    def event(at: int, name: str, begin: int, end: int) -> _Event:
        kind = {"cat": "Node", "args": {"step": at - 1}} if at else {"cat": "Session", "args": {}}
        times = {"ts": (begin - origin) / 1e3, "dur": (end - begin) / 1e3}
        return {"name": name, "ph": "X", "pid": os.getpid(), "tid": 0, **times, **kind}

    return [[event(at, *span) for at, span in enumerate(line)] for line in lines]


def _named_by_op(event: _Event) -> _Event:
    """Trace viewers colour and total their slices by name."""
    node = event["name"].removesuffix("_kernel_time")
    op = _REGION if event["args"]["op_name"].startswith(PROVIDER) else event["args"]["op_name"]
    return event | {"name": op, "args": {"node": node, **event["args"]}}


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
