"""From paths to a running server."""

import dataclasses
import functools
import ipaddress
import logging
import socket
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from pathlib import Path

from ssmrt.runtime import InputError
from ssmrt.runtime.format.sources import hub_id
from ssmrt.server.catalog import Loading, ModelPath, name_sources
from ssmrt.server.http.listener import Companion, Listener, address_of, bind
from ssmrt.server.inference.grpc import grpc_listener
from ssmrt.server.observability.tracing import configure_tracing
from ssmrt.server.reloading.hangup import Reloader, noting_hangups
from ssmrt.server.reloading.models import ServedModels
from ssmrt.server.replicas.cluster import deploy
from ssmrt.server.replicas.front import create_front
from ssmrt.server.replicas.relay import Relay
from ssmrt.server.settings import Settings


def serve(
    models: ModelPath | Iterable[ModelPath],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    grpc_port: int | None = None,
    loading: Loading | None = None,
    settings: Settings | None = None,
    replicas: int | None = None,
    ray_address: str | None = None,
    locate: Callable[[str], ModelPath] = Path,
    on_ready: Callable[[str], None] = lambda url: None,
    on_grpc_ready: Callable[[str], None] = lambda address: None,
) -> None:
    """Serves until SIGTERM or Ctrl-C, lets open requests finish, and returns. SIGHUP reloads.

    Port 0 takes a free one. `on_ready` gets the server's URL when it starts to answer, and then
    `on_grpc_ready` gets the `host:port` of any gRPC service. With `replicas`, that many copies run
    on Ray Serve: at `ray_address`, or on a Ray started here. `locate` turns each of `models` into
    the path of an export, at the start and for each reload.
    """
    loading, settings = loading or Loading(), settings or Settings()
    sources = name_sources(models)
    locators = {name: functools.partial(_path, locate, source) for name, source in sources.items()}
    hub_ids = {found: name for name, source in sources.items() if (found := hub_id(source))}
    hub_ids = {found: name for found, name in hub_ids.items() if found not in sources}
    settings = dataclasses.replace(settings, aliases={**hub_ids, **settings.aliases})
    if ray_address is not None and replicas is None:
        replicas = 1
    if grpc_port and grpc_port == port:
        raise InputError(f"HTTP has port {port}; change --grpc-port")

    with ExitStack() as running:
        hangups = running.enter_context(noting_hangups())
        bound = running.enter_context(bind(host, port))
        settings = _guard_address(host, bound, settings)
        if grpc_port is not None:
            make_grpc = grpc_listener()
            grpc_bound = running.enter_context(bind(host, grpc_port, option="--grpc-port"))
            grpc_address = address_of(grpc_bound)
        configure_tracing()

        paths = {name: find() for name, find in locators.items()}
        if replicas is None:
            served = running.enter_context(closing(ServedModels(paths, loading, settings)))
            app, reload = served.app, served.reload
        else:
            name = f"ssmrt-{socket.gethostname()}-{bound.getsockname()[1]}"
            deployment = deploy(name, paths, loading, settings, replicas, ray_address)
            relay = Relay(running.enter_context(deployment), settings)
            app, reload = create_front(relay, settings), relay.reload
        companions: list[Companion] = [Reloader(hangups, locators, reload)]
        if grpc_port is not None:
            companions.append(make_grpc(app, grpc_bound, settings))

        def announce(url: str) -> None:
            on_ready(url)
            if grpc_port is not None:
                on_grpc_ready(grpc_address)

        Listener(app, bound, settings, announce, companions).run_until_stopped()


def _path(locate: Callable[[str], ModelPath], source: str) -> Path:
    return Path(locate(source)).absolute()


def _guard_address(host: str, bound: socket.socket, settings: Settings) -> Settings:
    """Warns of a public server with no key, and lets a private one answer to its own name."""
    address, port = bound.getsockname()[:2]
    if not ipaddress.ip_address(address).is_loopback:
        if settings.api_key is None:
            logging.getLogger("ssmrt.server").warning(
                "anyone who can reach %s can use the models; set --api-key", host
            )
    elif host not in (address, "localhost") and ":" not in host:  # a name for loopback
        origins = (*settings.allowed_origins, f"http://{host}:{port}")
        return dataclasses.replace(settings, allowed_origins=origins)
    return settings
