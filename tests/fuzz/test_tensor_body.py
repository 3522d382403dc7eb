"""The body of an Open Inference Protocol request, from the bytes to the arrays."""

import json
import math
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.datastructures import Headers

from ssmrt.runtime import InputError
from ssmrt.runtime.remote.tensor_wire import DTYPES, JSON_LENGTH_HEADER, Tensor, decode_tensors
from ssmrt.server.http.errors import HttpError
from ssmrt.server.inference.requests import parse_inference
from ssmrt.server.settings import Settings
from tests.fuzz.damage import cases, damaged_bytes, damaged_json, within_memory, works_or_raises


def as_bytes(array):
    if array.dtype != object:
        return array.tobytes()
    return b"".join(struct.pack("<I", len(s.encode())) + s.encode() for s in array.flat)


def valid_request(draw):
    inputs, tail = [], b""
    for name in "xyz"[: draw(st.integers(1, 3))]:
        datatype = draw(st.sampled_from([*DTYPES, "BYTES", "BYTES"]))
        shape = draw(st.lists(st.integers(0, 3), max_size=3))
        numbers = np.arange(math.prod(shape)).reshape(shape)
        array = (numbers.astype(str) if datatype == "BYTES" else numbers).astype(DTYPES[datatype])
        inputs.append({"name": name, "datatype": datatype, "shape": shape})
        if draw(st.integers(0, 3)):
            inputs[-1]["parameters"] = {"binary_data_size": len(as_bytes(array))}
            tail += as_bytes(array)
        else:
            inputs[-1]["data"] = np.atleast_1d(numbers if datatype == "BF16" else array).tolist()
    return {"inputs": inputs}, tail


@cases(3)
@given(st.data(), st.sampled_from(["fields"] * 3 + ["text", "tail", "length"]))
def test_a_damaged_body_is_refused_or_read_as_it_stands(data, part):
    request, tail = valid_request(data.draw)
    text = json.dumps(damaged_json(data.draw, request) if part == "fields" else request).encode()
    text = damaged_bytes(data.draw, text) if part == "text" else text
    tail = damaged_bytes(data.draw, tail) if part == "tail" else tail
    lengths = [len(text) - 1, len(text) + 1, 0, -1, 2**64, "", "1e2", "9" * 5000]
    length = data.draw(st.sampled_from(lengths)) if part == "length" else len(text)
    headers, body = Headers({JSON_LENGTH_HEADER: str(length)}), text + tail

    with works_or_raises((InputError, HttpError)):
        with within_memory(1_000_000 + 100 * len(body)):
            asked, arrays = parse_inference(headers, body, Settings())
        rest = body[length:]
        for tensor in asked.inputs:
            array = arrays[tensor.name]
            assert (array.dtype, list(array.shape)) == (DTYPES[tensor.datatype], tensor.shape)
            if tensor.data is None:
                size = tensor.parameters.binary_data_size
                sent, rest = rest[:size], rest[size:]
                assert as_bytes(array) == (bytes(map(bool, sent)) if array.dtype == bool else sent)
        assert not rest


@pytest.mark.parametrize("shape", [[0, 2**63], [0, 2**62, 4], [10**4000] * 2], ids=range(3))
def test_a_shape_that_no_array_can_have_is_refused(shape):
    tensor = Tensor(name="x", datatype="FP32", shape=shape, parameters={"binary_data_size": 0})
    with pytest.raises(InputError, match="tensor 'x' has a shape that is too large"):
        decode_tensors([tensor], memoryview(b""))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"shape": [-1] * 100_000}, "shape"),
        ({"shape": [1], "parameters": {"binary_data_size": 10**4000}}, "binary_data_size"),
    ],
)
def test_a_refusal_stays_small_however_large_the_fault(fields, message):
    body = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", **fields}]}).encode()
    with within_memory(10 * len(body) + 100_000), pytest.raises(HttpError, match=message) as error:
        parse_inference(Headers(), body, Settings())
    assert len(str(error.value)) < 200
