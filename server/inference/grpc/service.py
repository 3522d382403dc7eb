"""The methods of `GRPCInferenceService`.

Each call becomes a request to the HTTP app, in this process and with no socket between. So the
two protocols have the same keys, limits, batches, sequences, logs and replicas.
"""

import asyncio
import functools
import json
from collections.abc import AsyncIterator, Callable, Hashable
from dataclasses import dataclass
from typing import Any

import grpc
from google.protobuf import json_format
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message

from ssmrt.runtime.remote.tensor_wire import JSON_LENGTH_HEADER
from ssmrt.server.http.access import identify_client
from ssmrt.server.http.bodies import off_loop
from ssmrt.server.http.errors import HttpError
from ssmrt.server.http.exchange import PROTOCOL_KEY
from ssmrt.server.inference.grpc.messages import MESSAGES, PACKAGE
from ssmrt.server.inference.grpc.translation import (
    HttpRequest,
    infer_request,
    infer_response,
    model_request,
    refused,
)
from ssmrt.server.settings import Settings

_Context = Any  # grpc.aio.ServicerContext, whose messages are bytes here

_PASSED_ON = ("authorization", "x-api-key", "x-request-id", "traceparent", "tracestate")
_STREAM_WINDOW = 64  # requests of one stream that may be open: enough to fill the next batch
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    409: grpc.StatusCode.ALREADY_EXISTS,
    410: grpc.StatusCode.ABORTED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    422: grpc.StatusCode.INVALID_ARGUMENT,
    429: grpc.StatusCode.UNAVAILABLE,  # the code on which clients retry
    503: grpc.StatusCode.UNAVAILABLE,
}


@dataclass(frozen=True)
class _Reply:
    status: int
    headers: Headers
    body: bytes

    @property
    def error(self) -> str:
        return str(json.loads(self.body)["error"])

    async def inference(self) -> Any:
        length = int(self.headers.get(JSON_LENGTH_HEADER, len(self.body)))
        return await off_loop(len(self.body), lambda: infer_response(self.body, length))


