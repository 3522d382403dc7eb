"""The one address of a replicated server: it guards, relays, and gathers the replicas' metrics."""

import asyncio
import contextlib
import logging
import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator
from typing import Any

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from pydantic import BaseModel
from starlette.datastructures import Headers
from starlette.types import Message, Receive, Scope, Send

from ssmrt.runtime import SsmrtError
from ssmrt.server.app import guarded_app
from ssmrt.server.http.bodies import off_loop, parse_json
from ssmrt.server.http.errors import HttpError
from ssmrt.server.http.exchange import Exchange, exchange_of
from ssmrt.server.inference.requests import RequestParameters, json_length
from ssmrt.server.observability.metrics import Metrics
from ssmrt.server.replicas.cluster import Deployment
from ssmrt.server.replicas.placement import Member, Placement, sequence_lost
from ssmrt.server.replicas.replica import Batch, Relayed
from ssmrt.server.settings import Settings

_log = logging.getLogger("ssmrt.server")
_INFER_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/[^/]+)?/infer")
_SPENT_HEADERS = (b"authorization", b"content-encoding", b"content-length", b"x-request-id")
_COUNTED_IN_FRONT = ("ssmrt_requests", "ssmrt_request_seconds")
_METRICS_SECONDS = 5


class _Addressed(BaseModel):
    """As much of an inference request as says where it must go."""

    parameters: RequestParameters = RequestParameters()


class _ReplicaLost(Exception):
    """The replica died, perhaps because of this request."""


class _NotStarted(_ReplicaLost):
    """The replica turned the request away unread, so another can safely take it."""


