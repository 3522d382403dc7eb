"""From a memory budget to numbers of slots and pages, and handing those out."""

import heapq
from dataclasses import dataclass, replace

from ssmrt.runtime.errors import InputError
from ssmrt.runtime.types.limits import Limits

_TOKENS_WITHOUT_CONTEXT_LIMIT = 1 << 21
# Copies take more than the cache holds: running sequences keep pages, and its mix of sizes varies.
_CACHE_SLACK = 1.5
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
    spare_slots: int = 0
    spare_pages: int = 0
    """The copies that a GPU may keep beside them. Spare slots take memory only once used."""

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
    on_device = int(device_bytes / _CACHE_SLACK)
    return min(most, on_device) if on_device >= _FEW_SNAPSHOTS * each else most


def with_spare_rows(capacity: Capacity, device_bytes: int, cache_bytes: int) -> Capacity:
    """Pages get their share of a typical conversation, in as much as the cache can use."""
    each = capacity.footprint
    useful = min(device_bytes, int(_CACHE_SLACK * cache_bytes))
    pages = useful * each.pages_for(_TYPICAL_TOKENS) // max(each.bytes_for(_TYPICAL_TOKENS), 1)
    slots = (device_bytes - pages * each.page_bytes) // max(each.slot_bytes, 1)
    return replace(capacity, spare_slots=slots, spare_pages=pages)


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
