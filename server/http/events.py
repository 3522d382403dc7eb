"""Server-sent events."""

import asyncio
from collections.abc import AsyncIterator

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ssmrt.runtime import SsmrtError
from ssmrt.server.http.errors import as_http, error_json
from ssmrt.server.http.exchange import exchange_of
from ssmrt.server.http.gateway import route_path

_END = ""
_EVENTS_PER_WRITE = 256
# JSON allows these three raw, but a client that reads with str.splitlines would split on them.
_ESCAPES = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class EventStream(Response):
    """Sends each string as one event. An error becomes the last event, in the route's format."""

    media_type = "text/event-stream"

    def __init__(self, events: AsyncIterator[str]) -> None:
        self._events, self.status_code, self.background = events, 200, None
        self.init_headers({"Cache-Control": "no-store", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Events that are ready together go out in one write, so a fast model cannot outrun us."""
        ready = asyncio.Queue[str](_EVENTS_PER_WRITE)
        collector = asyncio.create_task(self._collect(scope, ready))
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            more = True
            while more:
                events = [await ready.get(), *(ready.get_nowait() for _ in range(ready.qsize()))]
                more = events[-1] != _END
                text = "".join(f"data: {event}\n\n" for event in events if event != _END)
                if not more:
                    await collector  # a fault in it must not pass for a finished stream
                body = text.translate(_ESCAPES).encode()
                await send({"type": "http.response.body", "body": body, "more_body": more})
        finally:
            collector.cancel()

    async def _collect(self, scope: Scope, ready: asyncio.Queue[str]) -> None:
        try:
            async for event in self._events:
                await ready.put(event)
        except SsmrtError as error:
            exchange_of(scope).outcome = as_http(error).status
            await ready.put(error_json(route_path(scope), error))
        except Exception:
            await ready.put(_END)
            raise
        await ready.put(_END)
