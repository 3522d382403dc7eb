"""Named blobs, in memory or in a folder that several processes may share."""

import contextlib
import fcntl
import re
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from ssmrt.runtime.replacing import replacing
from ssmrt.server.http.errors import HttpError

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$"


class Stamp(NamedTuple):
    """Changes whenever a blob is written."""

    written_ns: int
    size: int
    inode: int = 0


class Shelf(Protocol):
    """Names must match `NAME_PATTERN`. Writes and removals go inside `locked`."""

    def locked(self) -> contextlib.AbstractContextManager[object]: ...

    def stamps(self) -> dict[str, Stamp]: ...

    def stamp(self, name: str) -> Stamp | None: ...

    def read(self, name: str) -> bytes | None: ...

    def write(self, name: str, data: bytes) -> None: ...

    def remove(self, name: str) -> None: ...


class MemoryShelf:
    def __init__(self) -> None:
        self._blobs: dict[str, tuple[Stamp, bytes]] = {}
        self._lock = threading.Lock()

    def locked(self) -> contextlib.AbstractContextManager[object]:
        return self._lock

    def stamps(self) -> dict[str, Stamp]:
        return {name: stamp for name, (stamp, _) in self._blobs.copy().items()}

    def stamp(self, name: str) -> Stamp | None:
        return self._blobs.get(name, (None, None))[0]

    def read(self, name: str) -> bytes | None:
        return self._blobs.get(name, (None, None))[1]

    def write(self, name: str, data: bytes) -> None:
        self._blobs[name] = Stamp(time.time_ns(), len(data)), data

    def remove(self, name: str) -> None:
        self._blobs.pop(name, None)


class FolderShelf:
    """A file for each blob. The files are the only record, so every process sees the same."""

    def __init__(self, folder: Path, suffix: str) -> None:
        self._folder, self._suffix = folder, suffix

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._folder.mkdir(0o700, exist_ok=True)
            with (self._folder / ".lock").open("ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                for draft in self._folder.glob(".ssmrt-*"):  # from a process that was killed
                    draft.unlink()
                yield
        except OSError as error:
            message = f"the server cannot write to its state folder ({error.strerror})"
            raise HttpError(507, f"{message}; nothing was changed") from None

    def stamps(self) -> dict[str, Stamp]:
        files = self._folder.glob(f"*{self._suffix}")
        names = (file.name.removesuffix(self._suffix) for file in files)
        return {n: stamp for n in names if is_name(n) and (stamp := self.stamp(n)) is not None}

    def stamp(self, name: str) -> Stamp | None:
        try:
            status = self._path(name).stat()
        except FileNotFoundError:
            return None
        return Stamp(status.st_mtime_ns, status.st_size, status.st_ino)

    def read(self, name: str) -> bytes | None:
        try:
            return self._path(name).read_bytes()
        except FileNotFoundError:
            return None

    def write(self, name: str, data: bytes) -> None:
        with replacing(self._path(name)) as file:
            file.write(data)

    def remove(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)

    def _path(self, name: str) -> Path:
        assert is_name(name)
        return self._folder / f"{name}{self._suffix}"


def is_name(text: str) -> bool:
    return re.fullmatch(NAME_PATTERN, text) is not None
