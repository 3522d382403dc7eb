"""Finding the files of a model, through symbolic links, and noticing when one is replaced."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ssmrt.runtime.errors import ModelError, printable
from ssmrt.runtime.format.metadata import MODEL_FILE


@dataclass(frozen=True)
class FoundFile:
    """A file as it was when it was found."""

    path: Path
    """With every link resolved, so that moving a link cannot mix the files of two models."""
    size: int
    stamp: tuple[int, int, int]

    @classmethod
    def at(cls, path: Path) -> Self:
        real = path.resolve()
        status = real.stat()
        return cls(real, status.st_size, (status.st_ino, status.st_mtime_ns, status.st_ctime_ns))

    def require_unchanged(self) -> None:
        if not self.path.is_file() or FoundFile.at(self.path) != self:
            raise ModelError(
                f"{self.path} changed while the model was being opened; open it again when the "
                "copy or export has ended"
            )


def find_model(path: Path) -> Path:
    """The ONNX file that `path` names, directly or as an exported folder."""
    if path.is_file():
        return path
    if not path.is_dir():
        raise ModelError(f"{path} does not exist; give an ONNX file or an exported folder")
    if (path / MODEL_FILE).is_file():
        return path / MODEL_FILE
    if (path / "config.json").is_file():
        raise ModelError(f"{path} is a checkpoint; run 'ssmrt export {path} -o OUT' and use OUT")
    raise ModelError(f"{path} holds no {MODEL_FILE}; give an ONNX file or an exported folder")


def follow_links(path: Path) -> list[Path]:
    """Every name on the way from `path` to the file, the file's own first."""
    chain = [path.parent.resolve() / path.name]
    while chain[0].is_symlink() and chain[0] not in chain[1:]:
        target = chain[0].parent / chain[0].readlink()
        chain.insert(0, target.parent.resolve() / target.name)
    return chain


def find_beside(chain: list[Path], name: str) -> FoundFile | None:
    """The file `name` of the model whose `follow_links` is `chain`.

    With current.onnx -> v3/model.onnx it lies beside the model itself. In the hub's cache, where
    files are named by their hashes, it lies beside the link.
    """
    paths = (link.parent / name for link in chain)
    # Path.is_file raises on a name that is too long.
    return next((FoundFile.at(p) for p in paths if os.path.isfile(p)), None)  # noqa: PTH113


def find_side_file(chain: list[Path], name: str, *, is_verified: bool) -> FoundFile:
    """A file of weights. A model from a stranger must not read the user's other files as such.

    So a link may lead out of the model's folders only if checksums will verify what is read.
    """
    model, shown = chain[-1], printable(name)
    if Path(name).anchor or ".." in Path(name).parts:
        raise ModelError(f"{model} names weights outside its folder, in {shown}; export it again")
    if (found := find_beside(chain, name)) is None:
        raise ModelError(
            f"{model.parent / shown} is missing; it holds the weights, so keep it with {model.name}"
        )
    homes = [link.parent for link in chain]
    for repository in (p for link in chain for p in link.parents if p.name.startswith("models--")):
        homes += [repository / "blobs", repository.parent / "blobs"]  # the hub's cache
    if not is_verified and not any(found.path.is_relative_to(home) for home in homes):
        raise ModelError(
            f"{model.parent / shown} links to {printable(str(found.path))}, outside the model's "
            f"folder; copy it beside {model.name}"
        )
    return found
