"""What every request passes through: its id, access checks, limits, and a watch on its client.

A route runs as a task that is cancelled when the client leaves, so no route has to look.
"""

import asyncio
import contextlib
import logging
import re
import secrets
import time
import traceback

from opentelemetry import propagate, trace
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ssmrt.runtime import SsmrtError
from ssmrt.runtime.host import release_free_memory
from ssmrt.server.http.access import check_host, check_origin, identify_client
from ssmrt.server.http.bodies import read_body
from ssmrt.server.http.errors import HttpError, as_http, error_response, without_frames
from ssmrt.server.http.exchange import CLIENT_KEY, PROTOCOL_KEY, SCOPE_KEY, Exchange
from ssmrt.server.observability.logs import log_request, reason_of
from ssmrt.server.observability.metrics import Metrics
from ssmrt.server.observability.tracing import describe_span, tracer
from ssmrt.server.playground import page
from ssmrt.server.settings import Settings

HEALTH_PATHS = ("/health", "/v2/health/live", "/v2/health/ready")
CLIENT_LEFT = 499  # nginx's status for it; reported, never sent

_LARGE_EXCHANGE_BYTES = 4 << 20

_log = logging.getLogger("ssmrt.server")
_REQUEST_ID = re.compile(r"[A-Za-z0-9._-]{1,64}")
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")


class Gateway:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp, settings: Settings, metrics: Metrics) -> None:
        self._app, self._settings, self._metrics = app, settings, metrics
        self._open = 0
        self._trim: asyncio.TimerHandle | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        given = headers.get("x-request-id", "")
        exchange = Exchange(given if _REQUEST_ID.fullmatch(given) else secrets.token_hex(12))
        exchange.protocol, scope[SCOPE_KEY] = scope.get(PROTOCOL_KEY), exchange

        async def watched_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                exchange.status = message["status"]
                tag = (b"x-request-id", exchange.id.encode())
                message = {**message, "headers": [*message.get("headers", ()), tag]}
            exchange.nbytes += len(message.get("body", b""))
            try:
                async with asyncio.timeout(self._settings.stall_seconds):
                    await send(message)
            except OSError:  # TimeoutError is one
                raise ClientDisconnect from None
            exchange.finished = message["type"] == "http.response.body" and not message.get(
                "more_body"
            )

        context = propagate.extract(headers) if "traceparent" in headers else None
        with tracer.start_as_current_span(
            "request",
            context,
            trace.SpanKind.SERVER,
            record_exception=False,
            set_status_on_exception=False,
        ):
            self._open += 1
            try:
                with exchange.cleanup:
                    await self._answer(exchange, headers, scope, receive, watched_send)
            except ClientDisconnect:
                exchange.outcome = CLIENT_LEFT
            except asyncio.CancelledError:
                exchange.outcome = CLIENT_LEFT
                raise
            finally:
                self._open -= 1
                exchange.body = b""  # an idle connection keeps its last scope
                if exchange.nbytes > _LARGE_EXCHANGE_BYTES:
                    self._trim_heap_soon()
                self._report(exchange, scope)

    def _trim_heap_soon(self) -> None:
        """glibc keeps what a large request freed. This gives it back once they have paused."""
        loop = asyncio.get_running_loop()
        if self._trim is not None:
            self._trim.cancel()
        self._trim = loop.call_later(1, loop.run_in_executor, None, release_free_memory)

    async def _answer(
        self, exchange: Exchange, headers: Headers, scope: Scope, receive: Receive, send: Send
    ) -> None:
        path = route_path(scope)
        failure: SsmrtError
        try:
            self._admit(exchange, headers, scope)
            if scope["method"] in ("POST", "PUT"):
                exchange.body = await read_body(path, headers, receive, self._settings)
                exchange.nbytes += len(exchange.body)
            await self._run_while_connected(exchange, scope, receive, send)
            return
        except ClientDisconnect:
            raise
        except SsmrtError as error:
            failure = without_frames(error)
        except Exception as error:  # noqa: BLE001 - the boundary: a request that fails, fails alone
            # The error's own text is left out, because it may quote a prompt.
            frames = "".join(traceback.format_tb(error.__traceback__))
            _log.error("request=%s raised %s\n%s", exchange.id, type(error).__name__, frames)
            without_frames(error)
            failure = HttpError(500, f"internal error; see the log for request {exchange.id}")

        exchange.reason = reason_of(as_http(failure))
        response = error_response(path, failure)
        if response.status_code == 401 and path == "/" and "text/html" in headers.get("accept", ""):
            response = page(response.status_code)  # a browser has no other way to ask for the key
        if exchange.status is None:
            await response(scope, receive, send)
        else:
            exchange.outcome = response.status_code

    def _admit(self, exchange: Exchange, headers: Headers, scope: Scope) -> None:
        if CLIENT_KEY in scope:  # the front has admitted it
            exchange.client = scope[CLIENT_KEY]
            return
        check_host(scope, headers, self._settings)
        check_origin(scope["method"], headers, self._settings)
        if route_path(scope) in HEALTH_PATHS:
            return
        exchange.client = identify_client(headers, self._settings)
        if self._open > self._settings.max_open_requests:
            message = f"{self._settings.max_open_requests} requests are open; try again shortly"
            raise HttpError(429, message, code="queue_full")

    async def _run_while_connected(
        self, exchange: Exchange, scope: Scope, receive: Receive, send: Send
    ) -> None:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            if not exchange.finished:
                exchange.outcome = CLIENT_LEFT
                route.cancel()

        async def never() -> Message:
            """The body is in the exchange, and a disconnect cancels whoever waits here."""
            return await asyncio.Future[Message]()

        # HEAD runs as GET. The server reads its own scope to leave out the body, so that stays.
        routed = {**scope, "method": "GET"} if scope["method"] == "HEAD" else scope
        route = asyncio.ensure_future(self._app(routed, never, send))
        watcher = asyncio.create_task(watch())
        try:
            await asyncio.wait([route])
        finally:
            watcher.cancel()
            route.cancel()
            scope["route"] = routed.get("route")
        with contextlib.suppress(asyncio.CancelledError):
            route.result()

    def _report(self, exchange: Exchange, scope: Scope) -> None:
        """The method and route are the server's own words, never a client's."""
        method = scope["method"] if scope["method"] in _METHODS else "OTHER"
        route = exchange.route = exchange.route or getattr(scope.get("route"), "path", "-")
        status = exchange.outcome or exchange.status or 500
        seconds = time.perf_counter() - exchange.started
        self._metrics.count_request(route, status, seconds)
        describe_span(exchange, method, route, status)
        routine = route in (*HEALTH_PATHS, "/metrics") and status == 200
        level = logging.DEBUG if routine else logging.INFO
        log_request(level, exchange, method, route, status, seconds)


def route_path(scope: Scope) -> str:
    """The path below wherever the app is mounted."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))
