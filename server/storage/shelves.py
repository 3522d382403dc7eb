"""Named blobs, in memory or in a folder that several processes may share."""

import contextlib
import itertools
import re
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from filelock import FileLock

from ssmrt.runtime.replacing import replacing
from ssmrt.server.http.errors import HttpError

NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$"

_LOCK_POLL_SECONDS = 0.002
# File names on Windows and macOS ignore case, and Windows keeps some, such as NUL, for devices.
_ESCAPES_NAMES = sys.platform != "linux"


class Stamp(NamedTuple):
    """Changes whenever a blob is written."""

    written_ns: int
    size: int
    inode: int
    """In memory, the number of the write. A coarse clock gives several writes one time."""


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
        self._writes = itertools.count()

    def locked(self) -> contextlib.AbstractContextManager[object]:
        return self._lock

    def stamps(self) -> dict[str, Stamp]:
        return {name: stamp for name, (stamp, _) in self._blobs.copy().items()}

    def stamp(self, name: str) -> Stamp | None:
        return self._blobs.get(name, (None, None))[0]

    def read(self, name: str) -> bytes | None:
        return self._blobs.get(name, (None, None))[1]

    def write(self, name: str, data: bytes) -> None:
        self._blobs[name] = Stamp(time.time_ns(), len(data), next(self._writes)), data

    def remove(self, name: str) -> None:
        self._blobs.pop(name, None)


class FolderShelf:
    """A file for each blob. The files are the only record, so every process sees the same."""

    def __init__(self, folder: Path, suffix: str) -> None:
        self._folder, self._suffix = folder, suffix
        self._lock = FileLock(folder / ".lock")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._folder.mkdir(0o700, exist_ok=True)
            with self._lock.acquire(poll_interval=_LOCK_POLL_SECONDS):
                for draft in self._folder.glob(".ssmrt-*"):  # from a process that was killed
                    draft.unlink()
                yield
        except OSError as error:
            message = f"the server cannot write to its state folder ({error.strerror})"
            raise HttpError(507, f"{message}; nothing was changed") from None

    def stamps(self) -> dict[str, Stamp]:
        files = self._folder.glob(f"*{self._suffix}")
        names = (_name_of(file.name.removesuffix(self._suffix)) for file in files)
        return {n: stamp for n in names if is_name(n) and (stamp := self.stamp(n)) is not None}

    def stamp(self, name: str) -> Stamp | None:
        try:
            status = self._path(name).stat()
        except FileNotFoundError:
            return None
        return Stamp(status.st_mtime_ns, status.st_size, status.st_ino)

    def read(self, name: str) -> bytes | None:
        # Windows cannot replace or remove a file that is open, so writers must wait for readers.
        is_exclusive = sys.platform == "win32" and self._folder.is_dir()
        with self.locked() if is_exclusive else contextlib.nullcontext():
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
        return self._folder / f"{_stem_of(name)}{self._suffix}"


def is_name(text: str) -> bool:
    return re.fullmatch(NAME_PATTERN, text) is not None


def _stem_of(name: str) -> str:
    """Where names are escaped, Chat is in the file ^chat, and nul is in _nul."""
    if not _ESCAPES_NAMES:
        return name
    stem = re.sub("[A-Z]", r"^\g<0>", name).lower()
    return f"_{stem}" if re.match(r"(aux|con|nul|prn|com\d|lpt\d)(\.|$)", stem) else stem


def _name_of(stem: str) -> str:
    if not _ESCAPES_NAMES:
        return stem
    return re.sub(r"\^(.)", lambda letter: letter[1].upper(), stem.removeprefix("_"))
