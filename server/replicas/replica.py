"""What runs in each Ray Serve replica: the whole app, called by the front instead of a socket."""

import asyncio
import importlib
import logging
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from prometheus_client.core import Metric
from starlette.types import Message

from ssmrt.runtime import SsmrtError, Usage
from ssmrt.server.app import create_app
from ssmrt.server.catalog import Catalog, Loading
from ssmrt.server.http.exchange import exchange_of
from ssmrt.server.settings import Settings

_RELOAD_SECONDS = 10


@dataclass(frozen=True)
class Relayed:
    """An HTTP request on its way to a replica."""

    method: str
    path: str
    query: bytes
    headers: list[tuple[bytes, bytes]]
    body: bytes = field(repr=False)


@dataclass(frozen=True)
class Report:
    """What the replica learned about a request, for the front's log, metrics and span."""

    route: str | None
    model: str | None
    usage: Usage | None
    outcome: int | None


@dataclass(frozen=True)
class Batch:
    """The ASGI messages that were ready at one moment. A request's last batch has its report."""

    messages: list[Message]
    report: Report | None


class Replica:
    def __init__(
        self, models: Mapping[str, Path], loading: Loading, settings: Settings, local: bool
    ) -> None:
        if local:
            _keep_serve_on_loopback()
        self._models, self._loading, self._settings = models, loading, settings
        self._error: SsmrtError | None = None
        self._load()

    def _load(self) -> None:
        """Keeps an error for the front, because Serve would bury it in its own tracebacks."""
        try:
            self._app = create_app(Catalog.load(self._models, self._loading), self._settings)
            self._error = None
        except SsmrtError as error:
            self._error = error

    async def load_error(self) -> SsmrtError | None:
        return self._error

    async def answer(self, request: Relayed) -> AsyncIterator[Batch]:
        """Cancelling this is the client leaving."""
        scope = {
            "type": "http",
            "method": request.method,
            "path": request.path,
            "query_string": request.query,
            "headers": request.headers,
        }
        incoming, outgoing = asyncio.Queue[Message](), asyncio.Queue[Message | None]()
        incoming.put_nowait({"type": "http.request", "body": request.body})
        task = asyncio.create_task(self._app(scope, incoming.get, outgoing.put))
        task.add_done_callback(lambda _: outgoing.put_nowait(None))
        try:
            while True:
                # A hop through Ray costs more than a small model's token, so send all there is.
                ready = [await outgoing.get()]
                await asyncio.sleep(0)
                ready += [outgoing.get_nowait() for _ in range(outgoing.qsize())]
                messages = [message for message in ready if message is not None]
                if ready[-1] is None:
                    done = exchange_of(scope)
                    yield Batch(messages, Report(done.route, done.model, done.usage, done.outcome))
                    return
                yield Batch(messages, None)
        finally:
            incoming.put_nowait({"type": "http.disconnect"})

    async def lifeline(self) -> AsyncIterator[bool]:
        """Yields when ready and never ends, so its caller learns at once if this process dies."""
        while self._error is not None:  # a replacement, perhaps on a node that lacks the files
            logging.getLogger("ssmrt.server").error("a replica cannot load: %s", self._error)
            await asyncio.sleep(_RELOAD_SECONDS)
            await asyncio.to_thread(self._load)
        yield True
        await asyncio.Event().wait()

    async def metrics(self) -> list[Metric]:
        return list(self._app.state.service.metrics.registry.collect())


def _keep_serve_on_loopback() -> None:
    """Once the constructor returns, Serve opens a gRPC port on every interface, which would let
    other machines round the API key. It has no option for the address.
    """
    internals = vars(importlib.import_module("ray.serve._private.replica"))
    add_port = internals["add_port_to_grpc_server"]
    internals["add_port_to_grpc_server"] = lambda server, _: add_port(server, "127.0.0.1:0")
