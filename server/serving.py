"""From paths to a running server."""

import dataclasses
import ipaddress
import logging
import socket
from collections.abc import Callable, Iterable
from contextlib import ExitStack

from ssmrt.server.app import create_app
from ssmrt.server.catalog import Catalog, Loading, ModelPath, name_models
from ssmrt.server.http.listener import Listener, bind
from ssmrt.server.observability.tracing import configure_tracing
from ssmrt.server.replicas.cluster import deploy
from ssmrt.server.replicas.front import create_front
from ssmrt.server.settings import Settings


def serve(
    models: ModelPath | Iterable[ModelPath],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    loading: Loading | None = None,
    settings: Settings | None = None,
    replicas: int | None = None,
    ray_address: str | None = None,
    on_ready: Callable[[str], None] = lambda url: None,
) -> None:
    """Serves until SIGTERM or Ctrl-C, lets open requests finish, and returns.

    Port 0 takes a free one. `on_ready` gets the server's URL when it starts to answer. With
    `replicas`, that many copies run on Ray Serve: at `ray_address`, or on a Ray started here.
    """
    loading, settings = loading or Loading(), settings or Settings()
    named = name_models(models)
    if ray_address is not None and replicas is None:
        replicas = 1
    with bind(host, port) as bound:
        address, port = bound.getsockname()[:2]
        if not ipaddress.ip_address(address).is_loopback:
            if settings.api_key is None:
                logging.getLogger("ssmrt.server").warning(
                    "anyone who can reach %s can use the models; set --api-key", host
                )
        elif host not in (address, "localhost") and ":" not in host:  # a name for loopback
            origins = (*settings.allowed_origins, f"http://{host}:{port}")
            settings = dataclasses.replace(settings, allowed_origins=origins)
        configure_tracing()
        with ExitStack() as running:
            if replicas is None:
                app = create_app(running.enter_context(Catalog.load(named, loading)), settings)
            else:
                name = f"ssmrt-{socket.gethostname()}-{port}"
                deployment = deploy(name, named, loading, settings, replicas, ray_address)
                app = create_front(running.enter_context(deployment), settings)
            Listener(app, bound, settings, on_ready).run_until_stopped()
