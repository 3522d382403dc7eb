"""HTTP to one model on a server, with every failure turned into the runtime's own errors."""

import os
from collections.abc import Mapping
from urllib.parse import quote, unquote, urlsplit

import httpx
import pydantic

from ssmrt.runtime.errors import (
    DeviceError,
    InferenceError,
    InputError,
    ModelError,
    OverloadedError,
    SsmrtError,
)
from ssmrt.runtime.remote.tensor_wire import (
    JSON_LENGTH_HEADER,
    InferenceResponse,
    ModelMetadata,
    decode_tensors,
)
from ssmrt.runtime.types.tensors import Array

_CONNECT_SECONDS = 10
_METADATA_SECONDS = 30  # inference itself has no deadline, here as in a local run
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Connection:
    """Safe across threads."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self.server, self.name = _split(url)
        api_key = api_key or os.environ.get("SSMRT_API_KEY")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise InputError("the API key must be printable ASCII; check it for a line break")
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {api_key.strip()}"} if api_key else {},
            timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=None),
            trust_env=urlsplit(url).hostname not in _LOOPBACK,  # no proxy reaches our loopback
        )
        try:
            self.metadata = self._read_metadata()
        except SsmrtError:
            self.close()
            raise

    def post(
        self, route: str, action: str, body: bytes, headers: Mapping[str, str], *, stream: bool
    ) -> httpx.Response:
        """A successful response; with `stream`, the caller reads and closes it."""
        url = f"{self._url(route)}/{action}"
        return self._send(
            self._client.build_request("POST", url, content=body, headers=headers), stream
        )

    def close(self) -> None:
        self._client.close()

    def _url(self, route: str) -> str:
        return f"{self.server}{route}/{quote(self.name, safe='')}"

    def _read_metadata(self) -> ModelMetadata:
        request = self._client.build_request(
            "GET", self._url("/v2/models"), timeout=_METADATA_SECONDS
        )
        try:
            return ModelMetadata.model_validate_json(self._send(request, stream=False).content)
        except pydantic.ValidationError:
            raise DeviceError(f"{self.server} is not an ssmrt server; check the URL") from None

    def _send(self, request: httpx.Request, stream: bool) -> httpx.Response:
        if self._client.is_closed:
            raise InputError("this model has been closed; open it again")
        try:
            response = self._client.send(request, stream=stream)
            if response.is_success:
                return response
            response.read()
        except httpx.HTTPError as error:
            raise DeviceError(
                f"no answer from {self.server} ({error}); check that `ssmrt serve` runs there"
            ) from None
        raise self._refusal(response)

    def _refusal(self, response: httpx.Response) -> SsmrtError:
        status = response.status_code
        if status == 401:
            has_key = "Authorization" in self._client.headers
            fault = "does not accept this API key" if has_key else "needs its API key"
            return InputError(f"{self.server} {fault}; pass api_key or set SSMRT_API_KEY")
        try:
            message = " ".join(response.json()["error"].split())
        except (ValueError, KeyError, TypeError, AttributeError):
            return DeviceError(f"{self.server} answered with status {status}; check the URL")
        if status == 404:
            return ModelError(message)
        if status in (429, 503):
            return OverloadedError(message)
        return InputError(message) if status < 500 else InferenceError(message)


def read_tensors(response: httpx.Response) -> dict[str, Array]:
    """The outputs in an Open Inference Protocol response."""
    body = memoryview(response.content)
    try:
        length = int(response.headers.get(JSON_LENGTH_HEADER, len(body)))
        outputs = InferenceResponse.model_validate_json(bytes(body[:length])).outputs
        return decode_tensors(outputs, body[length:])
    except ValueError:
        raise InferenceError("the server's answer is damaged; check any proxy before it") from None


def _split(url: str) -> tuple[str, str]:
    """`http://host:port/prefix/name` as (`http://host:port/prefix`, `name`)."""
    try:
        parts = urlsplit(url)
        prefix, _, name = parts.path.rstrip("/").rpartition("/")
        usable = bool(httpx.URL(url).host) and parts.port != 0
    except (ValueError, httpx.InvalidURL):
        usable = False
    if not usable or not name or parts.username is not None or parts.query:
        raise InputError("a remote model is written http://host:port/name, with nothing else")
    return f"{parts.scheme}://{parts.netloc}{prefix}", unquote(name)
