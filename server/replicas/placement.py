"""Which replica gets a request. Plain data: nothing here knows Ray."""

import itertools
import time
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from ssmrt.server.http.errors import HttpError
from ssmrt.server.replicas.prefixes import SHORTEST_PREFIX, Prefix

HEARTBEAT_SECONDS = 1

_SILENT_SECONDS = 3 * HEARTBEAT_SECONDS
_REMEMBERED_PREFIXES = 1 << 17  # about 30 MB
# How many more open requests than the least busy replica one may have, and still be chosen for
# its cache. New conversations with one system prompt must spread, so they get less.
_SLACK_FOR_A_CONVERSATION = 16
_SLACK_FOR_A_SHARED_PREFIX = 1


@dataclass
class Member:
    """One replica, as the front sees it."""

    index: int
    up: bool = True
    losses: int = 0
    open_requests: int = 0
    last_chosen: int = 0
    heard: float = field(default_factory=time.monotonic)
    """When its last heartbeat came. Ray takes far longer to give up on a node that is cut off."""

    @property
    def answers(self) -> bool:
        return self.up and time.monotonic() - self.heard < _SILENT_SECONDS


@dataclass(frozen=True, slots=True)
class _Cached:
    member: Member
    losses: int
    was_whole: bool
    """Whether a request ended with this prefix, so that a longer one continues it."""


@dataclass(frozen=True)
class _Home:
    member: Member
    losses: int
    """The member's, when the sequence started. A replacement holds none of its state."""
    last_used: float


class Placement:
    def __init__(self, count: int, idle_seconds: float) -> None:
        self.members = [Member(index) for index in range(count)]
        self._idle_seconds = idle_seconds
        self._homes: OrderedDict[Hashable, _Home] = OrderedDict()
        self._cached: OrderedDict[bytes, _Cached] = OrderedDict()
        self._turns = itertools.count(1)

    def any_member(self) -> Member:
        """The least busy replica; of equals, the one that has waited longest."""
        return self.member_for(())

    def member_for(self, prefixes: Sequence[Prefix]) -> Member:
        """The replica that has a prompt's longest prefix, unless that is short or it is busy."""
        up = [member for member in self.members if member.up]
        if not up:
            raise HttpError(503, "no replica is running; try again shortly")
        idlest = min(up, key=lambda m: (not m.answers, m.open_requests, m.last_chosen))
        member = self._holder(prefixes, idlest.open_requests) or idlest
        member.last_chosen = next(self._turns)
        self.remember(prefixes, member)
        return member

    def remember(self, prefixes: Sequence[Prefix], member: Member) -> None:
        for prefix in prefixes:
            self._cached[prefix.key] = _Cached(member, member.losses, prefix is prefixes[-1])
            self._cached.move_to_end(prefix.key)
        while len(self._cached) > _REMEMBERED_PREFIXES:
            self._cached.popitem(last=False)

    def _holder(self, prefixes: Sequence[Prefix], least_open: int) -> Member | None:
        for prefix in reversed(prefixes):
            cached = self._cached.get(prefix.key)
            if cached is None or cached.losses != cached.member.losses:
                continue
            if cached.was_whole and prefix is not prefixes[-1]:
                slack = _SLACK_FOR_A_CONVERSATION
            elif prefix.size >= max(prefixes[-1].size / 2, SHORTEST_PREFIX):
                slack = _SLACK_FOR_A_SHARED_PREFIX
            else:
                return None
            has_room = cached.member.open_requests <= least_open + slack
            return cached.member if has_room and cached.member.answers else None
        return None

    def home_of(self, sequence: Hashable, *, start: bool) -> Member | None:
        """The replica that holds the sequence, if any does."""
        oldest = time.monotonic() - self._idle_seconds
        while self._homes and next(iter(self._homes.values())).last_used < oldest:
            self._homes.popitem(last=False)
        home = self._homes.get(sequence)
        if home is None or (home.losses != home.member.losses and start):
            return None
        if home.losses != home.member.losses:
            raise sequence_lost()
        return home.member

    def keep(self, sequence: Hashable, member: Member) -> None:
        self._homes[sequence] = _Home(member, member.losses, time.monotonic())
        self._homes.move_to_end(sequence)

    def forget(self, sequence: Hashable) -> None:
        self._homes.pop(sequence, None)

    def lose(self, member: Member) -> None:
        member.up = False
        member.losses += 1


def sequence_lost() -> HttpError:
    return HttpError(410, "the sequence was lost with its replica; begin it with sequence_start")
