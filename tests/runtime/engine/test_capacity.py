import numpy as np
import psutil
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from ssmrt.runtime import InputError, Limits, StateSpec
from ssmrt.runtime.engine.cache.capacity import BlockAllocator, Footprint, plan_capacity
from ssmrt.runtime.engine.runners.ort_pools import HostPool


@given(slot=st.integers(0, 500), page=st.integers(0, 500), budget=st.integers(1, 20_000))
def test_the_pools_fit_the_budget_and_hold_a_sequence(slot, page, budget):
    assume(slot or page)
    footprint, limits = Footprint(slot, page, 64), Limits(state_bytes=budget, max_sequences=8)
    if budget < slot + page:
        with pytest.raises(InputError, match="raise state_bytes"):
            plan_capacity(footprint, limits, 0, None)
        return
    capacity = plan_capacity(footprint, limits, 0, None)
    assert capacity.slots * slot + capacity.pages * page <= budget
    assert 1 <= capacity.slots <= 8
    assert capacity.pages >= 1 if page else capacity.pages == 0


def test_no_more_pages_are_set_aside_than_the_context_can_fill():
    capacity = plan_capacity(Footprint(0, 10, 64), Limits(max_sequences=3), 1 << 30, 100)
    assert capacity.pages == 6


def test_the_lowest_free_row_is_taken_first():
    rows = BlockAllocator(10**9)
    assert [rows.allocate() for _ in range(4)] == [0, 1, 2, 3]
    rows.free(2)
    rows.free(0)
    assert [rows.allocate() for _ in range(3)] == [0, 2, 4]
    assert len(rows) == 10**9 - 5


def test_rows_of_a_pool_that_were_never_used_take_no_memory():
    before = psutil.Process().memory_info().rss
    pool = HostPool(StateSpec("0.ssm", np.dtype(np.float32), (1 << 18,)), 1024)
    pool.array[0] = 1
    assert pool.array.nbytes == 1 << 30
    assert psutil.Process().memory_info().rss - before < 32 << 20
