"""The routes under /v2."""

from collections.abc import Callable

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from ssmrt.runtime.remote.tensor_wire import (
    JSON_LENGTH_HEADER,
    InferenceResponse,
    ModelMetadata,
    TensorMetadata,
    encode_tensor,
)
from ssmrt.server.http.bodies import body_schema, off_loop
from ssmrt.server.http.errors import HttpError, PlainError
from ssmrt.server.inference.batching import Tensors
from ssmrt.server.inference.graphs import VERSION, Graph
from ssmrt.server.inference.requests import InferenceRequest, parse_inference
from ssmrt.server.service import Call, server_version

router = APIRouter(
    prefix="/v2", tags=["Open Inference Protocol"], responses={"4XX": {"model": PlainError}}
)

_MODEL = "/models/{name}"
_VERSIONED = "/models/{name}/versions/{version}"
_INFER = body_schema(InferenceRequest)


class ServerMetadata(BaseModel):
    name: str = "ssmrt"
    version: str
    extensions: list[str] = ["binary_tensor_data", "sequence", "sequence(string_id)"]


class ModelStatus(BaseModel):
    name: str
    version: str = VERSION
    state: str = "READY"
    ready: bool = True


@router.get("")
async def server_metadata() -> ServerMetadata:
    return ServerMetadata(version=server_version())


@router.get("/health/live")
async def server_live() -> dict[str, bool]:
    return {"live": True}


@router.get("/health/ready")
async def server_ready() -> dict[str, bool]:
    """Models load before the port opens, and it closes when draining begins."""
    return {"ready": True}


@router.post("/repository/index")
async def list_models(request: Request) -> list[ModelStatus]:
    return [ModelStatus(name=name) for name in Call(request).service.graphs]


@router.get(_MODEL)
@router.get(_VERSIONED, include_in_schema=False)
async def model_metadata(name: str, request: Request) -> ModelMetadata:
    return _graph(name, request).metadata


@router.get(f"{_MODEL}/ready")
@router.get(f"{_VERSIONED}/ready", include_in_schema=False)
async def model_ready(name: str, request: Request) -> ModelStatus:
    return ModelStatus(name=_graph(name, request).name)


@router.get(f"{_MODEL}/config")
@router.get(f"{_VERSIONED}/config", include_in_schema=False)
async def model_config(name: str, request: Request) -> dict[str, object]:
    """The metadata again, in the form of Triton's model configuration, which its tools ask for."""
    graph = _graph(name, request)

    def entry(tensor: TensorMetadata) -> dict[str, object]:
        kind = "STRING" if tensor.datatype == "BYTES" else tensor.datatype
        fields = {"name": tensor.name, "data_type": f"TYPE_{kind}", "dims": tensor.shape}
        return {**fields, "optional": True} if tensor.optional else {**fields}

    config: dict[str, object] = {
        "name": name,
        "platform": graph.metadata.platform,
        "max_batch_size": 0,  # to Triton's clients: the dims include the batch axis
        "input": list(map(entry, graph.metadata.inputs)),
        "output": list(map(entry, graph.metadata.outputs)),
    }
    if graph.streams:
        idle = round(min(Call(request).settings.idle_seconds * 1e6, 2**63))
        config["sequence_batching"] = {"max_sequence_idle_microseconds": idle}
    elif graph.batcher.joins:
        config["dynamic_batching"] = {}
    return config


@router.post(f"{_MODEL}/infer", response_model=InferenceResponse, openapi_extra=_INFER)
@router.post(f"{_VERSIONED}/infer", include_in_schema=False)
async def infer(name: str, request: Request) -> Response:
    call, graph = Call(request), _graph(name, request)
    body, call.exchange.body = call.exchange.body, b""
    asked, feeds = await off_loop(
        len(body), lambda: parse_inference(request.headers, body, call.settings)
    )
    if asked.model_name not in (None, name):
        raise HttpError(400, f"model_name differs from the URL's {name!r}; leave it out")
    names = [output.name for output in asked.outputs or ()]
    results = await graph.infer(
        feeds, names, asked.parameters, call.exchange.client, asked.wants_binary
    )
    return await tensor_response(name, results, asked.wants_binary, asked.id)


async def tensor_response(
    model: str, tensors: Tensors, binary: Callable[[str], bool], request_id: str | None = None
) -> Response:
    def render() -> Response:
        encoded = [
            encode_tensor(name, array, binary=binary(name)) for name, array in tensors.items()
        ]
        outputs = [tensor for tensor, _ in encoded]
        reply = InferenceResponse(
            model_name=model, model_version=VERSION, id=request_id, outputs=outputs
        )
        header = reply.model_dump_json(exclude_none=True).encode()
        if not any(map(binary, tensors)):
            return Response(header, media_type="application/json")
        body = b"".join([header, *(raw for _, raw in encoded)])
        return Response(
            body, 200, {JSON_LENGTH_HEADER: str(len(header))}, "application/octet-stream"
        )

    return await off_loop(sum(array.nbytes for array in tensors.values()), render)


def _graph(name: str, request: Request) -> Graph:
    graph = Call(request).graph(name)
    if request.path_params.get("version", VERSION) != VERSION:
        raise HttpError(404, f"{name} has only version {VERSION}")
    return graph
