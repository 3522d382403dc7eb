"""Steps like those that the engine takes, on random tokens and pools of their own."""

import itertools
import math
from array import array
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ssmrt.runtime.engine.cache.capacity import Capacity
from ssmrt.runtime.engine.cache.state_pools import Pool, PoolGroup, footprint_of, row_shape
from ssmrt.runtime.engine.placement import pool_gpu
from ssmrt.runtime.engine.runner import make_runner
from ssmrt.runtime.engine.scheduler import Piece, Sequence
from ssmrt.runtime.host import available_memory
from ssmrt.runtime.ort.loaded_model import LoadedModel

_SHORTEST_CONTEXT = 64
_COMMON_CONTEXT = 1024


class Step(NamedTuple):
    """One sequence reads `length` tokens and the others one each. All end at `context` tokens."""

    sequences: int
    context: int
    length: int


def common_steps(sequences: int, step_tokens: int) -> list[Step]:
    """The steps that take most of an engine's time, the commonest first."""
    lengths = [1, step_tokens, *(n for n in (64, 16) if n < step_tokens)]
    batches = _doublings(2, min(sequences, 16))
    alone = [Step(1, max(_COMMON_CONTEXT, length), length) for length in lengths]
    return alone + [Step(batch, _COMMON_CONTEXT, 1) for batch in batches]


def all_steps(sequences: int, step_tokens: int, context: int | None) -> list[Step]:
    """A step in each bucket that one prompt beside running replies can fall in.

    A bucket is a power of two each of sequences, longest length, tokens and context. `context` is
    None where it plays no part.
    """
    contexts = [step_tokens + 1]
    if context is not None:
        contexts = _doublings(min(_SHORTEST_CONTEXT, context), context)
    steps: dict[tuple[int, ...], Step] = {}
    for reach in contexts:
        for batch, length in itertools.product(_edges(sequences), _edges(min(step_tokens, reach))):
            sizes = (batch, reach, length, batch - 1 + length)
            bucket = tuple((size - 1).bit_length() for size in sizes)
            steps.setdefault(bucket, Step(batch, reach, length))
    return sorted(steps.values())


def _edges(last: int) -> list[int]:
    """The largest, a middling and the smallest size of each bucket up to `last`, largest first."""
    sizes = {size for top in _doublings(1, last) for size in (top, top - top // 4, top // 2 + 1)}
    return sorted(sizes, reverse=True)


def _doublings(first: int, last: int) -> list[int]:
    """`first`, twice that and so on, ending with `last` itself."""
    sizes = itertools.takewhile(lambda size: size < last, (first << n for n in itertools.count()))
    return [*sizes, last] if last >= first else []


def rehearse(model: LoadedModel, steps: Iterable[Step]) -> Iterator[Step]:
    """Runs the steps, yielding after each. One whose state would strain the memory is left out."""
    layout, gpu = model.layout, pool_gpu(model)
    assert layout is not None
    footprint, random = footprint_of(layout), np.random.default_rng(0)
    budget = (gpu.free_memory() if gpu else available_memory()) // 4
    for (count, context), group in itertools.groupby(steps, key=lambda step: step[:2]):
        if count * footprint.bytes_for(context) > budget:
            continue
        pages = footprint.pages_for(context)
        runner = make_runner(model, layout, Capacity(footprint, count, count * pages), gpu)
        _fill(runner.slots, count, random)
        _fill(runner.pages, count * pages, random)
        for step in group:
            pieces = []
            for slot, length in enumerate([1] * (count - 1) + [step.length]):
                tokens = array("i", random.integers(layout.vocabulary, size=context).tolist())
                own = list(range(slot * pages, (slot + 1) * pages))
                sequence = Sequence(tokens=tokens, slot=slot, pages=own, consumed=context - length)
                pieces.append(Piece(sequence, length, 1))
            runner.run(pieces)
            yield step
        del runner  # before the next pools are made


def _fill(group: PoolGroup[Pool], rows: int, random: np.random.Generator) -> None:
    """On zeros, a kernel that mishandles state would pass the check against the general one."""
    for pool in group.pools:
        size = math.prod(row_shape(pool.spec))
        values = (random.random(size + rows, np.float32) - 0.5).astype(pool.spec.dtype)
        pool.write(range(rows), [values[row : row + size].view(np.uint8) for row in range(rows)])
