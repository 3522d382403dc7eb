"""Output that appears whole or not at all.

Files are written to a hidden folder on the target's file system and renamed into place once the
block ends without an error. Until then, and after any failure, earlier output is as it was.
"""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ssmrt.export.errors import ExportError
from ssmrt.export.io.workspace import unwinding_on_sigterm, workspace_in

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def data_path(model: Path) -> Path:
    """The side file that holds the weights of `model`, when it has one."""
    return model.with_name(model.name + ".data")


@contextmanager
def staged_file(target: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield the path at which to write `target`; its `.data` side file travels with it."""
    path = Path(target)
    if path.is_dir():
        raise ExportError(f"{path} is a folder; name a file, such as {path / 'model.onnx'}")
    with staged_folder(path.parent, replaces=[data_path(path).name]) as folder:
        yield folder / path.name


@contextmanager
def staged_folder(
    target: str | os.PathLike[str], *, replaces: Iterable[str] = ()
) -> Iterator[Path]:
    """Yield an empty folder whose files end up in the folder `target`.

    Other files in `target` stay, except those named in `replaces`: parts of an earlier output
    that must not outlive it, even if the new one has no file of that name.
    """
    folder = Path(target)
    if folder.exists() and not folder.is_dir():
        raise ExportError(f"{folder} is a file, not a folder; remove it or write elsewhere")
    with unwinding_on_sigterm(), _undone_on_failure(folder), ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            workspace = stack.enter_context(workspace_in(folder))
        except OSError as error:
            message = f"cannot write to {folder}: {error.strerror}; write elsewhere"
            raise ExportError(message) from error
        yield workspace.new
        _swap(workspace.new, folder, workspace.old, replaces)


@contextmanager
def _undone_on_failure(folder: Path) -> Iterator[None]:
    """A failure removes the folders that the block made on the way to `folder`."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        yield
    except BaseException as error:
        for path in missing:
            with suppress(OSError):
                path.rmdir()
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            raise ExportError(
                f"cannot write to {folder}: {error.strerror}; free some space or write elsewhere"
            ) from error
        raise


def _swap(new: Path, folder: Path, old: Path, replaces: Iterable[str]) -> None:
    # A graph leaves first and arrives last, so it is never seen beside another export's weights.
    arriving = sorted(new.iterdir(), key=lambda path: path.suffix == ".onnx")
    names = dict.fromkeys([*(path.name for path in reversed(arriving)), *replaces])
    leaving = [folder / name for name in names if os.path.lexists(folder / name)]
    for path in leaving:
        if path.is_dir() and not path.is_symlink():
            raise ExportError(f"{path} is a folder and is in the way; move it or write elsewhere")
    for path in arriving:
        _flush(path)
    moves = [(path, old / path.name) for path in leaving]
    moves += [(path, folder / path.name) for path in arriving]
    started = []
    try:
        for source, destination in moves:
            started.append((source, destination))
            source.rename(destination)
    except BaseException:
        for source, destination in reversed(started):
            if not os.path.lexists(source):
                destination.rename(source)
        raise


def _flush(path: Path) -> None:
    """Some file systems report a full disk only now."""
    if path.is_file() and os.access(path, os.W_OK):
        with path.open("r+b") as file:
            os.fsync(file.fileno())
