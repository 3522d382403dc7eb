"""Server-sent events."""

from collections.abc import AsyncIterator

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ssmrt.runtime import SsmrtError
from ssmrt.server.errors import as_http, error_json
from ssmrt.server.exchange import exchange_of
from ssmrt.server.gateway import route_path


class EventStream(Response):
    """Sends each string as one event. An error becomes the last event, in the route's format."""

    media_type = "text/event-stream"

    def __init__(self, events: AsyncIterator[str]) -> None:
        self._events, self.status_code, self.background = events, 200, None
        self.init_headers({"Cache-Control": "no-store", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(data: str) -> None:
            body = f"data: {data}\n\n".encode()
            await send({"type": "http.response.body", "body": body, "more_body": True})

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        try:
            async for event in self._events:
                await write(event.translate(_ESCAPES))
        except SsmrtError as error:
            exchange_of(scope).outcome = as_http(error).status
            await write(error_json(route_path(scope), error).translate(_ESCAPES))
        await send({"type": "http.response.body", "body": b""})


# JSON allows these three raw, but a client that reads with str.splitlines would split on them.
_ESCAPES = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
