"""Output that appears whole or not at all.

Files are written to a hidden folder on the target's file system and renamed into place once the
block ends without an error. Until then, and after any failure, earlier output is as it was.
Only the files of an earlier export, or of the model that the user named, are ever replaced.
"""

import errno
import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ssmrt.export.errors import ExportError
from ssmrt.export.io.ownership import (
    GENAI_GRAPH,
    earlier_genai_files,
    earlier_head_files,
    earlier_model,
)
from ssmrt.export.io.workspace import Workspace, unwinding_on_sigterm, workspace_in
from ssmrt.runtime.format.contents import private_folder
from ssmrt.runtime.format.metadata import MODEL_FILE, TOKENIZER_FILE
from ssmrt.runtime.permissions import copy_permissions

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
    with _workspace(path.parent) as workspace:
        yield workspace.new / path.name
        earlier = earlier_model(path)
        weights = earlier.side_files & {data_path(path).name}
        arriving = [file.name for file in workspace.new.iterdir()]
        _require_room(path.parent, arriving, replaceable={path.name, *weights})
        _swap(workspace, path, stale=weights if earlier.is_export else ())


@contextmanager
def staged_folder(
    target: str | os.PathLike[str], tokenizer: bytes | None = None, others: Collection[str] = ()
) -> Iterator[Path]:
    """Yield a folder in which to write a language model, which then replaces that in `target`.

    `tokenizer` is the content of its tokenizer's file, and `others` names any further entries.
    The user's own files in `target` stay, and one that is in the way is refused before the block
    starts.
    """
    model = Path(target, MODEL_FILE)
    with _workspace(model.parent) as workspace:
        _claim_folder(model, tokenizer, others)
        if tokenizer is not None:
            (workspace.new / TOKENIZER_FILE).write_bytes(tokenizer)
        yield workspace.new
        _swap(workspace, model, stale=_claim_folder(model, tokenizer, others))


def require_own_or_absent(model: Path) -> None:
    """For a file whose name the user did not give."""
    _require_room(
        model.parent, [model.name], [model.name] if earlier_model(model).is_export else []
    )


def _claim_folder(model: Path, tokenizer: bytes | None, others: Collection[str]) -> set[str]:
    """Returns the names of the earlier export's files, if nothing else is in the way."""
    earlier, folder = earlier_model(model), model.parent
    needed, owned = {model.name, data_path(model).name}, set[str]()
    if earlier.is_export:
        owned = {model.name, *(earlier.side_files & needed)}
        owned |= {TOKENIZER_FILE} if earlier.has_tokenizer else set()
        owned |= earlier_head_files(folder) if earlier.has_head else set()
    present = folder / TOKENIZER_FILE
    if tokenizer is not None and not (present.is_file() and present.read_bytes() == tokenizer):
        needed.add(TOKENIZER_FILE)
    genai_files = earlier_genai_files(folder)
    _require_room(folder, sorted({*needed, *others} - genai_files), replaceable=owned)
    return owned | genai_files


def _require_room(folder: Path, names: Collection[str], replaceable: Collection[str]) -> None:
    for path in (folder / name for name in names):
        if path.is_dir() and not path.is_symlink():
            raise ExportError(f"{path} is a folder and is in the way; move it or write elsewhere")
        if os.path.lexists(path) and path.name not in replaceable:
            raise ExportError(
                f"{path} is in the way, and is not as an earlier export wrote it; move it or "
                "write elsewhere"
            )


@contextmanager
def _workspace(folder: Path) -> Iterator[Workspace]:
    if folder.exists() and not folder.is_dir():
        raise ExportError(f"{folder} is a file, not a folder; remove it or write elsewhere")
    with unwinding_on_sigterm(), _undone_on_failure(folder), ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            workspace = stack.enter_context(workspace_in(folder))
        except OSError as error:
            message = f"cannot write to {folder}: {error.strerror}; write elsewhere"
            raise ExportError(message) from error
        with private_folder(workspace.new):
            yield workspace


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


def _swap(workspace: Workspace, model: Path, stale: Collection[str]) -> None:
    """`stale` names the earlier files that must go even if no new one takes their place."""
    folder = model.parent

    def is_graph(name: str) -> bool:
        return name in (model.name, GENAI_GRAPH)

    # A graph leaves first and arrives last, so it is never seen beside another export's weights.
    arriving = sorted(workspace.new.iterdir(), key=lambda path: is_graph(path.name))
    names = sorted({*(path.name for path in arriving), *stale}, key=is_graph, reverse=True)
    leaving = [folder / name for name in names if os.path.lexists(folder / name)]
    for path in filter(Path.is_file, workspace.new.rglob("*")):
        _flush(path)
        # A file that the earlier model did not have is as private as that model was.
        earlier = folder / path.relative_to(workspace.new)
        if like := next((p for p in (earlier, model) if p.is_file()), None):
            copy_permissions(like, path)
    moves = [(path, workspace.old / path.name) for path in leaving]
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
