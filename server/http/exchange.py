"""One request's record: what the gateway hands to a route, and what it reports afterwards."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from starlette.types import Scope

from ssmrt.runtime import Usage

if TYPE_CHECKING:
    from ssmrt.server.service import Service

SCOPE_KEY = "ssmrt.exchange"
CLIENT_KEY = "ssmrt.client"
"""In a replica's scope: the `Exchange.client` that the front found when it checked the key."""
PROTOCOL_KEY = "ssmrt.protocol"
"""In the scope of a request that was translated into HTTP: its `Exchange.protocol`."""


@dataclass
class Exchange:
    id: str
    protocol: str | None = None
    """How the request arrived, if not by HTTP."""
    client: int = 0
    """The index of the request's API key. What a request leaves behind belongs to its client."""
    started: float = field(default_factory=time.perf_counter)
    body: bytes = field(default=b"", repr=False)
    nbytes: int = 0
    """Of the request's body and the response's together."""
    cleanup: ExitStack = field(default_factory=ExitStack)
    """Closed when the exchange ends, however it ends."""
    service: "Service | None" = None
    """The models as they were when the request reached its route."""
    route: str | None = None
    """The matched route's pattern. Set early only when another process does the matching."""
    model: str | None = None
    usage: Usage | None = None
    status: int | None = None
    """As sent in the response's first line."""
    finished: bool = False
    """Whether the whole response was sent."""
    outcome: int | None = None
    """The status to report, if things went wrong after `status` was sent or before it could be."""
    reason: str | None = None
    """Why the request failed, in words that may be logged."""


def exchange_of(scope: Scope) -> Exchange:
    exchange: Exchange = scope[SCOPE_KEY]
    return exchange
