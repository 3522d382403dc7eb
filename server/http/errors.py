"""Errors as HTTP: the status that each one gets, and the body that each protocol expects."""

from collections.abc import Mapping
from typing import Literal, TypeVar

from pydantic import BaseModel
from starlette.responses import Response

from ssmrt.runtime import ContextLengthError, InputError, OverloadedError, SsmrtError
from ssmrt.runtime.errors import MemoryLimitError

_Error = TypeVar("_Error", bound=Exception)

_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}


class HttpError(SsmrtError):
    """An error that knows its status, and perhaps the field at fault."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
        self.headers = _HEADERS.get(status) if headers is None else headers


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAIError(BaseModel):
    error: ErrorDetail


class AnthropicError(OpenAIError):
    type: Literal["error"] = "error"


class PlainError(BaseModel):
    error: str


def without_frames(error: _Error) -> _Error:
    """A traceback's frames would keep the request's body until the next garbage collection."""
    error.__cause__ = error.__context__ = error.__traceback__ = None
    return error


def as_http(error: SsmrtError) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, OverloadedError):
        return HttpError(429, str(error), code="queue_full")
    if isinstance(error, ContextLengthError):  # LiteLLM and LangChain look for these very words
        message = f"This model's maximum context length is {error.limit} tokens: {error}"
        return HttpError(400, message, code="context_length_exceeded")
    if isinstance(error, MemoryLimitError):
        return HttpError(413, str(error))
    return HttpError(400 if isinstance(error, InputError) else 500, str(error))


def error_json(path: str, error: SsmrtError) -> str:
    """The error in the format of the protocol that `path` belongs to."""
    found = as_http(error)
    message = str(found).encode(errors="replace").decode()
    if path.startswith(("/v2", "/ssmrt/")):
        return PlainError(error=message).model_dump_json()
    is_anthropic = path.startswith("/v1/messages")
    kind = (_ANTHROPIC_TYPES if is_anthropic else _TYPES).get(found.status, "invalid_request_error")
    if found.status >= 500 and kind == "invalid_request_error":
        kind = "api_error" if is_anthropic else "server_error"
    if is_anthropic and found.code == "context_length_exceeded":
        message = f"prompt is too long. {message}"
    detail = ErrorDetail(message=message, type=kind, param=found.param, code=found.code)
    return (AnthropicError if is_anthropic else OpenAIError)(error=detail).model_dump_json()


def error_response(path: str, error: SsmrtError) -> Response:
    found = as_http(error)
    return Response(error_json(path, found), found.status, found.headers, "application/json")
