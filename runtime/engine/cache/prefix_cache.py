"""Snapshots of sequences, found again by the tokens that led to them."""

import bisect
from collections import Counter, OrderedDict
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

TOKEN_BYTES = 4
Row = NDArray[np.uint8]
"""One slot or page of every pool that has them, end to end."""


class KeptRow(Protocol):
    """A `Row`, or its like in a GPU's memory."""

    @property
    def nbytes(self) -> int: ...


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A sequence's state after some tokens. Snapshots share their full pages."""

    key: bytes
    """Those tokens, as int32."""
    slot: KeptRow | None
    pages: tuple[Row, ...]
    logits: NDArray[np.float32] | None = None
    """After the last token, if known. They let a repeated prompt skip the model altogether."""

    @property
    def length(self) -> int:
        return len(self.key) // TOKEN_BYTES


class Hit(NamedTuple):
    """The first `length` tokens of a snapshot: all of them, unless it has pages only."""

    snapshot: Snapshot
    length: int


def shared_length(a: bytes, b: bytes) -> int:
    """How many tokens two keys have in common at the start."""
    count = min(len(a), len(b)) // TOKEN_BYTES
    differs = np.frombuffer(a, np.int32, count) != np.frombuffer(b, np.int32, count)
    return int(differs.argmax()) if differs.any() else count


class PrefixCache:
    """Holds snapshots up to a number of bytes, dropping the least recently used.

    Keys are kept in order, so the key that shares most with a prompt is next to where the prompt
    would go, and so is the longest key that is a prefix of it, after a few cuts.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.nbytes = 0
        self._keys: list[bytes] = []
        self._snapshots: OrderedDict[bytes, Snapshot] = OrderedDict()
        self._page_holders: Counter[int] = Counter()

    def __len__(self) -> int:
        return len(self._keys)

    def get(self, key: bytes) -> Snapshot | None:
        if key in self._snapshots:
            self._snapshots.move_to_end(key)
        return self._snapshots.get(key)

    def nearest(self, key: bytes) -> Hit | None:
        """The snapshot whose tokens agree with `key` for longest, and for how long."""
        at = bisect.bisect_left(self._keys, key)
        neighbours = self._keys[max(at - 1, 0) : at + 1]
        hits = (Hit(self._snapshots[other], shared_length(key, other)) for other in neighbours)
        return max(hits, key=lambda hit: hit.length, default=None)

    def find(self, key: bytes) -> Hit | None:
        """The longest start of `key` whose state can be had from here."""
        nearest = self.nearest(key)
        if nearest is not None and nearest.snapshot.slot is None and nearest.length:
            self.get(nearest.snapshot.key)
            return nearest  # keys and values can be cut anywhere; a recurrent state cannot
        while at := bisect.bisect_right(self._keys, key):
            before = self._keys[at - 1]
            if key.startswith(before):
                self.get(before)
                return Hit(self._snapshots[before], len(before) // TOKEN_BYTES)
            key = key[: shared_length(key, before) * TOKEN_BYTES]
        return None

    def add(self, snapshot: Snapshot) -> None:
        if _own_bytes(snapshot) + sum(page.nbytes for page in snapshot.pages) > self.capacity:
            return
        if snapshot.key in self._snapshots:
            self._remove(snapshot.key)
        bisect.insort(self._keys, snapshot.key)
        self._snapshots[snapshot.key] = snapshot
        self.nbytes += _own_bytes(snapshot)
        for page in snapshot.pages:
            self._page_holders[id(page)] += 1
            if self._page_holders[id(page)] == 1:
                self.nbytes += page.nbytes
        while self.nbytes > self.capacity:
            self._remove(next(iter(self._snapshots)))

    def clear(self) -> None:
        for key in list(self._snapshots):
            self._remove(key)

    def _remove(self, key: bytes) -> None:
        snapshot = self._snapshots.pop(key)
        del self._keys[bisect.bisect_left(self._keys, key)]
        self.nbytes -= _own_bytes(snapshot)
        for page in snapshot.pages:
            self._page_holders[id(page)] -= 1
            if not self._page_holders[id(page)]:
                del self._page_holders[id(page)]
                self.nbytes -= page.nbytes


def _own_bytes(snapshot: Snapshot) -> int:
    arrays = (snapshot.slot, snapshot.logits)
    return len(snapshot.key) + sum(array.nbytes for array in arrays if array is not None)
