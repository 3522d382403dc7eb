"""A checkpoint's folder: on disk already, or downloaded from the Hugging Face hub."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partialmethod
from pathlib import Path

from ssmrt.models.errors import CheckpointError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_HUB_PREFIX = "hf://"
# Any other name without an owner is more likely a mistyped folder, which the hub need not hear of.
_OWNERLESS = {"gpt2": "openai-community/gpt2"}
_CONFIG_FILES = ("config.json", "adapter_config.json", "hf_quant_config.json")
# In order of preference. Many repositories hold the same weights in several formats.
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin", "*.safetensors")


class _NotCachedError(CheckpointError):
    """The hub cannot be reached, and the cache lacks a file that was asked for."""


@dataclass(frozen=True)
class Location:
    """A local folder, or the cache's folder for one commit of a hub repository.

    A repository's files are downloaded only when they are asked for, so working offline needs
    just the files that are read.
    """

    folder: Path
    hub_id: str | None = None
    weights: Path | None = None
    """The file to read, where the user named one."""

    def fetch(self, patterns: Sequence[str]) -> None:
        """Download those of the files that the repository has."""
        if self.hub_id is not None:
            _download(self.hub_id, self.folder.name, patterns)

    def fetch_weights(self, formats: Sequence[str] = _WEIGHT_FILES) -> None:
        """Download the first of `formats` that the repository has, or offline, that is cached."""
        not_cached = None
        for pattern in formats if self.hub_id is not None else ():
            try:
                self.fetch([pattern, f"{pattern}.index.json"])
            except _NotCachedError as error:
                not_cached = not_cached or error
                continue
            if any(self.folder.glob(pattern)):
                return
        if not_cached:
            raise not_cached


def find_location(
    source: str | os.PathLike[str], revision: str | None = None, files: Sequence[str] = ()
) -> Location:
    """The folder `source`, or the hub id `source` with its config and `files` downloaded."""
    name = os.fspath(source)
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for an unknown user)
    if os.path.isdir(path):  # noqa: PTH112 (Path's raises for a name that is too long)
        if revision is not None:
            raise CheckpointError(f"{path} is a folder, and only a hub id has a revision; omit it")
        return Location(path)
    if os.path.exists(path):  # noqa: PTH110
        raise CheckpointError(
            f"{path} is a file; give the folder that holds config.json and the weights"
        )
    hub_id = _OWNERLESS.get(name, name.removeprefix(_HUB_PREFIX))
    if not _HUB_ID.fullmatch(hub_id):
        raise CheckpointError(
            f"there is no folder {name!r}; give a checkpoint's folder or a hub id (owner/name)"
        )
    if hub_id == name and path.parent.is_dir():
        raise CheckpointError(
            f"there is no folder {path.name!r} in {path.parent.resolve()}; check the spelling, or "
            f"write {_HUB_PREFIX}{name} for the model of that name on the hub"
        )
    return Location(_download(hub_id, revision, files), hub_id)


def locate(
    source: str | os.PathLike[str], *, weights: bool = True, revision: str | None = None
) -> Path:
    """The folder of `source`. From the hub come the config and, if `weights`, one copy of those."""
    location = find_location(source, revision)
    if weights:
        location.fetch_weights()
    return location.folder


def _download(hub_id: str, revision: str | None, patterns: Sequence[str]) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class LateBar(tqdm):
        """Shows only for a download that takes a while, so not for small or cached files."""

        __init__ = partialmethod(tqdm.__init__, delay=2)

    try:
        folder = snapshot_download(
            hub_id,
            revision=revision,
            # With the config among them, the client never warns that no file matched.
            allow_patterns=[*_CONFIG_FILES, *patterns],
            ignore_patterns=None if any("/" in pattern for pattern in patterns) else "*/*",
            tqdm_class=LateBar,
        )
    except errors.GatedRepoError as error:
        raise CheckpointError(
            f"{hub_id} is gated; accept its terms on the hub and set HF_TOKEN"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise CheckpointError(
            f"{hub_id} has no revision {revision!r}; give one of its branches, tags or commits"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise CheckpointError(
            f"{hub_id!r} is neither a folder nor a model on the hub; check the spelling, and set "
            "HF_TOKEN if the model is private"
        ) from error
    except Exception as error:  # the hub's client passes on the errors of several transports
        cause = re.split(r"\n|\. ", str(error).strip())[0] or type(error).__name__
        is_offline = isinstance(error, errors.LocalEntryNotFoundError)
        raise (_NotCachedError if is_offline else CheckpointError)(
            f"{hub_id!r} is not a folder and could not be downloaded from the hub ({cause}); "
            "check the name, the network and the free space"
        ) from error
    return Path(folder)
