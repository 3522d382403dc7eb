"""From a memory budget to numbers of slots and pages, and handing those out."""

import heapq
from dataclasses import dataclass

from ssmrt.runtime.errors import InputError
from ssmrt.runtime.types.limits import Limits

_TOKENS_WITHOUT_CONTEXT_LIMIT = 1 << 21
CACHE_SLACK = 1.5
"""Copies take more than the cache holds: it evicts after it adds, and its mix of sizes varies."""

_DEFAULT_SNAPSHOTS, _FEW_SNAPSHOTS = 64, 8
_TYPICAL_TOKENS = 1024


@dataclass(frozen=True)
class Footprint:
    """The bytes that a model's state takes. Either kind may be 0."""

    slot_bytes: int
    page_bytes: int
    page_size: int
    ring_bytes: int = 0
    """What a slot needs beside its state, and no copy of it has: the ring of its last inputs."""
    head_bytes: int = 0
    """Likewise for a page: the keys and values of a prediction head."""

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size) if self.page_bytes else 0

    def bytes_for(self, tokens: int) -> int:
        return self.slot_bytes + self.pages_for(tokens) * self.page_bytes


@dataclass(frozen=True)
class Capacity:
    """The size of the pools."""

    footprint: Footprint
    slots: int
    pages: int
    device_cache_bytes: int = 0
    """What copies of slots and pages may take of a GPU's memory, beside the pools."""

    @property
    def nbytes(self) -> int:
        each = self.footprint
        slot, page = each.slot_bytes + each.ring_bytes, each.page_bytes + each.head_bytes
        return self.slots * slot + self.pages * page

    @property
    def max_length(self) -> int | None:
        """The most tokens that one sequence can have with the pools to itself."""
        return self.pages * self.footprint.page_size if self.footprint.page_bytes else None


def plan_capacity(
    footprint: Footprint, limits: Limits, free_bytes: int, context_limit: int | None
) -> Capacity:
    """Slots get what they need, up to half the budget if there are pages too; pages the rest."""
    budget = limits.state_bytes or free_bytes // 2
    # A budget that the user gives is for the state itself. Rings are working memory.
    slot_bytes = footprint.slot_bytes + (0 if limits.state_bytes else footprint.ring_bytes)
    page_bytes = footprint.page_bytes + footprint.head_bytes
    if budget < (least := slot_bytes + page_bytes):
        raise InputError(
            f"one sequence needs {least:,} bytes of state and the budget is {budget:,}; "
            "raise state_bytes or free some memory"
        )
    slots = limits.max_sequences
    if slot_bytes:
        share = min(budget // 2, budget - page_bytes) if page_bytes else budget
        slots = max(1, min(slots, share // slot_bytes))
    if not page_bytes:
        return Capacity(footprint, slots, 0)
    pages = (budget - slots * slot_bytes) // page_bytes
    if context_limit is not None:
        pages = min(pages, slots * footprint.pages_for(context_limit))
    elif limits.state_bytes is None:
        pages = min(pages, footprint.pages_for(_TOKENS_WITHOUT_CONTEXT_LIMIT))
    return Capacity(footprint, slots, pages)


def default_cache_bytes(
    footprint: Footprint, logits_bytes: int, free_host_bytes: int, device_bytes: int = 0
) -> int:
    """Room for a few dozen conversations, within an eighth of the host's free memory.

    If a GPU has `device_bytes` for at least a few, the cache stays within those. A copy that goes
    to the host instead holds up every running reply.
    """
    each = footprint.bytes_for(_TYPICAL_TOKENS) + logits_bytes
    most = min(_DEFAULT_SNAPSHOTS * each, free_host_bytes // 8)
    on_device = int(device_bytes / CACHE_SLACK)
    return min(most, on_device) if on_device >= _FEW_SNAPSHOTS * each else most


def spare_pages(capacity: Capacity) -> int:
    """The part of `device_cache_bytes` that goes to pages, as in a typical conversation."""
    footprint = capacity.footprint
    pages, total = footprint.pages_for(_TYPICAL_TOKENS), footprint.bytes_for(_TYPICAL_TOKENS)
    return capacity.device_cache_bytes * pages // max(total, 1)


class BlockAllocator:
    """Hands out slots or pages, the lowest first, so that a light load touches little memory."""

    def __init__(self, count: int, first: int = 0) -> None:
        self._end = first + count
        self._untouched = first
        self._returned: list[int] = []

    def __len__(self) -> int:
        return self._end - self._untouched + len(self._returned)

    def allocate(self) -> int:
        if self._returned:
            return heapq.heappop(self._returned)
        assert self._untouched < self._end
        self._untouched += 1
        return self._untouched - 1

    def free(self, row: int) -> None:
        heapq.heappush(self._returned, row)