class InferenceService:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings

    def handler(self) -> grpc.GenericRpcHandler:
        """Every method is declared as a stream, which is the same on the wire.

        gRPC would otherwise take in a whole message before the key had been checked.
        """
        methods = {
            "ServerLive": self._server_live,
            "ServerReady": self._server_ready,
            "ServerMetadata": self._server_metadata,
            "RepositoryIndex": self._repository_index,
            "ModelReady": self._model_ready,
            "ModelMetadata": self._model_metadata,
            "ModelConfig": self._model_config,
            "ModelInfer": self._model_infer,
        }
        codec = {"response_serializer": lambda message: message.SerializeToString()}
        handlers = {n: grpc.stream_unary_rpc_method_handler(m, **codec) for n, m in methods.items()}
        handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self._stream, **codec)
        return grpc.method_handlers_generic_handler(f"{PACKAGE}.GRPCInferenceService", handlers)

    async def _server_live(self, _: object, context: _Context) -> Any:
        reply = await self._answer(context, HttpRequest("GET", "/v2/health/live"))
        return _from_json("ServerLiveResponse", json.loads(reply.body))

    async def _server_ready(self, _: object, context: _Context) -> Any:
        reply = await self._answer(context, HttpRequest("GET", "/v2/health/ready"), 503)
        return MESSAGES["ReadyResponse"](ready=reply.status == 200)

    async def _server_metadata(self, _: object, context: _Context) -> Any:
        reply = await self._answer(context, HttpRequest("GET", "/v2"))
        return _from_json("ServerMetadataResponse", json.loads(reply.body))

    async def _repository_index(self, _: object, context: _Context) -> Any:
        reply = await self._answer(context, HttpRequest("POST", "/v2/repository/index"))
        return _from_json("RepositoryIndexResponse", {"models": json.loads(reply.body)})

    async def _model_ready(self, _: object, context: _Context) -> Any:
        reply = await self._answer(context, await self._about_model(context, "/ready"), 404, 503)
        return MESSAGES["ReadyResponse"](ready=reply.status == 200)

    async def _model_metadata(self, _: object, context: _Context) -> Any:
        reply = await self._answer(context, await self._about_model(context, ""))
        return _from_json("ModelMetadataResponse", json.loads(reply.body))

    async def _model_config(self, _: object, context: _Context) -> Any:
        reply = await self._answer(context, await self._about_model(context, "/config"))
        return _from_json("ModelConfigResponse", {"config": json.loads(reply.body)})

    async def _model_infer(self, _: object, context: _Context) -> Any:
        reply = await self._answer(context, await self._read_one(context, infer_request))
        return await reply.inference()

    async def _stream(self, messages: AsyncIterator[bytes], context: _Context) -> None:
        """Requests run together, so that they can be batched, and are answered in their order."""
        if (refusal := self._check_key(context)) is not None:
            await self._answer(context, refusal)
        responses = asyncio.Queue[asyncio.Task[Any] | None](_STREAM_WINDOW)
        latest: dict[Hashable, asyncio.Task[Any]] = {}

        async def respond(request: HttpRequest, earlier: asyncio.Task[Any] | None) -> Any:
            if earlier is not None:
                await asyncio.wait([earlier])
            reply = await self._call_app(context, request)
            if latest.get(request.sequence) is asyncio.current_task():
                del latest[request.sequence]
            wrap = MESSAGES["ModelStreamInferResponse"]
            if reply.status != 200:
                return wrap(error_message=reply.error, infer_response={"id": request.id})
            return wrap(infer_response=await reply.inference())

        async def write() -> None:
            while (response := await responses.get()) is not None:
                await context.write(await response)

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(write())
            async for data in messages:
                translate = functools.partial(infer_request, data, self._settings)
                request = await off_loop(len(data), translate)
                response = tasks.create_task(respond(request, latest.get(request.sequence)))
                if request.sequence is not None:
                    latest[request.sequence] = response
                await responses.put(response)
            await responses.put(None)

    async def _about_model(self, context: _Context, suffix: str) -> HttpRequest:
        return await self._read_one(context, functools.partial(model_request, suffix=suffix))

    async def _read_one(
        self, context: _Context, translate: Callable[..., HttpRequest]
    ) -> HttpRequest:
        if (refusal := self._check_key(context)) is not None:
            return refusal
        try:
            async with asyncio.timeout(self._settings.stall_seconds):
                data = await context.read()
        except TimeoutError:
            return refused(HttpError(408, "the message did not arrive; send it again"))
        if data is grpc.aio.EOF:
            return refused(HttpError(400, "the call has no message, or one that is too large"))
        return await off_loop(len(data), lambda: translate(data, settings=self._settings))

    def _check_key(self, context: _Context) -> HttpRequest | None:
        try:
            identify_client(Headers(raw=_headers(context, {})), self._settings)
        except HttpError as error:
            return refused(error)
        return None

    async def _answer(self, context: _Context, request: HttpRequest, *expected: int) -> _Reply:
        """Ends the call with the error's code, unless the status is 200 or is `expected`."""
        reply = await self._call_app(context, request)
        context.set_trailing_metadata((("x-request-id", reply.headers["x-request-id"]),))
        if reply.status not in (200, *expected):
            code = _CODES.get(reply.status, grpc.StatusCode.INTERNAL)
            is_final = reply.headers.get("x-should-retry") == "false"
            await context.abort(grpc.StatusCode.INTERNAL if is_final else code, reply.error)
        return reply

    async def _call_app(self, context: _Context, request: HttpRequest) -> _Reply:
        """gRPC cancels this when the client leaves, and the gateway then stops the work."""
        scope = {
            "type": "http",
            "method": request.method,
            "path": request.path,
            "query_string": b"",
            "headers": _headers(context, request.headers),
            PROTOCOL_KEY: "grpc",
        }
        unread: list[Message] = [{"type": "http.request", "body": request.body}]
        sent: list[Message] = []

        async def receive() -> Message:
            if request.fault is not None:
                raise request.fault
            return unread.pop() if unread else await asyncio.Future[Message]()

        async def send(message: Message) -> None:
            sent.append(message)

        await self._app(scope, receive, send)
        start, *parts = sent
        body = b"".join(part.get("body", b"") for part in parts)
        return _Reply(start["status"], Headers(raw=list(start["headers"])), body)


def _headers(context: _Context, own: dict[str, str]) -> list[tuple[bytes, bytes]]:
    passed = [(key, value) for key, value in context.invocation_metadata() if key in _PASSED_ON]
    return [(key.lower().encode(), value.encode()) for key, value in (*passed, *own.items())]


def _from_json(kind: str, fields: dict[str, object]) -> Any:
    return json_format.ParseDict(fields, MESSAGES[kind](), ignore_unknown_fields=True)
