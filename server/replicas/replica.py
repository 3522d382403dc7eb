"""What runs in each Ray Serve replica: the whole app, called by the front instead of a socket."""

import asyncio
import contextlib
import importlib
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from prometheus_client.core import Metric
from starlette.types import Message

from ssmrt.runtime import SsmrtError, Usage
from ssmrt.runtime.format.model_file import read_model_file
from ssmrt.server.app import create_app
from ssmrt.server.catalog import Catalog, Loading
from ssmrt.server.http.exchange import CLIENT_KEY, exchange_of
from ssmrt.server.settings import Settings

_RELOAD_SECONDS = 10
_OTHER_MODELS = (
    "its files no longer hold the models that the other replicas serve; put the old files back, "
    "or restart the server to serve the new ones"
)


@dataclass(frozen=True)
class Relayed:
    """An HTTP request on its way to a replica."""

    method: str
    path: str
    query: bytes
    headers: list[tuple[bytes, bytes]]
    body: bytes = field(repr=False)
    client: int
    digest: str
    """The `Catalog.digest` of the models that must answer it."""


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
        self._catalog: Catalog | None = None
        self._loaded: str | SsmrtError
        self._load()

    def _load(self) -> None:
        """Keeps an error for the front, because Serve would bury it in its own tracebacks."""
        if self._catalog is not None:
            self._catalog.close()
        self._files_when_loaded = self._files()
        try:
            self._catalog = Catalog.load(self._models, self._loading)
            self._app = create_app(self._catalog, self._settings)
            self._loaded = self._catalog.digest()
        except SsmrtError as error:
            self._loaded = error

    def _files(self) -> object:
        """A value that changes whenever one of the models' files does."""
        with contextlib.suppress(SsmrtError, OSError):
            files = map(read_model_file, self._models.values())
            return [(file.graph_file, file.side_files, file.tokenizer_file) for file in files]
        return None

    async def loaded(self) -> str | SsmrtError:
        """The `Catalog.digest` of the models, or the reason why they did not load."""
        return self._loaded

    async def answer(self, request: Relayed) -> AsyncIterator[Batch]:
        """Yields nothing if this replica holds other models. Cancelling is the client leaving."""
        if self._loaded != request.digest:
            return
        scope = {
            "type": "http",
            "method": request.method,
            "path": request.path,
            "query_string": request.query,
            "headers": request.headers,
            CLIENT_KEY: request.client,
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

    async def lifeline(self, digest: str) -> AsyncIterator[str | None]:
        """Yields None once this replica holds the models of `digest`, and before that why not.

        It never ends, so its caller learns at once if this process dies.
        """
        while self._loaded != digest:  # a replacement, which read the files later than the others
            failed = isinstance(self._loaded, SsmrtError)
            yield str(self._loaded) if failed else _OTHER_MODELS
            await asyncio.sleep(_RELOAD_SECONDS)
            if failed or await asyncio.to_thread(self._files) != self._files_when_loaded:
                await asyncio.to_thread(self._load)
        yield None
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
