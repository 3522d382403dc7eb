"""A request in flight: the hand-over between whatever generates and whoever reads."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable
from typing import Self

from ssmrt.runtime.errors import SsmrtError
from ssmrt.runtime.results import Chunk, Result


class Request:
    """Yields chunks as they are made, to `for` or to `async for`, for one reader.

    Chunks wait here until they are read, so a slow reader holds up nobody. If the request fails,
    reading raises the error after the chunks that came before it. Leaving a `with` block cancels
    whatever is unfinished.
    """

    def __init__(self, n: int = 1, prompt_ids: tuple[int, ...] = ()) -> None:
        self.n = n
        self.prompt_ids = prompt_ids
        """The tokenized prompt; empty when a server does the tokenizing."""
        self._chunks: deque[Chunk] = deque()
        self._changed = threading.Condition()  # re-entrant: garbage collection may call `cancel`
        self._waiter: asyncio.Future[None] | None = None
        self._error: SsmrtError | None = None
        self._done = False
        self._finished = threading.Event()  # unlike `_changed`, wakes nobody for each token
        self._cancelled = False
        self._on_cancel: Callable[[], None] | None = None

    @property
    def done(self) -> bool:
        """Whether the last chunk has been made, though perhaps not read."""
        return self._done

    @property
    def cancelled(self) -> bool:
        return self._cancelled

    def cancel(self) -> None:
        """Stops the work within a step. Never blocks; harmless on a finished request."""
        with self._changed:
            if self._done or self._cancelled:
                return
            self._cancelled = True
            on_cancel = self._on_cancel
        if on_cancel is not None:
            on_cancel()

    def result(self) -> Result:
        """Waits for the end and joins the chunks not read so far."""
        with self:
            self._finished.wait()
            return Result.from_chunks(self, self.n)

    async def result_async(self) -> Result:
        """`result` for asyncio. Cancelling the awaiting task cancels the request."""
        with self:
            return Result.from_chunks([chunk async for chunk in self], self.n)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        with self._changed:
            while not self._chunks and not self._done:
                self._changed.wait()
            if self._chunks:
                return self._chunks.popleft()
        raise self._error or StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        while True:
            with self._changed:
                if self._chunks:
                    return self._chunks.popleft()
                if self._done:
                    raise self._error or StopAsyncIteration
                waiter = self._waiter = asyncio.get_running_loop().create_future()
            await waiter


class Producer:
    """The writing end of a request, held by the engine or by a connection to a server."""

    def __init__(self, request: Request, on_cancel: Callable[[], None] | None = None) -> None:
        """`on_cancel` runs on the canceller's thread; the producer must still call `finish`."""
        self.request = request
        request._on_cancel = on_cancel

    def put(self, chunk: Chunk) -> None:
        request = self.request
        with request._changed:
            if not request._done:
                request._chunks.append(chunk)
                self._wake_reader()

    def finish(self, error: SsmrtError | None = None) -> None:
        """Ends the stream. Only the first call counts."""
        request = self.request
        with request._changed:
            if not request._done:
                request._done, request._error, request._on_cancel = True, error, None
                request._finished.set()
                self._wake_reader()

    def _wake_reader(self) -> None:
        request = self.request
        request._changed.notify_all()
        waiter, request._waiter = request._waiter, None
        if waiter is not None:
            with contextlib.suppress(RuntimeError):  # the reader's loop has closed
                waiter.get_loop().call_soon_threadsafe(_resolve, waiter)


def _resolve(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
