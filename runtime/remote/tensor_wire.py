"""Tensors as the Open Inference Protocol carries them: in the JSON, or as bytes after it.

Both the server and the remote classes read and write through this file.
"""

import math
import struct
from collections.abc import Sequence
from typing import Annotated, Any

import ml_dtypes
import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from ssmrt.runtime.errors import InputError
from ssmrt.runtime.types.tensors import Array, Dimension, TensorSpec

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BYTES": np.dtype(object),
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}

_MOST_BYTES = 1 << 53  # the last whole number that every JSON reader keeps exact
_STRING_LENGTH = struct.Struct("<I")
# Strict JSON has no literal for these, so they travel as the strings of protobuf's JSON mapping.
_NOT_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


class Message(BaseModel):
    """JSON in which an unknown field or a value of the wrong type is an error."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)


class Parameters(Message):
    """The protocol lets a client add any of its own. The server refuses those that matter."""

    model_config = ConfigDict(extra="allow")


class TensorParameters(Parameters):
    binary_data_size: Annotated[int, Field(ge=0, le=_MOST_BYTES)] | None = None


class Tensor(Message):
    name: str
    datatype: Annotated[str, Field(json_schema_extra={"enum": list(DTYPES)})]
    shape: Annotated[list[NonNegativeInt], Field(max_length=32, fail_fast=True)]
    parameters: TensorParameters | None = None
    data: list[object] | None = None


class InferenceResponse(BaseModel):
    model_name: str
    model_version: str | None = None
    id: str | None = None
    outputs: list[Tensor]


class TensorMetadata(BaseModel):
    name: str
    datatype: str
    shape: list[int]
    dimensions: list[Dimension] | None = None
    """`shape` with the names of its free sizes; null when the model does not give the rank."""
    optional: bool = False

    @classmethod
    def of(cls, spec: TensorSpec, *, optional: bool = False) -> "TensorMetadata":
        assert spec.dtype is not None
        dimensions = None if spec.shape is None else list(spec.shape)
        sizes = [None] if dimensions is None else dimensions
        return cls(
            name=spec.name,
            datatype=DATATYPES[spec.dtype],
            shape=[size if isinstance(size, int) else -1 for size in sizes],
            dimensions=dimensions,
            optional=optional,
        )

    def spec(self) -> TensorSpec:
        shape = None if self.dimensions is None else tuple(self.dimensions)
        return TensorSpec(self.name, DTYPES.get(self.datatype), shape)


class ModelMetadata(BaseModel):
    name: str
    versions: list[str] = []
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]
    device: str = "unknown"
    generates: bool = False


def encode_tensor(name: str, array: Array, *, binary: bool) -> tuple[Tensor, bytes]:
    """The tensor's entry in the JSON, and the bytes that follow the JSON (none unless `binary`)."""
    datatype = "BYTES" if array.dtype.kind == "U" else DATATYPES[array.dtype]
    shape = list(array.shape)
    if not binary:
        values = _to_values(array.reshape(-1))
        return Tensor(name=name, datatype=datatype, shape=shape, data=values), b""
    if datatype == "BYTES":
        strings = (item if isinstance(item, bytes) else item.encode() for item in array.flat)
        raw = b"".join(_STRING_LENGTH.pack(len(string)) + string for string in strings)
    else:
        raw = array.tobytes()
    parameters = TensorParameters(binary_data_size=len(raw))
    return Tensor(name=name, datatype=datatype, shape=shape, parameters=parameters), raw


def decode_tensors(tensors: Sequence[Tensor], tail: memoryview) -> dict[str, Array]:
    """The arrays of a message, given the bytes that followed its JSON."""
    arrays: dict[str, Array] = {}
    for tensor in tensors:
        size = tensor.parameters.binary_data_size if tensor.parameters else None
        try:
            if tensor.name in arrays:
                raise InputError("is given twice")
            arrays[tensor.name] = _decode(tensor, size, tail)
        except InputError as error:
            raise InputError(f"tensor {tensor.name!r:.80} {error}") from None
        tail = tail[size or 0 :]
    if tail:
        raise InputError(f"{len(tail)} bytes follow the last tensor; check each binary_data_size")
    return arrays


