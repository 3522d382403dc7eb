"""Replacing a file whole or not at all, without changing who may read it."""

import contextlib
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_ACCESS_LIST = "system.posix_acl_access"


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


def copy_permissions(old: Path, new: Path) -> None:
    """Gives `new` the mode, access list, group and owner of `old`, as far as this user may."""
    status = old.stat()
    mode = stat.S_IMODE(status.st_mode)
    for owner in (status.st_uid, -1):  # only root can give a file away
        with contextlib.suppress(OSError):
            os.chown(new, owner, status.st_gid)
            break
    if new.stat().st_gid != status.st_gid:  # another group must not gain what that one had
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    with contextlib.suppress(OSError):  # it may have inherited one from the folder
        os.removexattr(new, _ACCESS_LIST)
    with contextlib.suppress(OSError):
        os.setxattr(new, _ACCESS_LIST, os.getxattr(old, _ACCESS_LIST))
    with contextlib.suppress(PermissionError):  # from a file system that has no modes
        new.chmod(mode)
