"""The socket, and uvicorn on it until a signal asks it to drain and stop."""

import asyncio
import errno
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.server import HANDLED_SIGNALS

from ssmrt.runtime import InputError
from ssmrt.server.settings import Settings

_KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep an idle connection


class Companion(Protocol):
    """Something that runs on the listener's event loop, for as long as the listener does."""

    async def start(self) -> None: ...

    async def stop(self, grace_seconds: float) -> None:
        """May be called again, with less time."""


def bind(host: str, port: int, *, option: str = "--port") -> socket.socket:
    """Takes the port without listening, so that a clash shows before the models load."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
    except (socket.gaierror, UnicodeError):
        raise InputError(
            f"cannot resolve the host {host!r}; give an address of this machine"
        ) from None
    bound = socket.socket(family, kind, protocol)  # asyncio sets TCP_NODELAY only given `protocol`
    try:
        if os.name == "posix":
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except OSError as error:
        bound.close()
        option = "--host" if error.errno == errno.EADDRNOTAVAIL else option
        raise InputError(
            f"cannot listen on {host}:{port} ({error.strerror}); change {option}"
        ) from None
    return bound


def address_of(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class Listener(uvicorn.Server):
    """Serves `app` on a bound socket, and calls `on_ready` with its URL once it answers."""

    def __init__(
        self,
        app: ASGIApp,
        bound: socket.socket,
        settings: Settings,
        on_ready: Callable[[str], None],
        companions: Sequence[Companion] = (),
    ) -> None:
        address = bound.getsockname()[:2]

        async def app_at_address(scope: Scope, receive: Receive, send: Send) -> None:
            """uvicorn names the connection's address, which can be loopback on a public server."""
            scope["server"] = address
            await app(scope, receive, send)

        config = uvicorn.Config(
            app_at_address,
            http="h11",  # the same parser, with the same limit on headers, whatever is installed
            ws="none",
            loop="asyncio",
            log_config=None,
            log_level="warning",
            access_log=False,  # the gateway logs, without the client's own text
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._bound, self._settings, self._on_ready = bound, settings, on_ready
        self._companions = companions
        self._waiting_since: dict[tuple[object, object], float] = {}

    def run_until_stopped(self) -> None:
        with _signals_end_normally():
            self.run([self._bound])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for companion in self._companions:
            await companion.start()
        self._on_ready(f"http://{address_of(self._bound)}")

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:  # once a second
            self._drop_silent_connections()
        return await super().on_tick(counter)

    def _drop_silent_connections(self) -> None:
        """uvicorn waits for ever for a connection's first request, or for the rest of a head."""
        now, before = time.monotonic(), self._waiting_since
        self._waiting_since = {}
        for connection in list(self.server_state.connections):
            last = getattr(connection, "cycle", None)  # its latest request
            if last is None or last.response_complete:
                since = self._waiting_since[connection, last] = before.get((connection, last), now)
                allowed = self._settings.stall_seconds + (_KEEP_ALIVE_SECONDS if last else 0)
                if now - since > allowed:
                    connection.transport.close()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log, tasks = logging.getLogger("ssmrt.server"), self.server_state.tasks
        log.info(
            "stopping; %d open requests have %g s to finish",
            len(tasks),
            self._settings.drain_seconds,
        )
        deadline = asyncio.create_task(self._hang_up_at_deadline())
        stopped = self._stop_companions(self._settings.drain_seconds)
        try:
            await super().shutdown(sockets)
            await stopped
            if self.force_exit:  # a second Ctrl-C, on which uvicorn skips all that is left
                await deadline
                if tasks:
                    await asyncio.wait(tasks, timeout=1)
                await self.lifespan.shutdown()
        finally:
            deadline.cancel()

    async def _hang_up_at_deadline(self) -> None:
        """To the gateway this is every client leaving, which stops their work."""
        end = time.monotonic() + self._settings.drain_seconds
        while time.monotonic() < end and not self.force_exit:
            await asyncio.sleep(0.05)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await self._stop_companions(0)

    def _stop_companions(self, grace_seconds: float) -> asyncio.Future[list[None]]:
        return asyncio.gather(*(companion.stop(grace_seconds) for companion in self._companions))


@contextmanager
def _signals_end_normally() -> Iterator[None]:
    """After draining, uvicorn raises its signal again, which would skip closing the models."""
    main = threading.current_thread() is threading.main_thread()
    numbers = HANDLED_SIGNALS if main else ()
    before = {number: signal.signal(number, lambda *_: None) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
