"""What runs in each Ray Serve replica: the whole app, called by the front instead of a socket."""

import asyncio
import importlib
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from prometheus_client.core import Metric
from starlette.types import Message

from ssmrt.runtime import SsmrtError, Usage
from ssmrt.server.catalog import Loading
from ssmrt.server.http.exchange import CLIENT_KEY, exchange_of
from ssmrt.server.reloading.models import Change, Release, ServedModels
from ssmrt.server.replicas.placement import HEARTBEAT_SECONDS
from ssmrt.server.settings import Settings

_RELOAD_SECONDS = 10
_OTHER_MODELS = (
    "its files no longer hold the models that the other replicas serve; put the old files back, "
    "or send the server SIGHUP to serve the new ones"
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
    reason: str | None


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
        self._loading, self._settings = loading, settings
        self._served: ServedModels | None = None
        self._digests: tuple[str, ...] = ()
        """Those that it answers to: its models', and after a reload the one before that."""
        self._changing = asyncio.Lock()
        self._failure = self._load(models)

    def _load(self, models: Mapping[str, Path]) -> SsmrtError | None:
        """Returns an error for the front, because Serve would bury it in its own tracebacks."""
        try:
            self._served = ServedModels(models, self._loading, self._settings)
        except SsmrtError as error:
            return error
        self._digests = (self._served.release.digest,)
        return None

    async def loaded(self) -> str | SsmrtError:
        """The `Catalog.digest` of the models, or the reason why they did not load."""
        return self._failure or self._digests[0]

    async def stage(self, models: Mapping[str, Path]) -> Change:
        async with self._changing:
            return await self._models.stage(models)

    async def commit(self) -> None:
        """The front goes on sending the old digest until every replica has committed."""
        async with self._changing:
            self._models.commit()
            self._digests = (self._models.release.digest, self._digests[0])

    async def discard(self) -> None:
        async with self._changing:
            await asyncio.to_thread(self._models.discard)

    @property
    def _models(self) -> ServedModels:
        assert self._served is not None
        return self._served

    async def answer(self, request: Relayed) -> AsyncIterator[Batch]:
        """Yields nothing if this replica holds other models. Cancelling is the client leaving."""
        if request.digest not in self._digests:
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
        task = asyncio.create_task(self._models.app(scope, incoming.get, outgoing.put))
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
                    report = Report(done.route, done.model, done.usage, done.outcome, done.reason)
                    yield Batch(messages, report)
                    return
                yield Batch(messages, None)
        finally:
            incoming.put_nowait({"type": "http.disconnect"})

    async def lifeline(self, release: Release) -> AsyncIterator[str | None]:
        """Yields None as a heartbeat once this replica holds the release, and before that why not.

        It never ends, so its caller learns at once if this process dies.
        """
        if release.digest not in self._digests:  # it read the files at another time than the others
            yield ""
            while (obstacle := await asyncio.shield(self._catch_up(release))) is not None:
                yield obstacle
                await asyncio.sleep(_RELOAD_SECONDS)
        while True:
            yield None
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _catch_up(self, release: Release) -> str | None:
        async with self._changing:
            if self._served is None:
                failure = self._failure = await asyncio.to_thread(self._load, release.paths)
                obstacle = str(failure or _OTHER_MODELS)
            else:
                self._digests = ()
                change = await self._served.reload(release.paths)
                self._digests = (change.release.digest,)
                obstacle = next(iter(change.failures.values()), _OTHER_MODELS)
        return None if release.digest in self._digests else obstacle

    async def metrics(self) -> list[Metric]:
        return list(self._models.service.metrics.registry.collect())


def _keep_serve_on_loopback() -> None:
    """Once the constructor returns, Serve opens a gRPC port on every interface, which would let
    other machines round the API key. It has no option for the address.
    """
    internals = vars(importlib.import_module("ray.serve._private.replica"))
    add_port = internals["add_port_to_grpc_server"]
    internals["add_port_to_grpc_server"] = lambda server, _: add_port(server, "127.0.0.1:0")