class _Relay:
    def __init__(self, deployment: Deployment, settings: Settings) -> None:
        self._handles, self._digest = deployment.handles, deployment.digest
        self._settings = settings
        self.placement = Placement(len(self._handles), settings.idle_seconds)

    @contextlib.asynccontextmanager
    async def watching(self, _: FastAPI) -> AsyncIterator[None]:
        watchers = [asyncio.create_task(self._watch(member)) for member in self.placement.members]
        yield
        for watcher in watchers:
            watcher.cancel()
        await asyncio.wait(watchers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = exchange_of(scope)
        headers = [pair for pair in scope["headers"] if pair[0] not in _SPENT_HEADERS]
        headers.append((b"x-request-id", exchange.id.encode()))
        request = Relayed(
            scope["method"],
            scope["path"],
            scope["query_string"],
            headers,
            exchange.body,
            exchange.client,
            self._digest,
        )
        if infer := _INFER_PATH.fullmatch(request.path):
            parameters = await off_loop(len(request.body), lambda: self._parameters(request))
            if parameters.sequence_id:
                await self._step(infer[1], parameters, request, exchange, send)
                return
        await self._forward_to_any(request, exchange, send)

    async def _forward_to_any(self, request: Relayed, exchange: Exchange, send: Send) -> None:
        """A request that a lost replica had begun is not sent on, as it may kill the next one."""
        for _ in range(2):
            try:
                await self._forward(self.placement.any_member(), request, exchange, send)
                return
            except _ReplicaLost as loss:
                is_harmless = isinstance(loss, _NotStarted) or request.method == "GET"
                if exchange.status is not None or not is_harmless:
                    break
        raise HttpError(
            503,
            "the replica was lost while it ran this request; if that happens again, the request "
            "is the likely cause",
            code="replica_lost",
            headers={"X-Should-Retry": "false"},  # or OpenAI's clients send it twice more
        )

    async def metrics(self) -> dict[int, list[Metric]]:
        async def read(member: Member) -> list[Metric]:
            with contextlib.suppress(TimeoutError, _ReplicaLost), self._calling():
                async with asyncio.timeout(_METRICS_SECONDS):
                    return list(await self._handles[member.index].metrics.remote())
            return []

        up = [member for member in self.placement.members if member.up]
        return dict(zip((m.index for m in up), await asyncio.gather(*map(read, up)), strict=True))

    def _parameters(self, request: Relayed) -> RequestParameters:
        try:
            length = json_length(Headers(raw=request.headers), request.body, self._settings)
            return parse_json(_Addressed, request.body[:length], self._settings).parameters
        except SsmrtError:
            return RequestParameters()  # any replica can say what is wrong with it

    async def _step(
        self, model: str, asked: RequestParameters, request: Relayed, exchange: Exchange, send: Send
    ) -> None:
        placement, sequence = self.placement, (model, request.client, asked.sequence_id)
        home = placement.home_of(sequence, start=asked.sequence_start)
        member = home or placement.any_member()
        placement.keep(sequence, member)
        losses = member.losses
        try:
            await self._forward(member, request, exchange, send)
        except _ReplicaLost:
            raise sequence_lost() from None
        finally:
            is_open = home is not None or exchange.status == 409
            if exchange.status == 200:
                is_open = not asked.sequence_end
            if not is_open:
                placement.forget(sequence)
            elif member.losses == losses:
                placement.keep(sequence, member)

    async def _forward(
        self, member: Member, request: Relayed, exchange: Exchange, send: Send
    ) -> None:
        member.open_requests += 1
        try:
            async with contextlib.aclosing(self._call(member, "answer", request)) as batches:
                batch: Batch
                async for batch in batches:
                    if (report := batch.report) is not None:
                        exchange.route, exchange.model = report.route, report.model
                        exchange.usage, exchange.outcome = report.usage, report.outcome
                    for message in batch.messages:
                        await send(_untagged(message))
            if exchange.status is None:
                raise _NotStarted
        finally:
            member.open_requests -= 1

    async def _watch(self, member: Member) -> None:
        while True:
            # While Serve replaces a lost replica, this call waits for the new one.
            with contextlib.suppress(_ReplicaLost):
                reported = None
                async for obstacle in self._call(member, "lifeline", self._digest):
                    if obstacle is None and not member.up:
                        _log.info("replica %d is back", member.index)
                    elif obstacle not in (None, reported):
                        _log.error("replica %d stays down: %s", member.index, obstacle)
                    member.up, reported = obstacle is None, obstacle
            if member.up:
                _log.warning("replica %d was lost; Ray Serve is replacing it", member.index)
                self.placement.lose(member)
            await asyncio.sleep(0.5)

    async def _call(
        self, member: Member, method: str, *arguments: object
    ) -> AsyncGenerator[Any, None]:
        """The items of a streaming call. Leaving early cancels it."""
        handle = self._handles[member.index].options(method_name=method, stream=True)
        response: Any = handle.remote(*arguments)
        ended = False
        try:
            with self._calling():
                async for item in response:
                    yield item
            ended = True
        finally:
            if not ended:
                response.cancel()

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        from ray.exceptions import RayError
        from ray.serve.exceptions import RayServeException

        try:
            yield
        except (RayError, RayServeException):
            raise _ReplicaLost from None


def create_front(deployment: Deployment, settings: Settings) -> FastAPI:
    relay, own = _Relay(deployment, settings), Metrics({})
    app = guarded_app(settings, own, openapi_url=None)
    app.router.lifespan_context = relay.watching
    app.router.default = relay

    @app.get("/v2/health/live")
    async def live() -> dict[str, bool]:
        return {"live": True}

    @app.get("/health")
    @app.get("/v2/health/ready")
    async def ready() -> dict[str, bool]:
        if not any(member.up for member in relay.placement.members):
            raise HttpError(503, "no replica is running; try again shortly")
        return {"ready": True}

    @app.get("/metrics")
    async def metrics() -> Response:
        gathered = _Gathered(own, await relay.metrics(), relay.placement.members)
        return Response(generate_latest(gathered), media_type=CONTENT_TYPE_LATEST)

    return app


class _Gathered(Collector):
    """The front's own metrics, and each replica's under a `replica` label."""

    def __init__(
        self, own: Metrics, replicas: dict[int, list[Metric]], members: list[Member]
    ) -> None:
        up = GaugeMetricFamily("ssmrt_replica_up", "Whether a replica runs.", labels=["replica"])
        for member in members:
            up.add_metric([str(member.index)], member.up)
        self._families = {family.name: family for family in (*own.registry.collect(), up)}
        for index, families in replicas.items():
            for family in families:
                if family.name not in _COUNTED_IN_FRONT:
                    empty = Metric(family.name, family.documentation, family.type)
                    self._families.setdefault(family.name, empty).samples += [
                        sample._replace(labels={**sample.labels, "replica": str(index)})
                        for sample in family.samples
                    ]

    def collect(self) -> Iterable[Metric]:
        return self._families.values()


def _untagged(message: Message) -> Message:
    """Without the replica's request id header, as the front's gateway adds the same one."""
    if "headers" not in message:
        return message
    return {
        **message,
        "headers": [pair for pair in message["headers"] if pair[0] != b"x-request-id"],
    }
