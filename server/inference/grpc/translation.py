"""Between the messages of gRPC and the HTTP requests and responses that mean the same."""

import json
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from ssmrt.runtime import InputError, SsmrtError
from ssmrt.runtime.remote.tensor_wire import DTYPES, JSON_LENGTH_HEADER, InferenceResponse
from ssmrt.server.http.errors import HttpError, without_frames
from ssmrt.server.inference.grpc.messages import MESSAGES
from ssmrt.server.settings import Settings

# The field of a tensor's typed contents, by datatype. FP16 and BF16 have none.
_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    "INT64": "int64_contents",
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}


@dataclass(frozen=True)
class HttpRequest:
    method: str
    path: str
    body: bytes = field(default=b"", repr=False)
    headers: dict[str, str] = field(default_factory=dict)
    id: str = ""
    sequence: Hashable = None
    """Equal for the requests of one sequence, and None outside any."""
    fault: SsmrtError | None = None
    """Why the message could not be translated. The gateway answers and logs it."""


def refused(fault: SsmrtError, request_id: str = "") -> HttpRequest:
    return HttpRequest("POST", "/v2", id=request_id, fault=without_frames(fault))


def model_request(data: bytes, suffix: str, settings: Settings) -> HttpRequest:
    """A question about one model, such as whether it is "/ready"."""
    try:
        asked = _parse("ModelRequest", data, settings)
    except SsmrtError as error:
        return refused(error)
    return HttpRequest("GET", _model_path(asked.name, asked.version) + suffix)


def infer_request(data: bytes, settings: Settings) -> HttpRequest:
    asked = None
    try:
        asked = _parse("ModelInferRequest", data, settings)
        raws = _raw_inputs(asked)
    except SsmrtError as error:
        return refused(error, asked.id if asked else "")
    parameters = _parameters(asked.parameters)
    inputs = [
        {
            "name": tensor.name,
            "datatype": tensor.datatype,
            "shape": list(tensor.shape),
            "parameters": _parameters(tensor.parameters) | {"binary_data_size": len(raw)},
        }
        for tensor, raw in zip(asked.inputs, raws, strict=True)
    ]
    outputs = [
        {"name": output.name, "parameters": _parameters(output.parameters) | {"binary_data": True}}
        for output in asked.outputs
    ]
    request = {"id": asked.id, "parameters": parameters | {"binary_data_output": True}}
    head = json.dumps(request | {"inputs": inputs, "outputs": outputs}).encode()
    sequence_id = parameters.get("sequence_id")
    return HttpRequest(
        "POST",
        _model_path(asked.model_name, asked.model_version) + "/infer",
        b"".join([head, *raws]),
        {JSON_LENGTH_HEADER: str(len(head))},
        asked.id,
        (asked.model_name, sequence_id) if sequence_id else None,
    )


def infer_response(body: bytes, json_length: int) -> Any:
    reply, start = InferenceResponse.model_validate_json(body[:json_length]), json_length
    response = MESSAGES["ModelInferResponse"](
        model_name=reply.model_name, model_version=reply.model_version, id=reply.id
    )
    for tensor in reply.outputs:
        assert tensor.parameters is not None and tensor.parameters.binary_data_size is not None
        end = start + tensor.parameters.binary_data_size
        response.outputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
        response.raw_output_contents.append(body[start:end])
        start = end
    return response


def _parse(kind: str, data: bytes, settings: Settings) -> Any:
    """All but raw tensors grows when it is parsed, so it has the limit that JSON has."""
    limit = settings.max_json_bytes
    try:
        if len(data) > limit:
            raws = MESSAGES["RawInputs"].FromString(data).raw_input_contents
            if len(data) - sum(map(len, raws)) > limit:
                message = f"the message is over the limit of {limit} bytes"
                raise HttpError(413, f"{message}; send the tensors as raw_input_contents")
        return MESSAGES[kind].FromString(data)
    except DecodeError:
        raise InputError("the message is not one of the Open Inference Protocol") from None


def _model_path(name: str, version: str) -> str:
    """A slash would lead to another route. No model's name has one."""
    name, version = (part.replace("/", "%2F") for part in (name, version))
    return f"/v2/models/{name}/versions/{version}" if version else f"/v2/models/{name}"


def _parameters(entries: Iterable[Any]) -> dict[str, object]:
    chosen = ((entry.key, entry.value, entry.value.WhichOneof("choice")) for entry in entries)
    return {key: getattr(value, choice) for key, value, choice in chosen if choice}


def _raw_inputs(asked: Any) -> list[bytes]:
    if not asked.raw_input_contents:
        return list(map(_raw_contents, asked.inputs))
    if any(tensor.contents.ListFields() for tensor in asked.inputs):
        raise InputError("raw_input_contents cannot be mixed with a tensor's contents; use one")
    if (count := len(asked.raw_input_contents)) != len(asked.inputs):
        raise InputError(f"there are {count} raw_input_contents for {len(asked.inputs)} inputs")
    return list(asked.raw_input_contents)


def _raw_contents(tensor: Any) -> bytes:
    filled, own = tensor.contents.ListFields(), _CONTENTS.get(tensor.datatype)
    if not filled or tensor.datatype not in DTYPES:  # the route checks the size and the datatype
        return b""
    if [descriptor.name for descriptor, _ in filled] != [own]:
        place = own or "raw_input_contents"
        raise InputError(f"tensor {tensor.name!r:.80} is {tensor.datatype}, which goes in {place}")
    values, dtype = filled[0][1], DTYPES[tensor.datatype]
    if tensor.datatype == "BYTES":
        return b"".join(len(value).to_bytes(4, "little") + value for value in values)
    if dtype.kind in "iu":
        span = np.iinfo(dtype)
        if not span.min <= min(values) <= max(values) <= span.max:
            raise InputError(
                f"tensor {tensor.name!r:.80} must hold only integers from {span.min} to {span.max}"
            )
    return np.fromiter(values, dtype, len(values)).tobytes()
