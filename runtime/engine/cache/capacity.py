"""From a memory budget to numbers of slots and pages, and handing those out."""

import heapq
from dataclasses import dataclass

from ssmrt.runtime.errors import InputError
from ssmrt.runtime.types.limits import Limits

_TOKENS_WITHOUT_CONTEXT_LIMIT = 1 << 21
_DEFAULT_SNAPSHOTS = 64
_TYPICAL_TOKENS = 1024


@dataclass(frozen=True)
class Footprint:
    """The bytes that a model's state takes. Either kind may be 0."""

    slot_bytes: int
    page_bytes: int
    page_size: int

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

    @property
    def nbytes(self) -> int:
        return self.slots * self.footprint.slot_bytes + self.pages * self.footprint.page_bytes

    @property
    def max_length(self) -> int | None:
        """The most tokens that one sequence can have with the pools to itself."""
        return self.pages * self.footprint.page_size if self.footprint.page_bytes else None


def plan_capacity(
    footprint: Footprint, limits: Limits, free_bytes: int, context_limit: int | None
) -> Capacity:
    """Slots get what they need, up to half the budget if there are pages too; pages the rest."""
    budget = limits.state_bytes or free_bytes // 2
    if budget < (least := footprint.bytes_for(1)):
        raise InputError(
            f"one sequence needs {least:,} bytes of state and the budget is {budget:,}; "
            "raise state_bytes or free some memory"
        )
    slots = limits.max_sequences
    if footprint.slot_bytes:
        share = min(budget // 2, budget - footprint.page_bytes) if footprint.page_bytes else budget
        slots = max(1, min(slots, share // footprint.slot_bytes))
    if not footprint.page_bytes:
        return Capacity(footprint, slots, 0)
    pages = (budget - slots * footprint.slot_bytes) // footprint.page_bytes
    if context_limit is not None:
        pages = min(pages, slots * footprint.pages_for(context_limit))
    elif limits.state_bytes is None:
        pages = min(pages, footprint.pages_for(_TOKENS_WITHOUT_CONTEXT_LIMIT))
    return Capacity(footprint, slots, pages)


def default_cache_bytes(footprint: Footprint, logits_bytes: int, free_host_bytes: int) -> int:
    """Room for a few dozen conversations, within an eighth of the host's free memory."""
    each = footprint.bytes_for(_TYPICAL_TOKENS) + logits_bytes
    return min(_DEFAULT_SNAPSHOTS * each, free_host_bytes // 8)


class BlockAllocator:
    """Hands out slots or pages, the lowest first, so that a light load touches little memory."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._untouched = 0
        self._returned: list[int] = []

    def __len__(self) -> int:
        return self._count - self._untouched + len(self._returned)

    def allocate(self) -> int:
        if self._returned:
            return heapq.heappop(self._returned)
        assert self._untouched < self._count
        self._untouched += 1
        return self._untouched - 1

    def free(self, row: int) -> None:
        heapq.heappush(self._returned, row)
