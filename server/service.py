"""What the routes of one app share."""

import asyncio
import copy
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import metadata
from typing import Self, TypeVar

from pydantic import BaseModel
from starlette.requests import Request

from ssmrt.runtime import Generator
from ssmrt.server.catalog import Catalog
from ssmrt.server.http.bodies import off_loop, parse_json
from ssmrt.server.http.exchange import Exchange, exchange_of
from ssmrt.server.inference.graphs import Graph, GraphMetrics
from ssmrt.server.observability.metrics import Metrics
from ssmrt.server.settings import Settings
from ssmrt.server.tasks.served import Served, TaskMetrics, serve_tasks

_Model = TypeVar("_Model", bound=BaseModel)
_Result = TypeVar("_Result")

_LONG_TEXT_BYTES = 1 << 16


def server_version() -> str:
    try:
        return metadata.version("ssmrt")
    except metadata.PackageNotFoundError:  # run from a source tree
        return "unknown"


class Service:
    """A reload makes a successor, which shares all but what `_attach` sets."""

    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        self.settings = settings
        self.started = int(time.time())
        self.metrics, self._graph_metrics = Metrics({}), GraphMetrics({})
        self.metrics.registry.register(self._graph_metrics)
        self._task_metrics = TaskMetrics({})
        self.metrics.registry.register(self._task_metrics)
        self.tasks: dict[str, Served] = {}
        self._attach(catalog, {})
        self.long_texts = ThreadPoolExecutor(1, "ssmrt-tokenize")
        self.schema_checks = ThreadPoolExecutor(settings.max_open_requests, "ssmrt-schema")
        """These threads only wait for other processes, so there is one for each that asks."""

    def successor(self, catalog: Catalog) -> Self:
        """The service of a catalog with the same names, in which some models are new."""
        models = self.catalog.models
        kept = {n: graph for n, graph in self.graphs.items() if catalog.models[n] is models[n]}
        successor = copy.copy(self)
        successor._attach(catalog, kept)
        for name in self.graphs.keys() - kept.keys():
            successor.graphs[name].succeed(self.graphs[name])
        return successor

    def _attach(self, catalog: Catalog, kept: Mapping[str, Graph]) -> None:
        self.catalog = catalog
        self.graphs = {
            name: kept.get(name)
            or Graph(name, session, self.settings, packed=name in catalog.generators)
            for name, session in catalog.sessions.items()
        }
        self.metrics.engines.generators = catalog.generators
        self._graph_metrics.graphs = self.graphs
        unchanged = {name: served for name, served in self.tasks.items() if name in kept}
        self.tasks = self._task_metrics.models = serve_tasks(catalog, self.settings, unchanged)

    @contextmanager
    def serving(self, exchange: Exchange) -> Iterator[None]:
        """Keeps this service's models open for a request, whatever is reloaded meanwhile."""
        exchange.service = self
        for graph in self.graphs.values():
            graph.open_requests += 1
        try:
            yield
        finally:
            exchange.service = None  # an idle connection keeps its last exchange
            for graph in self.graphs.values():
                graph.open_requests -= 1


class Call:
    """A route's view of its request, with the service that it came to."""

    def __init__(self, request: Request) -> None:
        self.exchange = exchange_of(request.scope)
        self.service: Service = self.exchange.service or request.app.state.service
        self.settings = self.service.settings
        if self.exchange.service is None:
            self.exchange.cleanup.enter_context(self.service.serving(self.exchange))

    async def parse(self, model: type[_Model]) -> _Model:
        body = self.exchange.body
        return await off_loop(len(body), lambda: parse_json(model, body, self.settings))

    async def tokenize(self, work: Callable[[], _Result]) -> _Result:
        """Long texts take turns, as each megabyte takes a second and some 200 MB to tokenize."""
        is_long = len(self.exchange.body) > _LONG_TEXT_BYTES
        executor = self.service.long_texts if is_long else None
        return await asyncio.get_running_loop().run_in_executor(executor, work)

    def generator(self, name: str | None) -> Generator:
        name = self.settings.aliases.get(name or "", name)
        self.exchange.model, generator = self.service.catalog.generator(name)
        return generator

    def graph(self, name: str) -> Graph:
        name = self.settings.aliases.get(name, name)
        self.service.catalog.session(name)
        self.exchange.model = name
        return self.service.graphs[name]
