"""Replacing a file whole or not at all, without changing who may read it."""

import contextlib
import os
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ssmrt.runtime.permissions import copy_permissions


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only if the block ends without an error."""
    if Path(path).exists() and not Path(path).is_file():  # a pipe or a device cannot be replaced
        with Path(path).open("wb") as file:
            yield file
        return
    target = Path(path).resolve()
    draft = target.with_name(f".ssmrt-{secrets.token_hex(8)}")
    mode = 0o600 if target.exists() else 0o666  # the draft of a private file is private too
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if sys.platform == "win32" and target.exists():  # where a mode keeps nobody out
                copy_permissions(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())  # some file systems report a full disk only now
        if target.exists():
            copy_permissions(target, draft)
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
