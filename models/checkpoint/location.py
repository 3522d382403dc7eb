"""A checkpoint's folder: on disk already, or downloaded from the Hugging Face hub."""

import os
import re
from collections.abc import Callable
from functools import partialmethod
from pathlib import Path

from ssmrt.models.errors import CheckpointError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
# Any other name without an owner is more likely a mistyped folder, which the hub need not hear of.
_OWNERLESS = {"gpt2": "openai-community/gpt2"}
_SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt", "vocab.txt"]
# In order of preference. Many repositories hold the same weights in several formats.
_WEIGHT_FILES = ["model*.safetensors", "pytorch_model*.bin", "*.safetensors"]


def locate(
    source: str | os.PathLike[str],
    *,
    weights: bool = True,
    check: Callable[[Path], object] = lambda folder: None,
) -> Path:
    """The folder `source`, or the cached download of the hub id `source`.

    A download holds the config and tokenizer files and, if `weights`, one copy of the weights.
    `check` sees it before the weights come, and may raise.
    """
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises for an unknown user)
    if path.is_dir():
        return path
    if path.exists():
        raise CheckpointError(
            f"{path} is a file; give the folder that holds config.json and the weights"
        )
    name = _OWNERLESS.get(os.fspath(source), os.fspath(source))
    if not _HUB_ID.fullmatch(name):
        raise CheckpointError(
            f"there is no folder {name!r}; give a checkpoint's folder or a hub id (owner/name)"
        )
    folder = _download(name, _SMALL_FILES)
    check(folder)
    for pattern in _WEIGHT_FILES if weights else []:
        folder = _download(name, [pattern])
        if any(folder.glob(pattern)):
            break
    return folder


def _download(hub_id: str, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class LateBar(tqdm):
        """Shows only for a download that takes a while, so not for small or cached files."""

        __init__ = partialmethod(tqdm.__init__, delay=2)

    try:
        return Path(
            snapshot_download(
                hub_id, allow_patterns=patterns, ignore_patterns="*/*", tqdm_class=LateBar
            )
        )
    except errors.GatedRepoError as error:
        raise CheckpointError(
            f"{hub_id} is gated; accept its terms on the hub and set HF_TOKEN"
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise CheckpointError(
            f"{hub_id!r} is neither a folder nor a model on the hub; check the spelling, and set "
            "HF_TOKEN if the model is private"
        ) from error
    except Exception as error:  # the hub's client passes on the errors of several transports
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise CheckpointError(
            f"{hub_id!r} is not a folder and could not be downloaded from the hub ({cause}); "
            "check the name, the network and the free space"
        ) from error
