"""Dummy steps for warm-up and autotuning: shaped like the engine's, on random tokens and state."""

import itertools
import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ssmrt.runtime.engine.cache.capacity import Capacity
from ssmrt.runtime.engine.cache.rows import footprint_of, row_shape
from ssmrt.runtime.engine.placement import free_pool_memory, make_runner, stored_layout
from ssmrt.runtime.engine.runners.base import StatePools, StepInput
from ssmrt.runtime.engine.scheduler import ScheduledChunk, SequenceData
from ssmrt.runtime.ort.loaded_model import LoadedModel
from ssmrt.runtime.types.tensors import StateSpec

_SHORTEST_CONTEXT = 64
_COMMON_CONTEXT = 1024


class StepShape(NamedTuple):
    """One sequence prefills `length` tokens and the others decode. All end at `context` tokens."""

    sequences: int
    context: int
    length: int


def common_steps(sequences: int, step_tokens: int) -> list[StepShape]:
    """The steps that take most of an engine's time, the commonest first."""
    lengths = [1, step_tokens, *(n for n in (64, 16) if n < step_tokens)]
    batches = _doublings(2, min(sequences, 16))
    alone = [StepShape(1, max(_COMMON_CONTEXT, length), length) for length in lengths]
    return alone + [StepShape(batch, _COMMON_CONTEXT, 1) for batch in batches]


def all_steps(sequences: int, step_tokens: int, context: int | None) -> list[StepShape]:
    """A step in each bucket that one prompt beside running replies can fall in.

    A bucket is a power of two each of sequences, longest length, tokens and context. `context` is
    None where it plays no part.
    """
    contexts = [step_tokens + 1]
    if context is not None:
        contexts = _doublings(min(_SHORTEST_CONTEXT, context), context)
    steps: dict[tuple[int, ...], StepShape] = {}
    for reach in contexts:
        for batch, length in itertools.product(_edges(sequences), _edges(min(step_tokens, reach))):
            sizes = (batch, reach, length, batch - 1 + length)
            bucket = tuple((size - 1).bit_length() for size in sizes)
            steps.setdefault(bucket, StepShape(batch, reach, length))
    return sorted(steps.values())


def _edges(last: int) -> list[int]:
    """The largest, a middling and the smallest size of each bucket up to `last`, largest first."""
    sizes = {size for top in _doublings(1, last) for size in (top, top - top // 4, top // 2 + 1)}
    return sorted(sizes, reverse=True)


def _doublings(first: int, last: int) -> list[int]:
    """`first`, twice that and so on, ending with `last` itself."""
    sizes = itertools.takewhile(lambda size: size < last, (first << n for n in itertools.count()))
    return [*sizes, last] if last >= first else []


def run_dummy_steps(model: LoadedModel, steps: Iterable[StepShape]) -> Iterator[StepShape]:
    """Runs the steps, yielding after each. Skips those that need too much memory."""
    layout = stored_layout(model)
    footprint, random = footprint_of(layout), np.random.default_rng(0)
    budget = free_pool_memory(model) // 4
    for (count, context), group in itertools.groupby(steps, key=lambda step: step[:2]):
        if count * footprint.bytes_for(context) > budget:
            continue
        pages = footprint.pages_for(context)
        runner = make_runner(model, layout, Capacity(footprint, count, count * pages))
        _fill(runner.slots, layout.slot_states, count, random)
        _fill(runner.pages, layout.paged_states, count * pages, random)
        for step in group:
            chunks = []
            for slot, length in enumerate([1] * (count - 1) + [step.length]):
                tokens = array("i", random.integers(layout.vocabulary, size=context).tolist())
                own = array("i", range(slot * pages, (slot + 1) * pages))
                sequence = SequenceData(tokens=tokens, slot=slot, pages=own)
                chunks.append(ScheduledChunk(sequence, context - length, length, 1))
            runner.submit(StepInput(chunks, ["logits"])).wait()
            yield step
        del runner  # before the next pools are made


def _fill(
    pools: StatePools, specs: Sequence[StateSpec], rows: int, random: np.random.Generator
) -> None:
    """On zeros, a kernel that mishandles state would pass the check against the general one."""

    def random_bytes(spec: StateSpec) -> NDArray[np.uint8]:
        values = random.random(math.prod(row_shape(spec)), np.float32) - 0.5
        return values.astype(spec.dtype).view(np.uint8)

    if specs:
        distinct = [np.concatenate(list(map(random_bytes, specs))) for _ in range(min(rows, 3))]
        pools.write(range(rows), [distinct[row % len(distinct)] for row in range(rows)])
