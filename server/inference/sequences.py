"""The state of a streaming model's sequences, kept between their requests."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from ssmrt.runtime import OverloadedError
from ssmrt.server.http.errors import HttpError
from ssmrt.server.inference.batching import Tensors
from ssmrt.server.inference.requests import SequenceId
from ssmrt.server.settings import Settings


@dataclass
class _Sequence:
    state: Tensors | None = None
    """None before the first step has succeeded, and after the last."""
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    requests: int = 0
    expiry: asyncio.TimerHandle | None = None


class Sequences:
    """One client's states by sequence id. Used only on the event loop."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        clients = max(len(settings.api_keys), 1)  # so that none can take the others' room
        self._max_ids = math.ceil(settings.max_sequence_ids / clients)
        self._max_bytes = settings.max_sequence_bytes // clients
        self._open: dict[SequenceId, _Sequence] = {}
        self.nbytes = 0
        self.expired = 0

    def __len__(self) -> int:
        return len(self._open)

    def __contains__(self, key: SequenceId) -> bool:
        return key in self._open

    @asynccontextmanager
    async def turn(self, key: SequenceId, *, start: bool) -> AsyncIterator[Tensors]:
        """Waits for the sequence's earlier requests, then gives its state: empty for a start."""
        if start and key not in self._open and len(self) >= self._max_ids:
            raise OverloadedError(f"{len(self)} sequences are open; end one, or try again later")
        sequence = self._open.setdefault(key, _Sequence())
        if sequence.expiry is not None:
            sequence.expiry.cancel()
        sequence.requests += 1
        try:
            async with sequence.turn:
                if start and sequence.state is not None:
                    raise _already_open(key, self._settings)
                state = {} if start else sequence.state
                if state is None:
                    raise _unknown_sequence(key, self._settings)
                yield state
        finally:
            sequence.requests -= 1
            if sequence.requests == 0 and sequence.state is None:
                del self._open[key]
            elif sequence.requests == 0:
                loop = asyncio.get_running_loop()
                sequence.expiry = loop.call_later(self._settings.idle_seconds, self._expire, key)

    def store(self, key: SequenceId, state: Tensors | None) -> None:
        """Replaces the state, or with None ends the sequence. Call it during its turn."""
        sequence = self._open[key]
        nbytes = self.nbytes + _nbytes(state) - _nbytes(sequence.state)
        if nbytes > self._max_bytes:
            raise OverloadedError("the memory for sequences is full; end one, or try again later")
        sequence.state, self.nbytes = state, nbytes

    def _expire(self, key: SequenceId) -> None:
        self.store(key, None)
        del self._open[key]
        self.expired += 1


def _unknown_sequence(key: SequenceId, settings: Settings) -> HttpError:
    return HttpError(
        400,
        f"sequence {key!r} is not open: it never started, has ended, or was idle for "
        f"{settings.idle_seconds:g} s; begin it with sequence_start",
    )


def _already_open(key: SequenceId, settings: Settings) -> HttpError:
    return HttpError(
        409,
        f"sequence {key!r} is already open; use another id, or first end it with sequence_end, "
        f"which needs no inputs, or leave it idle for {settings.idle_seconds:g} s",
    )


def _nbytes(state: Tensors | None) -> int:
    return sum(array.nbytes for array in (state or {}).values())
