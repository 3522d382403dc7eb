"""Ways to lay sequences and their state out, and the means to list and draw test cases."""

import functools
import math
from dataclasses import dataclass
from itertools import accumulate

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

CHUNK_EDGES = tuple(edge + step for edge in (16, 32, 64, 128, 256) for step in (-1, 0, 1))


def indices(*values):
    return torch.tensor(values, dtype=torch.int32)


@dataclass(frozen=True)
class Batch:
    lengths: tuple[int, ...]
    packed: bool
    # "none"; "rows": one for each sequence; "fresh rows": some start anew; "pool": with slots too
    state: str

    @property
    def tokens(self):
        return (sum(self.lengths),) if self.packed else (len(self.lengths), self.lengths[0])

    @property
    def offsets(self):
        return indices(0, *accumulate(self.lengths)) if self.packed else None

    def states(self, **rows):
        """The index inputs, and a state for each row shape. A fresh sequence's row holds NaN."""
        arguments, count = {"offsets": self.offsets}, len(self.lengths)
        if self.state == "none":
            return arguments
        size = count + 2 if self.state == "pool" else count
        pools = {name: torch.randn(size, *shape) for name, shape in rows.items()}
        if self.state == "rows":
            return arguments | pools
        slots = torch.randperm(size)[:count] if self.state == "pool" else torch.arange(count)
        past_lengths = indices(*((7, 0, 1)[b % 3] for b in range(count)))
        for pool in pools.values():
            pool[slots[past_lengths == 0]] = math.nan
        slots = slots.int() if self.state == "pool" else None
        return arguments | pools | {"slots": slots, "past_lengths": past_lengths}


def dense(batch, length, state="rows"):
    return Batch((length,) * batch, False, state)


def packed(*lengths, state="pool"):
    return Batch(lengths, True, state)


lengths = st.integers(0, 9) | st.sampled_from(CHUNK_EDGES[:9]) | st.integers(1, 80)
batches = st.builds(
    dense, st.integers(1, 3), lengths, st.sampled_from(["rows", "none"])
) | st.builds(
    Batch,
    st.lists(lengths, min_size=1, max_size=4).map(tuple),
    st.just(True),
    st.sampled_from(["pool", "fresh rows", "rows", "none"]),
)


def sizes(*usual, most=20):
    """The sizes that kernels specialise on, and small odd ones."""
    return st.sampled_from(usual) | st.integers(1, most)


def subsets(*names):
    return st.tuples(*(st.booleans() for _ in names)).map(
        lambda kept: tuple(name for name, keep in zip(names, kept, strict=True) if keep)
    )


# A failure prints its whole call, so the minutes that shrinking takes would add little.
some_examples = settings(
    max_examples=12,
    deadline=None,
    derandomize=True,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)


def cases(**makers):
    """Runs a test with each named call as its argument `call`, which back ends then share."""
    return pytest.mark.parametrize("call", makers.values(), ids=makers.keys(), indirect=True)


@functools.lru_cache(maxsize=2)
def made(maker):
    return maker()
