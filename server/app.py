"""The FastAPI application."""

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from ssmrt.server import remote_generation, tokens
from ssmrt.server.anthropic_api import routes as anthropic_api
from ssmrt.server.catalog import Catalog
from ssmrt.server.http.access import CrossOrigin
from ssmrt.server.http.errors import HttpError
from ssmrt.server.http.gateway import Gateway
from ssmrt.server.inference import routes as inference
from ssmrt.server.observability.metrics import Metrics
from ssmrt.server.openai_api import routes as openai_api
from ssmrt.server.playground import page
from ssmrt.server.responses_api import routes as responses_api
from ssmrt.server.service import Service, server_version
from ssmrt.server.settings import Settings
from ssmrt.server.storage import routes as named_states
from ssmrt.server.storage.owners import Storage
from ssmrt.server.tasks import routes as tasks


def create_app(catalog: Catalog, settings: Settings | None = None) -> FastAPI:
    """An ASGI app for the catalog's models, which stay the caller's to close."""
    service = Service(catalog, settings or Settings())
    registry = service.metrics.registry  # a route that held the service would outlive a reload
    app = guarded_app(service.settings, service.metrics, openapi_url="/openapi.json")
    app.state.service = service
    app.state.storage = Storage(service.settings)
    for module in (
        tasks,  # routes are matched in order, and these requests are the shortest
        openai_api,
        responses_api,
        anthropic_api,
        named_states,
        inference,
        tokens,
        remote_generation,
    ):
        app.include_router(module.router)
    app.add_api_route("/health", inference.server_ready, tags=["Operations"])

    @app.get("/metrics", tags=["Operations"], response_class=Response)
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def playground() -> Response:
        return page()

    return app


def guarded_app(settings: Settings, metrics: Metrics, *, openapi_url: str | None) -> FastAPI:
    """An app with no routes yet, behind the gateway."""
    app = FastAPI(
        title="ssmrt",
        version=server_version(),
        openapi_url=openapi_url,
        docs_url=None,  # both of these pages load their scripts from elsewhere
        redoc_url=None,
        redirect_slashes=False,
        # The gateway makes the spans. FastAPI's own would repeat them, and log errors' text.
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    app.add_middleware(Gateway, settings=settings, metrics=metrics)
    if settings.allowed_origins:
        app.add_middleware(CrossOrigin, settings=settings)
    app.add_exception_handler(HTTPException, _no_such_route)
    return app


async def _no_such_route(_: Request, error: Exception) -> Response:
    """The gateway answers and logs it, like any other error."""
    assert isinstance(error, HTTPException)
    message = f"{error.detail.lower()}; /openapi.json lists the routes"
    raise HttpError(error.status_code, message, headers=error.headers)
