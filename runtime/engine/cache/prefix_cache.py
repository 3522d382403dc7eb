"""Snapshots of sequences, found again by the tokens that led to them.

A hit shows in `cached_tokens` and in the time to the first token, so it tells a caller something
about earlier prompts. Two rules bound that. A lookup sees only the snapshots of its own scope. And
prompts are compared in whole blocks, except that a snapshot also matches at its very end, so a
caller cannot lengthen a hit by guessing one token at a time.
"""

import bisect
import hashlib
from collections import Counter, OrderedDict
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ssmrt.runtime.errors import InputError

TOKEN_BYTES = 4
BLOCK_TOKENS = 16
Row = NDArray[np.uint8]
"""One slot or page of every pool that has them, end to end."""


class SavedRow(Protocol):
    """A copy of a slot or a page: a `Row`, or a buffer in a GPU's memory."""

    @property
    def nbytes(self) -> int: ...


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A sequence's state after some tokens. Snapshots share their full pages."""

    key: bytes
    """Those tokens, as int32."""
    slot: SavedRow | None
    pages: tuple[SavedRow, ...]
    logits: NDArray[np.float32] | None = None
    """After the last token, if known. They let a repeated prompt skip the model altogether."""
    scope: bytes = b""

    @property
    def length(self) -> int:
        return len(self.key) // TOKEN_BYTES


class Hit(NamedTuple):
    """The first `length` tokens of a snapshot: all of them, unless it has pages only."""

    snapshot: Snapshot
    length: int


def scope_of(cache_salt: str | None) -> bytes:
    """The part of the cache that a salt names. Its size does not depend on the salt's."""
    if cache_salt is None:
        return b""
    if not isinstance(cache_salt, str):
        raise InputError(f"cache_salt must be a string, not {type(cache_salt).__name__}")
    return hashlib.sha256(cache_salt.encode(errors="surrogatepass")).digest()


def whole_blocks(length: int) -> int:
    """`length` rounded down to a block boundary."""
    return length - length % BLOCK_TOKENS


def shared_length(a: bytes, b: bytes) -> int:
    """How many tokens two keys have in common at the start."""
    count = min(len(a), len(b)) // TOKEN_BYTES
    differs = np.frombuffer(a, np.int32, count) != np.frombuffer(b, np.int32, count)
    return int(differs.argmax()) if differs.any() else count


class PrefixCache:
    """Holds snapshots up to a number of bytes, dropping the least recently used.

    A scope's keys are kept in order, so the key that shares most with a prompt is next to where the
    prompt would go, and so is the longest key that is a prefix of it, after a few cuts.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.nbytes = 0
        self._keys: dict[bytes, list[bytes]] = {}
        self._snapshots: OrderedDict[tuple[bytes, bytes], Snapshot] = OrderedDict()
        self._page_holders: Counter[int] = Counter()

    def __len__(self) -> int:
        return len(self._snapshots)

    def get(self, key: bytes, scope: bytes = b"") -> Snapshot | None:
        """The snapshot after exactly these tokens."""
        return self._use(key, scope) if (scope, key) in self._snapshots else None

    def branch_point(self, key: bytes, scope: bytes = b"") -> int:
        """The last block boundary up to which some snapshot's tokens agree with `key`."""
        keys = self._keys.get(scope, [])
        at = bisect.bisect_left(keys, key)
        shared = (shared_length(key, other) for other in keys[max(at - 1, 0) : at + 1])
        return whole_blocks(max(shared, default=0))

    def find(self, key: bytes, scope: bytes = b"") -> Hit | None:
        """The longest start of `key` whose state can be had from here."""
        keys = self._keys.get(scope, [])
        whole = _longest_prefix(keys, key)
        cut = key[: self.branch_point(key, scope) * TOKEN_BYTES]
        if len(cut) > len(whole):
            longer = keys[bisect.bisect_left(keys, cut)]
            # A KV cache can be cut short; a recurrent state cannot.
            if self._snapshots[scope, longer].slot is None:
                return Hit(self._use(longer, scope), len(cut) // TOKEN_BYTES)
        return Hit(self._use(whole, scope), len(whole) // TOKEN_BYTES) if whole else None

    def add(self, snapshot: Snapshot) -> None:
        if _own_bytes(snapshot) + sum(page.nbytes for page in snapshot.pages) > self.capacity:
            return
        place = snapshot.scope, snapshot.key
        if place in self._snapshots:
            self._remove(*place)
        bisect.insort(self._keys.setdefault(snapshot.scope, []), snapshot.key)
        self._snapshots[place] = snapshot
        self.nbytes += _own_bytes(snapshot)
        for page in snapshot.pages:
            self._page_holders[id(page)] += 1
            if self._page_holders[id(page)] == 1:
                self.nbytes += page.nbytes
        self.make_room(0)

    def make_room(self, nbytes: int) -> bool:
        """Drops snapshots until this many more bytes fit, unless they never would."""
        while self.capacity - self.nbytes < nbytes <= self.capacity:
            self._remove(*next(iter(self._snapshots)))
        return nbytes <= self.capacity

    def clear(self) -> None:
        for place in list(self._snapshots):
            self._remove(*place)

    def _use(self, key: bytes, scope: bytes) -> Snapshot:
        self._snapshots.move_to_end((scope, key))
        return self._snapshots[scope, key]

    def _remove(self, scope: bytes, key: bytes) -> None:
        snapshot, keys = self._snapshots.pop((scope, key)), self._keys[scope]
        del keys[bisect.bisect_left(keys, key)]
        if not keys:
            del self._keys[scope]
        self.nbytes -= _own_bytes(snapshot)
        for page in snapshot.pages:
            self._page_holders[id(page)] -= 1
            if not self._page_holders[id(page)]:
                del self._page_holders[id(page)]
                self.nbytes -= page.nbytes


def _longest_prefix(keys: list[bytes], key: bytes) -> bytes:
    """The longest of the sorted `keys` that `key` starts with; empty if there is none."""
    while at := bisect.bisect_right(keys, key):
        if key.startswith(before := keys[at - 1]):
            return before
        key = key[: shared_length(key, before) * TOKEN_BYTES]
    return b""


def _own_bytes(snapshot: Snapshot) -> int:
    arrays = (snapshot.slot, snapshot.logits)
    return len(snapshot.key) + sum(array.nbytes for array in arrays if array is not None)
