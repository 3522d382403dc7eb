"""Giving back the memory that a large run took, once the runs that follow no longer need it."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from concurrent.futures import Executor

from ssmrt.runtime import Session
from ssmrt.runtime.host import resident_memory

# Touching memory again costs about 0.3 ms for each MiB, so a little is worth keeping.
_KEPT_BYTES = 128 << 20
_DELAY_SECONDS = 1.0


class MemoryRelease:
    """Watches one model's runs from the event loop. They take turns on `thread`."""

    def __init__(self, session: Session, thread: Executor) -> None:
        self._session, self._thread = session, thread
        self._grown_bytes = 0
        self._longest_seconds = 0.0
        self._timer: asyncio.TimerHandle | None = None

    @contextlib.contextmanager
    def watching_run(self) -> Iterator[None]:
        before, started = resident_memory(), time.perf_counter()
        yield
        self._grown_bytes += max(resident_memory() - before, 0)
        if self._grown_bytes <= _KEPT_BYTES:
            return
        # A run about as long as the longest probably used the same memory, so it puts off the
        # release. Short runs do not, or a trickle of them would hold that memory for ever.
        seconds = time.perf_counter() - started
        self._longest_seconds = max(self._longest_seconds, seconds)
        if seconds >= self._longest_seconds / 4:
            if self._timer is not None:
                self._timer.cancel()
            delay = _DELAY_SECONDS + min(seconds, _DELAY_SECONDS)
            self._timer = asyncio.get_running_loop().call_later(delay, self._release)

    def _release(self) -> None:
        self._grown_bytes, self._longest_seconds, self._timer = 0, 0.0, None
        self._thread.submit(self._session.release_memory)
