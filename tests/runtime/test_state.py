import errno
import os
import struct
from unittest import mock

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


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444, 0o666])
def test_a_replaced_file_keeps_its_mode_and_its_draft_is_private(tmp_path, mode):
    path = tmp_path / "s"
    path.touch()
    path.chmod(mode)
    with replacing(path) as file:
        assert os.fstat(file.fileno()).st_mode & 0o777 == 0o600
    assert path.stat().st_mode & 0o777 == mode


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
@pytest.mark.parametrize(("allowed", "expected"), [(True, (7, 9, 0o664)), (False, (0, 0, 0o644))])
def test_the_owner_and_group_are_kept_or_else_no_group_gains(
    tmp_path, monkeypatch, allowed, expected
):
    path = tmp_path / "s"
    path.touch()
    os.chown(path, 7, 9)
    path.chmod(0o664)
    if not allowed:
        monkeypatch.setattr(os, "chown", mock.Mock(side_effect=PermissionError))
    STATE.save(path)
    status = path.stat()
    assert (status.st_uid, status.st_gid, status.st_mode & 0o777) == expected


def test_an_access_list_is_kept(tmp_path):
    """Its mask shows as the group's bits, so the mode alone would let the whole group read."""
    owner, one_user, group, mask, others = (1, 6, 0), (2, 4, 7), (4, 0, 0), (16, 4, 0), (32, 0, 0)
    entries = b"".join(struct.pack("<HHI", *e) for e in (owner, one_user, group, mask, others))
    path, name = tmp_path / "s", "system.posix_acl_access"
    path.touch()
    try:
        os.setxattr(path, name, struct.pack("<I", 2) + entries)
    except OSError:
        pytest.skip("this file system has no access lists")
    before = os.getxattr(path, name)
    STATE.save(path)
    assert os.getxattr(path, name) == before
