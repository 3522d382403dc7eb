"""Timing a model as a user meets it: through `Generator` or `Session`, sampling included."""

import contextlib
import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ssmrt.runtime.errors import InputError
from ssmrt.runtime.generator import Generator
from ssmrt.runtime.session import Session
from ssmrt.runtime.types.request import Request
from ssmrt.runtime.types.sampling import Sampling
from ssmrt.runtime.types.tensors import Array

_SECONDS_PER_REPEAT = 0.3


@dataclass(frozen=True)
class GenerationSpeed:
    """Rates are summed over the batch. Each figure is the best of its repeats."""

    prefill_tokens_per_s: float
    decode_tokens_per_s: float
    time_to_first_token_ms: float


@dataclass(frozen=True)
class RunSpeed:
    best_ms: float
    median_ms: float
    runs: int


def time_generation(
    generator: Generator, *, prompt: int, generate: int, batch: int, repeats: int, vocabulary: int
) -> GenerationSpeed:
    """Times `batch` random prompts, then `generate` steps in which all of them sample a token."""
    random = np.random.default_rng()  # unseeded, so that no prefix cache has seen these prompts
    _time_once(generator, random.integers(vocabulary, size=(batch, min(prompt, 8))), 1)
    passes = [
        _time_once(generator, random.integers(vocabulary, size=(batch, prompt)), generate)
        for _ in range(repeats)
    ]
    first, prefill, decode = map(min, zip(*passes, strict=True))
    return GenerationSpeed(batch * prompt / prefill, batch * generate / decode, 1e3 * first)


def _time_once(generator: Generator, prompts: Array, steps: int) -> tuple[float, float, float]:
    """Seconds to the first token, to every prompt's first token, and from there to the end."""
    # Prompts that are prefilled early keep decoding until the last one has had its steps.
    spare = Sampling(max_tokens=steps + 1 + prompts.size, temperature=0, ignore_end_tokens=True)
    exact = Sampling(max_tokens=steps + 1, temperature=0, ignore_end_tokens=True)
    with contextlib.ExitStack() as stack:
        times = [time.perf_counter()]
        requests = [
            stack.enter_context(generator.submit(ids, sampling))
            for ids, sampling in zip(prompts, [spare] * (len(prompts) - 1) + [exact], strict=True)
        ]
        for request in requests:
            sampled = _read_first(request)
            times.append(time.perf_counter())
        sampled += len(requests[-1].result().token_ids)
        end = time.perf_counter()
    sampled_by_others = [len(request.result().token_ids) + 1 for request in requests[:-1]]
    if min([sampled, *sampled_by_others]) <= steps:
        raise InputError("the model's context ends before that; lower --prompt or --generate")
    return times[1] - times[0], times[-1] - times[0], end - times[-1]


def _read_first(request: Request) -> int:
    return next((len(chunk.token_ids) for chunk in request if chunk.token_ids), 0)


def example_inputs(session: Session, batch: int, length: int) -> dict[str, Array]:
    """Random inputs. A free first axis has size `batch`, and any other free axis `length`."""
    random = np.random.default_rng(0)
    states = {state.past for state in session.states}
    inputs = {}
    for spec in session.inputs:
        if spec.name in states:
            continue
        if spec.shape is None or spec.dtype is None or spec.dtype == object:
            raise InputError(f"input '{spec.name}' cannot be made up; give --input")
        free = [batch] + [length] * len(spec.shape)
        shape = [d if isinstance(d, int) else free[axis] for axis, d in enumerate(spec.shape)]
        values = np.ones(shape) if spec.dtype.kind in "iub" else random.standard_normal(shape)
        inputs[spec.name] = np.asarray(values).astype(spec.dtype)
    return inputs


def time_runs(session: Session, inputs: Mapping[str, Array], repeats: int) -> RunSpeed:
    """Times at least `repeats` runs after a warm-up, and more of a quick model."""
    session.run(inputs)
    times: list[float] = []
    deadline = time.perf_counter() + repeats * _SECONDS_PER_REPEAT
    while len(times) < repeats or time.perf_counter() < deadline:
        start = time.perf_counter()
        session.run(inputs)
        times.append(time.perf_counter() - start)
    return RunSpeed(1e3 * min(times), 1e3 * statistics.median(times), len(times))
