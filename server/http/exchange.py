"""One request's record: what the gateway hands to a route, and what it reports afterwards."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, field

from starlette.types import Scope

from ssmrt.runtime import Usage

SCOPE_KEY = "ssmrt.exchange"
CLIENT_KEY = "ssmrt.client"
"""In a replica's scope: the `Exchange.client` that the front found when it checked the key."""


@dataclass
class Exchange:
    id: str
    client: int = 0
    """The index of the request's API key. What a request leaves behind belongs to its client."""
    started: float = field(default_factory=time.perf_counter)
    body: bytes = field(default=b"", repr=False)
    nbytes: int = 0
    """Of the request's body and the response's together."""
    cleanup: ExitStack = field(default_factory=ExitStack)
    """Closed when the exchange ends, however it ends."""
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


def exchange_of(scope: Scope) -> Exchange:
    exchange: Exchange = scope[SCOPE_KEY]
    return exchange
