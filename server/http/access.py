"""Who may call the server: API keys, and the checks that keep other sites' web pages out.

A page can reach a server in two ways. It can call it under the server's own name, and then the
browser sends the page's `Origin`. Or it can point its own domain at 127.0.0.1 (DNS rebinding), and
then the browser sends that domain as `Host`. Such a page can set any `X-Forwarded-*` header, but it
can set neither of those two.
"""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from ssmrt.runtime.errors import printable
from ssmrt.runtime.remote.tensor_wire import JSON_LENGTH_HEADER
from ssmrt.server.http.errors import HttpError
from ssmrt.server.settings import ANY_ORIGIN, Settings

_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-proto", "x-real-ip")

_Address = tuple[str, int | None]
"""A host name and its port, which is None for HTTP's and HTTPS's own."""


class CrossOrigin(CORSMiddleware):
    """CORS for the allowed origins. It goes outside the gateway, as a preflight carries no key."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        super().__init__(
            app,
            allow_origins=settings.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["X-Request-ID", "Retry-After", "X-Should-Retry", JSON_LENGTH_HEADER],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        origin = Headers(scope=scope).get("origin") if scope["type"] == "http" else None
        if origin is None or self.is_allowed_origin(origin):
            await super().__call__(scope, receive, send)
        else:  # the gateway says why, in the reply and in the log
            await self.app(scope, receive, send)


def identify_client(headers: Headers, settings: Settings) -> int:
    """The index of the request's API key; 0 on a server that has none."""
    if not (keys := settings.api_keys):
        return 0
    scheme, _, given = headers.get("authorization", "").partition(" ")
    bearer = given if scheme.lower() == "bearer" else ""
    for offered in (bearer, headers.get("x-api-key", "")):  # Anthropic's clients send the second
        matches = [hmac.compare_digest(offered.strip().encode(), key.encode()) for key in keys]
        if any(matches):
            return matches.index(True)
    message = "the API key is missing or wrong; send `Authorization: Bearer <key>`"
    raise HttpError(401, message, code="invalid_api_key")


def check_host(scope: Scope, headers: Headers, settings: Settings) -> None:
    """On loopback and with no key, only a name that is known to mean this server may be used."""
    listens_on, own_port = scope.get("server") or ("", None)
    if settings.api_keys or not _is_loopback(listens_on) or "host" not in headers:
        return
    name, _ = _address(f"//{headers['host']}")
    allowed = (_address(origin)[0] for origin in settings.allowed_origins)
    if not (name and (_is_loopback(name) or name in allowed or _is_proxied(headers, own_port))):
        host = printable(headers["host"], 100)
        raise HttpError(
            403,
            f"a server with no API key does not answer to the host {host}; if that is your "
            f"proxy's name, start the server with --allow-origin https://{host} or --api-key",
        )


def check_origin(method: str, headers: Headers, settings: Settings) -> None:
    """Refuses a request from a web page that is neither the server's own nor allowed."""
    origin, site = headers.get("origin"), headers.get("sec-fetch-site")
    if origin is None:
        if method == "POST" and site == "cross-site":
            raise HttpError(403, "a web page from another site may not call this server")
        return
    is_allowed = not {origin, ANY_ORIGIN}.isdisjoint(settings.allowed_origins)
    # Only a browser can say "same-origin", and it still holds when a proxy has rewritten Host.
    if not (is_allowed or site == "same-origin" or _is_own(origin, headers.get("host", ""))):
        shown = printable(origin, 100)
        raise HttpError(
            403,
            f"a web page from {shown} may not call this server; if you trust it, start the "
            f"server with --allow-origin {shown}",
        )


def _is_proxied(headers: Headers, own_port: int | None) -> bool:
    """Whether a proxy on port 80 or 443 sent this, and not for a page that could be rebound.

    A rebound page's `Host` has the port that it connected to, and its `Origin` is never HTTPS,
    because whatever answers on loopback has no certificate for its domain.
    """
    _, port = _address(f"//{headers['host']}")
    is_forwarded = any(name in headers for name in _PROXY_HEADERS)
    is_from_http_page = not headers.get("origin", "https://").startswith("https://")
    return is_forwarded and port is None and own_port not in (80, 443) and not is_from_http_page


def _is_own(origin: str, host: str) -> bool:
    """The scheme is not compared, because a proxy that ends TLS hides it."""
    (name, port), (own_name, own_port) = _address(origin), _address(f"//{host}")
    is_same_machine = name == own_name or (_is_loopback(name) and _is_loopback(own_name))
    return bool(name) and is_same_machine and port == own_port


def _address(url: str) -> _Address:
    """The name is empty if the URL is malformed."""
    try:
        parts = urlsplit(url)
        port = None if parts.port in (80, 443) else parts.port
    except ValueError:
        return "", None
    return "" if "@" in parts.netloc else parts.hostname or "", port


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return name.removesuffix(".").rpartition(".")[2] == "localhost"
