"""A request in flight: a queue of chunks from the engine, or a server, to the reader."""

import asyncio
import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

from ssmrt.runtime.errors import SsmrtError
from ssmrt.runtime.types.results import Chunk, Result


@dataclass(eq=False)
class _Channel:
    """What the two ends share. The producer holds only this, so a dropped request is collected."""

    chunks: deque[Chunk] = field(default_factory=deque)
    lock: "threading.RLock" = field(default_factory=threading.RLock)
    changed: threading.Condition = field(init=False)
    is_awaited: bool = False
    """Whether a thread waits for `changed`. Notifying nobody is slow enough to show in a batch."""
    finished: threading.Event = field(default_factory=threading.Event)
    """Unlike `changed`, wakes nobody for each token."""
    waiter: asyncio.Future[None] | None = None
    error: SsmrtError | None = None
    cancelled: bool = False
    on_cancel: Callable[[], None] | None = None

    def __post_init__(self) -> None:
        self.changed = threading.Condition(self.lock)

    def cancel(self) -> None:
        """Takes no lock, since garbage collection may call it anywhere."""
        on_cancel = self.on_cancel
        if not (self.cancelled or self.finished.is_set()):
            self.cancelled = True
            if on_cancel is not None:
                on_cancel()


class Request:
    """Yields chunks as they are made, to `for` or to `async for`, for one reader.

    Chunks wait here until they are read, so a slow reader holds up nobody. If the request fails,
    reading raises the error after the chunks that came before it. Leaving a `with` block, or
    dropping the request, cancels whatever is unfinished.
    """

    def __init__(self, n: int = 1, prompt_ids: Sequence[int] = ()) -> None:
        self.n = n
        self._prompt_ids = prompt_ids
        self._channel = _Channel()
        self._result: Result | None = None
        self._joining = threading.Lock()

    @functools.cached_property
    def prompt_ids(self) -> tuple[int, ...]:
        """The tokenized prompt; empty when a server does the tokenizing."""
        return tuple(self._prompt_ids)

    @property
    def prompt_length(self) -> int:
        return len(self._prompt_ids)

    @property
    def done(self) -> bool:
        """Whether the last chunk has been made, though perhaps not read."""
        return self._channel.finished.is_set()

    @property
    def cancelled(self) -> bool:
        return self._channel.cancelled

    def cancel(self) -> None:
        """Stops the work within a step. Never blocks; harmless on a finished request."""
        self._channel.cancel()

    def result(self) -> Result:
        """Waits for the end and joins the chunks not read so far. Later calls give the same."""
        with self:
            self._channel.finished.wait()
        with self._joining:
            if self._result is None:
                self._result = Result.from_chunks(self, self.n)
            return self._result

    async def result_async(self) -> Result:
        """`result` for asyncio. Cancelling the awaiting task cancels the request."""
        with self:
            while (change := self._next_change(unless_readable=False)) is not None:
                await change
        return self.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        self.cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        channel = self._channel
        with channel.lock:
            while not channel.chunks and not self.done:
                channel.is_awaited = True
                channel.changed.wait()
            if channel.chunks:
                return channel.chunks.popleft()
        raise channel.error or StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        while (change := self._next_change(unless_readable=True)) is not None:
            await change
        if self._channel.chunks:
            return self._channel.chunks.popleft()
        raise self._channel.error or StopAsyncIteration

    def _next_change(self, *, unless_readable: bool) -> asyncio.Future[None] | None:
        """A future for the next chunk or the end; None if there is nothing to wait for."""
        channel = self._channel
        with channel.lock:
            if self.done or (unless_readable and channel.chunks):
                return None
            channel.waiter = asyncio.get_running_loop().create_future()
            return channel.waiter


class Producer:
    """The writing end of a request, held by the engine or by a connection to a server."""

    def __init__(self, request: Request, on_cancel: Callable[[], None] | None = None) -> None:
        """`on_cancel` runs on the canceller's thread, perhaps twice, and must not block.

        The producer must still call `finish`.
        """
        self._channel = request._channel
        self._channel.on_cancel = on_cancel

    @property
    def cancelled(self) -> bool:
        return self._channel.cancelled

    def cancel(self) -> None:
        """As if the reader had."""
        self._channel.cancel()

    def put(self, chunk: Chunk) -> None:
        channel = self._channel
        with channel.lock:
            if not channel.finished.is_set():
                channel.chunks.append(chunk)
                self._wake_reader()

    def finish(self, error: SsmrtError | None = None) -> None:
        """Ends the stream. Only the first call counts."""
        channel = self._channel
        with channel.lock:
            if not channel.finished.is_set():
                channel.error, channel.on_cancel = error, None
                channel.finished.set()
                self._wake_reader()

    def _wake_reader(self) -> None:
        channel = self._channel
        if channel.is_awaited:
            channel.is_awaited = False
            channel.changed.notify_all()
        waiter, channel.waiter = channel.waiter, None
        if waiter is not None:
            with contextlib.suppress(RuntimeError):  # the reader's loop has closed
                waiter.get_loop().call_soon_threadsafe(_resolve, waiter)


def _resolve(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
