"""The one address of a replicated server: it guards, relays, and gathers the replicas' metrics."""

from collections.abc import Iterable

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ssmrt.server.app import guarded_app
from ssmrt.server.http.errors import HttpError
from ssmrt.server.observability.metrics import Metrics
from ssmrt.server.replicas.placement import Member
from ssmrt.server.replicas.relay import Relay
from ssmrt.server.settings import Settings

_COUNTED_IN_FRONT = ("ssmrt_requests", "ssmrt_request_seconds")


def create_front(relay: Relay, settings: Settings) -> FastAPI:
    own = Metrics({})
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
            up.add_metric([str(member.index)], member.answers)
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
