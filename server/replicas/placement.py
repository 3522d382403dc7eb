"""Which replica gets a request. Plain data: nothing here knows Ray."""

import itertools
import time
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

from ssmrt.server.http.errors import HttpError


@dataclass
class Member:
    """One replica, as the front sees it."""

    index: int
    up: bool = True
    losses: int = 0
    open_requests: int = 0
    last_chosen: int = 0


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
        self._turns = itertools.count(1)

    def any_member(self) -> Member:
        """The least busy replica; of equals, the one that has waited longest."""
        up = [member for member in self.members if member.up]
        if not up:
            raise HttpError(503, "no replica is running; try again shortly")
        member = min(up, key=lambda member: (member.open_requests, member.last_chosen))
        member.last_chosen = next(self._turns)
        return member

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
