"""What the routes of one app share."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from typing import TypeVar

from pydantic import BaseModel
from starlette.requests import Request

from ssmrt.runtime import Generator
from ssmrt.server.catalog import Catalog
from ssmrt.server.http.bodies import off_loop, parse_json
from ssmrt.server.http.exchange import exchange_of
from ssmrt.server.inference.graphs import Graph, GraphMetrics
from ssmrt.server.observability.metrics import Metrics
from ssmrt.server.settings import Settings
from ssmrt.server.tasks.served import TaskMetrics, serve_tasks

_Model = TypeVar("_Model", bound=BaseModel)
_Result = TypeVar("_Result")

_LONG_TEXT_BYTES = 1 << 16


def server_version() -> str:
    try:
        return metadata.version("ssmrt")
    except metadata.PackageNotFoundError:  # run from a source tree
        return "unknown"


class Service:
    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        self.catalog, self.settings = catalog, settings
        self.started = int(time.time())
        self.metrics = Metrics(catalog.generators)
        self.graphs = {
            name: Graph(name, session, settings, packed=name in catalog.generators)
            for name, session in catalog.sessions.items()
        }
        self.metrics.registry.register(GraphMetrics(self.graphs))
        self.tasks = serve_tasks(catalog, settings)
        self.metrics.registry.register(TaskMetrics(self.tasks))
        self.long_texts = ThreadPoolExecutor(1, "ssmrt-tokenize")
        self.schema_checks = ThreadPoolExecutor(settings.max_open_requests, "ssmrt-schema")
        """These threads only wait for other processes, so there is one for each that asks."""


class Call:
    """A route's view of its request, with the service that it came to."""

    def __init__(self, request: Request) -> None:
        self.service: Service = request.app.state.service
        self.settings = self.service.settings
        self.exchange = exchange_of(request.scope)

    async def parse(self, model: type[_Model]) -> _Model:
        body = self.exchange.body
        return await off_loop(len(body), lambda: parse_json(model, body, self.settings))

    async def tokenize(self, work: Callable[[], _Result]) -> _Result:
        """Long texts take turns, as each megabyte takes a second and some 200 MB to tokenize."""
        is_long = len(self.exchange.body) > _LONG_TEXT_BYTES
        executor = self.service.long_texts if is_long else None
        return await asyncio.get_running_loop().run_in_executor(executor, work)

    def generator(self, name: str | None) -> Generator:
        self.exchange.model, generator = self.service.catalog.generator(name)
        return generator

    def graph(self, name: str) -> Graph:
        self.service.catalog.session(name)
        self.exchange.model = name
        return self.service.graphs[name]