def _decode(tensor: Tensor, size: int | None, tail: memoryview) -> Array:
    dtype = DTYPES.get(tensor.datatype)
    if dtype is None:
        raise InputError(f"has datatype {tensor.datatype!r:.40}; use one of {', '.join(DTYPES)}")
    if dtype.itemsize * math.prod(n or 1 for n in tensor.shape) > _MOST_BYTES:
        raise InputError("has a shape that is too large")
    if tensor.data is not None and size is None:
        flat = _from_values(tensor.data, dtype)
    elif tensor.data is None and size is not None:
        if size > len(tail):
            raise InputError(f"has binary_data_size {size}, but {len(tail)} bytes are left")
        flat = _from_bytes(tail[:size], dtype, math.prod(tensor.shape))
    else:
        raise InputError("needs either data or the parameter binary_data_size")
    if flat.size != math.prod(tensor.shape):
        raise InputError(f"has {flat.size} values, which do not fill the shape {tensor.shape}")
    return flat.reshape(tensor.shape)


def _to_values(flat: Array) -> list[object]:
    if flat.dtype.kind in "biuUO":
        return list(flat.tolist())
    wide = flat.astype(np.float64)
    values: list[object] = wide.tolist()
    for index in np.flatnonzero(~np.isfinite(wide)):
        values[index] = _NOT_FINITE[str(values[index])]
    return values


def _from_values(nested: list[object], dtype: np.dtype[Any]) -> Array:
    values: list[Any] = nested
    while (kinds := set(map(type, values))) == {list}:
        if len(set(map(len, values))) > 1:
            raise InputError("has rows of different lengths")
        values = [value for row in values for value in row]
    if dtype.kind in "bO":
        if not kinds <= {bool if dtype.kind == "b" else str}:
            raise InputError(f"must hold only {'booleans' if dtype.kind == 'b' else 'strings'}")
        return np.array(values, dtype)
    if dtype.kind in "iu":
        span = np.iinfo(dtype)
        if not kinds <= {int} or (
            values and not span.min <= min(values) <= max(values) <= span.max
        ):
            raise InputError(f"must hold only integers from {span.min} to {span.max}")
        return np.array(values, dtype)
    words = {value for value in values if isinstance(value, str)} if str in kinds else set()
    if not kinds <= {int, float, str} or not words <= set(_NOT_FINITE.values()):
        raise InputError("must hold only numbers")
    try:
        with np.errstate(over="raise"):
            return np.array(list(map(float, values)), np.float64).astype(dtype)
    except (OverflowError, FloatingPointError):
        raise InputError(f"holds a number too large for {DATATYPES[dtype]}") from None


def _from_bytes(raw: memoryview, dtype: np.dtype[Any], count: int) -> Array:
    if dtype.kind == "O":
        return _strings_from_bytes(raw, count)
    if len(raw) != count * dtype.itemsize:
        raise InputError(f"has {len(raw)} bytes, but its shape takes {count * dtype.itemsize}")
    if dtype.kind == "b":
        return np.frombuffer(raw, np.uint8).astype(dtype)
    return np.frombuffer(raw, dtype).copy()  # the copy is aligned, and writable


def _strings_from_bytes(raw: memoryview, count: int) -> Array:
    strings, end = [], 0
    try:
        for _ in range(count):
            start = end + _STRING_LENGTH.size
            end = start + _STRING_LENGTH.unpack_from(raw, end)[0]
            strings.append(str(raw[start:end], "utf-8"))
    except (struct.error, UnicodeDecodeError):
        end = -1
    if end != len(raw):
        raise InputError(f"must be {count} UTF-8 strings, each after its 4-byte length")
    return np.array(strings, object)
