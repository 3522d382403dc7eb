"""Request bodies: reading one within the limits, and parsing its JSON."""

import asyncio
import codecs
import difflib
import re
import zlib
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np
import pydantic
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from ssmrt.runtime import InputError
from ssmrt.runtime.errors import printable
from ssmrt.runtime.remote.tensor_wire import JSON_LENGTH_HEADER
from ssmrt.server.http.errors import HttpError
from ssmrt.server.settings import Settings

_Model = TypeVar("_Model", bound=pydantic.BaseModel)
_Result = TypeVar("_Result")

_INLINE_BYTES = 8192  # about a millisecond of tokenizing; a thread hand-over costs a fifth of that
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_STATE_UPLOAD = re.compile("/v1/states/[^/]+/content")
# OpenAI's codes for pydantic's kinds of error. Any other is invalid_type or invalid_value.
_CODES = {
    "missing": "missing_required_parameter",
    "too_short": "empty_array",
    "too_long": "array_above_max_length",
    "string_too_long": "string_above_max_length",
}


async def off_loop(size: int, work: Callable[[], _Result]) -> _Result:
    """Does work on `size` bytes: at once if that is little, otherwise on a thread."""
    return work() if size <= _INLINE_BYTES else await asyncio.to_thread(work)


async def read_body(path: str, headers: Headers, receive: Receive, settings: Settings) -> bytes:
    """The whole body, decompressed. One that is too large is refused before it has all come."""
    limit, advice = settings.max_text_bytes, "send less in one request"
    if path.startswith("/v2/") and JSON_LENGTH_HEADER in headers:
        limit = settings.max_json_bytes + settings.max_tensor_bytes
    elif path.startswith("/v2/"):
        limit, advice = settings.max_json_bytes, "send the tensors as binary data"
    elif _STATE_UPLOAD.fullmatch(path):
        limit, advice = settings.state_quota_bytes, "that is an API key's whole quota"
    elif path in ("/v1/embeddings", "/classify", "/v1/audio/transcriptions"):
        limit = settings.max_json_bytes  # these may hold images or audio
    too_large = HttpError(413, f"the body is over the limit of {limit} bytes; {advice}")

    if byte_count(headers, "Content-Length", 0) > limit:
        raise too_large
    parts, size, more = [], 0, True
    while more:
        try:
            async with asyncio.timeout(settings.stall_seconds):
                message = await receive()
        except TimeoutError:
            raise HttpError(408, "the body stopped arriving; send the request again") from None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        parts.append(message.get("body", b""))
        size, more = size + len(parts[-1]), message.get("more_body", False)
        if size > limit:
            raise too_large

    body = b"".join(parts)
    encoding = headers.get("content-encoding", "identity").lower()
    if encoding != "identity":
        body = await asyncio.to_thread(_inflate, body, encoding, limit + 1)
        if len(body) > limit:
            raise too_large
    return body


def byte_count(headers: Headers, name: str, default: int) -> int:
    value = headers.get(name)
    if value is None:
        return default
    if not (value.isascii() and value.isdecimal() and len(value) <= 20):
        raise InputError(f"the header {name} must be a number of bytes")
    return int(value)


def parse_json(model: type[_Model], text: bytes, settings: Settings) -> _Model:
    text = text.removeprefix(codecs.BOM_UTF8)
    if _deeper_than(text, settings.max_json_depth):
        raise InputError(f"the JSON nests deeper than the limit of {settings.max_json_depth}")
    try:
        return model.model_validate_json(text)
    except pydantic.ValidationError as error:
        raise _first_fault(error) from None


def body_schema(model: type[pydantic.BaseModel]) -> dict[str, object]:
    """The `openapi_extra` of a route that parses `model` itself."""
    schema = model.model_json_schema()
    definitions = schema.pop("$defs", {})

    def inline(node: object) -> object:
        if isinstance(node, list):
            return list(map(inline, node))
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            return inline(definitions[node["$ref"].rpartition("/")[2]])
        # A discriminator's mapping would name the definitions that are gone.
        return {key: inline(value) for key, value in node.items() if key != "discriminator"}

    content = {"application/json": {"schema": inline(schema)}}
    return {"requestBody": {"required": True, "content": content}}


def _inflate(body: bytes, encoding: str, most: int) -> bytes:
    if encoding not in _WINDOW_BITS:
        raise HttpError(415, "Content-Encoding must be gzip or deflate, or be left out")
    stream = zlib.decompressobj(_WINDOW_BITS[encoding])
    try:
        inflated = stream.decompress(body, most)
        if stream.eof or len(inflated) == most:
            return inflated
    except zlib.error:
        pass
    raise InputError(f"the body is not valid {encoding} data; check Content-Encoding")


def _deeper_than(text: bytes, limit: int) -> bool:
    if text.count(b"[") + text.count(b"{") <= limit:
        return False
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    brackets = marks[~quotes & ~np.logical_xor.accumulate(quotes)]
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    return bool(np.cumsum(2 * opens.astype(np.int8) - 1, dtype=np.int32).max(initial=0) > limit)


def _first_fault(error: pydantic.ValidationError) -> HttpError:
    faults = error.errors(include_url=False, include_input=False)
    first = faults[0]
    if first["type"] == "json_invalid":
        message = f"the body is not valid JSON ({first['msg'].partition(': ')[2]})"
        return HttpError(400, message, code="invalid_json")
    if isinstance(cause := first.get("ctx", {}).get("error"), HttpError | InputError):
        return cause if isinstance(cause, HttpError) else HttpError(400, str(cause))
    # Each member of a union reports on its own, and the one that got furthest is the one meant.
    fault = max(
        (f for f in faults if f["loc"][:1] == first["loc"][:1]),
        key=lambda f: (len(f["loc"]), f["type"] == "union_tag_invalid"),
    )
    steps = [str(step)[:60] for step in fault["loc"]]
    place = ".".join(steps[:1] + [step for step in steps[1:] if not _names_a_type(step)])
    if fault["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return unsupported(place)
    message = fault["msg"][:1].lower() + fault["msg"][1:]
    usual = "invalid_type" if fault["type"].endswith("_type") else "invalid_value"
    message = f"{place or 'the body'}: {printable(message, 300)}"
    return HttpError(400, message, param=place or None, code=_CODES.get(fault["type"], usual))


def _names_a_type(step: str) -> bool:
    return step in ("str", "int", "bool", "constrained-str", "constrained-int") or (
        "[" in step or step[:1].isupper()
    )


def unknown(field: str, known: Iterable[str]) -> HttpError:
    """For a field that the route does not have. If it looks like a typo, the error says of what."""
    advice = f"did you mean {meant!r}?" if (meant := likely_meant(field, known)) else "leave it out"
    message = f"the field {field!r:.80} is not supported; {advice}"
    code = "unknown_parameter" if meant else "unsupported_parameter"
    return HttpError(400, message, param=field[:80], code=code)


def likely_meant(word: str, known: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word[:80].lower(), list(known), 1, 0.8)), None)


def unsupported(field: str) -> HttpError:
    message = f"the field {field!r:.80} is not supported with this value; leave it out"
    return HttpError(400, message, param=field[:80], code="unsupported_parameter")
