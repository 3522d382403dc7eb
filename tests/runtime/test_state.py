import errno
import struct

import ml_dtypes
import numpy as np
import pytest

from ssmrt.runtime import InputError, State
from ssmrt.runtime.replacing import replacing

STATE = State(
    "abc",
    (5, 6, 7),
    {
        "0.ssm": np.arange(6, dtype=np.float32).reshape(2, 3),
        "1.key": np.arange(6).astype(ml_dtypes.bfloat16).reshape(1, 2, 3),
    },
)


def test_a_state_comes_back_as_saved(tmp_path):
    STATE.save(tmp_path / "s")
    loaded = State.load(tmp_path / "s")
    assert (loaded.fingerprint, loaded.token_ids, loaded.nbytes) == ("abc", (5, 6, 7), 36)
    for name, tensor in STATE.tensors.items():
        np.testing.assert_array_equal(loaded.tensors[name], tensor, strict=True)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a saved state"),
        (lambda data: b"PK" + data, "not a saved state"),
        (lambda data: data[:-1], "truncated or damaged"),
        (lambda data: data[:-1] + b"\xff", "truncated or damaged"),
        (lambda data: data[:8] + struct.pack("<I", 2) + data[12:], "format 2 .* upgrade ssmrt"),
        (lambda data: data[:12] + struct.pack("<Q", 9) + data[20:], "malformed header"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(tmp_path, damage, message):
    path = tmp_path / "s"
    STATE.save(path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        State.load(path)


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "disk full")])
def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(tmp_path, failure):
    (tmp_path / "s").write_bytes(b"earlier")
    with pytest.raises(type(failure)), replacing(tmp_path / "s") as file:
        file.write(b"half")
        raise failure
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]
