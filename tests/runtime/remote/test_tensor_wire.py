import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ssmrt.runtime import InputError
from ssmrt.runtime.remote.tensor_wire import DTYPES, Tensor, decode_tensors, encode_tensor


@given(
    datatype=st.sampled_from(sorted(DTYPES.keys() - {"BYTES", "BOOL"})),
    shape=st.lists(st.integers(0, 4), max_size=3),
    binary=st.booleans(),
)
def test_any_bits_survive_the_trip_through_strict_json(datatype, shape, binary):
    dtype = DTYPES[datatype]
    bits = np.random.default_rng(0).bytes(int(np.prod(shape)) * dtype.itemsize)
    array = np.frombuffer(bits, dtype).reshape(shape).T
    tensor, raw = encode_tensor("x", array, binary=binary)
    text = json.dumps(tensor.model_dump(), allow_nan=False)
    found = decode_tensors([Tensor.model_validate_json(text)], memoryview(raw))["x"]
    assert (found.dtype, found.shape) == (dtype, array.shape)
    with np.errstate(invalid="ignore"):
        assert ((found == array) | ((found != found) & (array != array))).all()


@pytest.mark.parametrize(
    ("datatype", "content"),
    [
        ("UINT8", [256]),
        ("UINT8", [-1]),
        ("INT32", [1.5]),
        ("INT32", [True]),
        ("BOOL", [1]),
        ("BYTES", [1]),
        ("FP16", [1e6]),
        ("BF16", [1e300]),
        ("FP64", [10**400]),
        ("FP32", b"abc"),
        ("BYTES", b"\x05\0\0\0abc"),
        ("BYTES", b"\x01\0\0\0abc"),
        ("BYTES", b"\x01\0\0\0\xff"),
        ("BYTES", b"\x01"),
    ],
    ids=range(14),
)
def test_a_value_that_its_type_cannot_hold_is_refused(datatype, content):
    raw = content if isinstance(content, bytes) else b""
    fields = {"parameters": {"binary_data_size": len(raw)}} if raw else {"data": content}
    with pytest.raises(InputError, match="tensor 'x'"):
        decode_tensors([Tensor(name="x", datatype=datatype, shape=[1], **fields)], memoryview(raw))
