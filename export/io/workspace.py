"""A hidden folder for unfinished output, which does not outlive its export."""

import shutil
import signal
import socket
import stat
import sys
import tempfile
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from filelock import FileLock


@dataclass(frozen=True)
class Workspace:
    root: Path

    @property
    def new(self) -> Path:
        """The output being written."""
        return self.root / "new"

    @property
    def old(self) -> Path:
        """The earlier output, during the renames that replace it."""
        return self.root / "old"

    def lock(self) -> FileLock:
        """Held while the export lives. Acquiring it never waits."""
        return FileLock(self.root / "lock", timeout=0)

    def remove(self) -> None:
        if sys.platform == "win32":  # where a read-only file cannot be deleted
            for path in self.old.glob("*"):
                with suppress(OSError):
                    path.chmod(stat.S_IWRITE)
        shutil.rmtree(self.root, ignore_errors=True)


@contextmanager
def workspace_in(folder: Path) -> Iterator[Workspace]:
    """Also removes the workspaces that exports which were killed left in `folder`."""
    # Locks may not hold between the machines that share a folder, so each clears only its own.
    prefix = f".ssmrt-export-{zlib.crc32(socket.gethostname().encode()):08x}-"
    for root in folder.glob(f"{prefix}*"):
        _remove_if_abandoned(Workspace(root))
    workspace = Workspace(Path(tempfile.mkdtemp(prefix=prefix, dir=folder)))
    lock = workspace.lock()
    try:
        with suppress(OSError, NotImplementedError):  # then nobody else can take the lock either
            lock.acquire()
        workspace.new.mkdir()
        workspace.old.mkdir()
        yield workspace
    finally:
        lock.release()
        workspace.remove()


def _remove_if_abandoned(workspace: Workspace) -> None:
    """One without `old` is still being made; one with files in it holds their only copy."""
    with suppress(OSError, NotImplementedError):  # filelock's Timeout is an OSError
        if not any(workspace.old.iterdir()):
            with workspace.lock():
                is_spent = not any(workspace.old.iterdir())
            if is_spent:
                workspace.remove()


@contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Where SIGTERM would end the process at once, it does so after the block has cleaned up."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    received = []

    def unwind(number: int, _: object) -> NoReturn:
        received.append(number)
        raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received:
            signal.raise_signal(signal.SIGTERM)
