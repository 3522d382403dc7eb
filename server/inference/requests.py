"""An inference request: JSON, perhaps followed by the tensors' bytes."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated

from pydantic import Field
from starlette.datastructures import Headers

from ssmrt.runtime import InputError
from ssmrt.runtime.remote.tensor_wire import (
    DTYPES,
    JSON_LENGTH_HEADER,
    Message,
    Parameters,
    Tensor,
    decode_tensors,
)
from ssmrt.runtime.types.tensors import Array
from ssmrt.server.http.bodies import byte_count, likely_meant, parse_json, unknown, unsupported
from ssmrt.server.http.errors import HttpError
from ssmrt.server.settings import Settings

SequenceId = int | str

# Triton's extensions that we lack, and that would change where a tensor is or what it holds.
_EXTENSIONS = (
    "classification",
    "shared_memory_region",
    "shared_memory_byte_size",
    "shared_memory_offset",
)


class RequestParameters(Parameters):
    binary_data_output: bool = False
    sequence_id: Annotated[int, Field(ge=0, lt=2**64)] | Annotated[str, Field(max_length=128)] = 0
    """0 and the empty string mean no sequence."""
    sequence_start: bool = False
    sequence_end: bool = False


class OutputParameters(Parameters):
    binary_data: bool | None = None


class RequestedOutput(Message):
    name: str
    parameters: OutputParameters = OutputParameters()


class InferenceRequest(Message):
    id: Annotated[str, Field(max_length=1024)] | None = None
    model_name: str | None = Field(None, description="KServe's client repeats the URL's name.")
    parameters: RequestParameters = RequestParameters()
    inputs: Annotated[list[Tensor], Field(fail_fast=True, default_factory=list)]
    outputs: Annotated[list[RequestedOutput], Field(fail_fast=True)] | None = None

    def wants_binary(self, name: str) -> bool:
        for output in self.outputs or ():
            if output.name == name and output.parameters.binary_data is not None:
                return output.parameters.binary_data
        return self.parameters.binary_data_output


def json_length(headers: Headers, body: bytes, settings: Settings) -> int:
    """Where the JSON ends and the tensors' bytes begin."""
    length = byte_count(headers, JSON_LENGTH_HEADER, len(body))
    if length > len(body):
        raise InputError(f"{JSON_LENGTH_HEADER} is {length}, but the body has {len(body)} bytes")
    if length > settings.max_json_bytes:
        limit = settings.max_json_bytes
        raise HttpError(413, f"the JSON is over the limit of {limit} bytes; send binary tensors")
    return length


def parse_inference(
    headers: Headers, body: bytes, settings: Settings
) -> tuple[InferenceRequest, dict[str, Array]]:
    length = json_length(headers, body, settings)
    request = parse_json(InferenceRequest, body[:length], settings)
    parameters = request.parameters
    inputs = (tensor.parameters for tensor in request.inputs if tensor.parameters is not None)
    for each in (parameters, *inputs, *(output.parameters for output in request.outputs or ())):
        _check_extras(each)
    if (parameters.sequence_start or parameters.sequence_end) and not parameters.sequence_id:
        raise InputError(
            "sequence_start and sequence_end need a sequence_id that is not 0 or empty"
        )
    check_size("the inputs", sum(map(_declared_bytes, request.inputs)), settings)
    return request, decode_tensors(request.inputs, memoryview(body)[length:])


def check_size(what: str, size: int, settings: Settings) -> None:
    if size > settings.max_tensor_bytes:
        message = f"{what} are over the limit of {settings.max_tensor_bytes} bytes"
        raise HttpError(413, f"{message}; split the request")


def check_reply(
    outputs: Mapping[str, Array], is_binary: Callable[[str], bool], settings: Settings
) -> None:
    """Checks the outputs' real sizes. Writing a value as JSON takes some 80 bytes of memory."""
    check_size("the outputs", sum(array.nbytes for array in outputs.values()), settings)
    limit = settings.max_json_bytes // 2  # as many as a request's JSON can hold
    if sum(array.size for name, array in outputs.items() if not is_binary(name)) > limit:
        message = f"the outputs are over the limit of {limit} values in JSON"
        raise HttpError(413, f"{message}; ask for them as binary data")


def _check_extras(parameters: Parameters) -> None:
    """A client's own parameters are labels. A mistyped `sequence_id` must not pass for one."""
    declared = type(parameters).model_fields
    for name, value in (parameters.model_extra or {}).items():
        if (name in _EXTENSIONS and value) or (name == "content_type" and value == "base64"):
            raise unsupported(name)
        if value is not None and likely_meant(name, declared):
            raise unknown(name, declared)


def _declared_bytes(tensor: Tensor) -> int:
    """A size of 0 counts as 1: an empty tensor's other sizes can still set those of outputs."""
    item = DTYPES[tensor.datatype].itemsize if tensor.datatype in DTYPES else 1
    return item * math.prod(size or 1 for size in tensor.shape)
