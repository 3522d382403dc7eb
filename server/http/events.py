"""Server-sent events."""

import asyncio
from collections.abc import AsyncIterator
from typing import NamedTuple

import pydantic_core
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ssmrt.runtime import SsmrtError
from ssmrt.server.http.errors import as_http, error_json
from ssmrt.server.http.exchange import exchange_of
from ssmrt.server.http.gateway import route_path

_END = ""
_EVENTS_PER_WRITE = 256
_KEEP_ALIVE_SECONDS = 15
# JSON allows these three raw, but a client that reads with str.splitlines would split on them.
_ESCAPES = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


MAY_STREAM: dict[int | str, dict[str, object]] = {200: {"content": {"text/event-stream": {}}}}
"""The `responses` of a route that answers with JSON or with events."""


class Event(NamedTuple):
    name: str | None
    data: str


def typed_event(kind: str, /, **fields: object) -> Event:
    """An event whose name is also the "type" in its JSON."""
    return Event(kind, pydantic_core.to_json({"type": kind, **fields}).decode())


class EventStream(Response):
    """Sends events, of which a string is one with no name.

    An error becomes the last event, in the route's format. With `keep_alive`, a comment goes
    out now and then, as a proxy would take a long silence for a dead connection.
    """

    media_type = "text/event-stream"

    def __init__(
        self,
        events: AsyncIterator[str | Event],
        *,
        error_name: str | None = None,
        keep_alive: bool = False,
    ) -> None:
        self._error_name, self._keep_alive = error_name, keep_alive
        self._events, self.status_code, self.background = events, 200, None
        self.init_headers({"Cache-Control": "no-store", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Events that are ready together go out in one write, so a fast model cannot outrun us."""
        ready = asyncio.Queue[str](_EVENTS_PER_WRITE)
        collector = asyncio.create_task(self._collect(scope, ready))
        pulse = asyncio.create_task(_pulse(ready)) if self._keep_alive else collector
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            more = True
            while more:
                events = [await ready.get(), *(ready.get_nowait() for _ in range(ready.qsize()))]
                more, text = _END not in events, "".join(events)
                if not more:
                    await collector  # a fault in it must not pass for a finished stream
                body = text.translate(_ESCAPES).encode()
                await send({"type": "http.response.body", "body": body, "more_body": more})
        finally:
            collector.cancel()
            pulse.cancel()

    async def _collect(self, scope: Scope, ready: asyncio.Queue[str]) -> None:
        try:
            async for event in self._events:
                await ready.put(_framed(Event(None, event) if isinstance(event, str) else event))
        except SsmrtError as error:
            exchange_of(scope).outcome = as_http(error).status
            await ready.put(_framed(Event(self._error_name, error_json(route_path(scope), error))))
        except Exception:
            await ready.put(_END)
            raise
        await ready.put(_END)


def _framed(event: Event) -> str:
    name = "" if event.name is None else f"event: {event.name}\n"
    return f"{name}data: {event.data}\n\n"


async def _pulse(ready: asyncio.Queue[str]) -> None:
    while True:
        await asyncio.sleep(_KEEP_ALIVE_SECONDS)
        await ready.put(": keep-alive\n\n")
