"""A checkpoint's tensors, memory-mapped, and named without the prefixes that trainers add."""

import pickle
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ssmrt.models.checkpoint.settings import read_json
from ssmrt.models.errors import CheckpointError

EMBEDDING, HEAD = "embedding.weight", "lm_head.weight"

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_STANDARD_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
# What trainers and PEFT save beside the weights.
_NOT_WEIGHTS = (".", "training_args", "adapter_model", "optimizer", "scheduler", "rng_state")
# Keys under which training loops save the state dict, beside the optimiser's and the like.
_CONTAINERS = ("state_dict", "model_state_dict", "model", "module")
# What torch.compile, activation checkpointing and FSDP put into a path, at any depth.
_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_LAYER = re.compile(r"((?:.*?\.)??)layers\.\d+\.")
# Plain data that trainers save among their hyperparameters and scores.
_SKIPPED_TYPES = (
    *("argparse.Namespace", "numpy.dtype", "numpy.ndarray"),
    *(f"numpy.{m}.multiarray.{f}" for m in ("core", "_core") for f in ("scalar", "_reconstruct")),
    *(f"{m}.{os}Path" for m in ("pathlib", "pathlib._local") for os in ("Posix", "Windows")),
)
_EMBEDDINGS = ("embedding.weight", "embeddings.weight", "embed_tokens.weight")


@dataclass(frozen=True)
class StoredTensors:
    """Names are relative to the module that holds `layers`.

    The embedding is always `embedding.weight`, and the head `lm_head.weight`.
    """

    folder: Path
    tensors: Mapping[str, Tensor]
    root: str
    names_on_disk: Mapping[str, str]
    decoders: Mapping[str, Callable[[], Tensor]] = field(default_factory=dict)
    """What computes each quantised tensor, whose entry in `tensors` has only its shape."""
    updates: Mapping[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    """What merges an adapter into a tensor. It runs on reading, for one copy at a time."""
    adapted: frozenset[str] = frozenset()
    """The tensors that an adapter updates or replaces."""

    def read(self, name: str) -> Tensor:
        tensor = self.decoders[name]() if name in self.decoders else self.tensors[name]
        return self.updates[name](tensor) if name in self.updates else tensor

    def name_on_disk(self, name: str) -> str:
        """For messages: what the file calls, or would call, this tensor."""
        return self.names_on_disk.get(name, name if name == HEAD else self.root + name)


def is_plain(tensor: Tensor) -> bool:
    """Whether it is a dense floating-point tensor that has data."""
    return tensor.dtype in _FLOATS and tensor.layout == torch.strided and not tensor.is_meta


def read_state_dict(folder: Path, file: Path | None = None) -> dict[str, Tensor]:
    """The tensors under their names on disk, from `file` or else from the folder's weights."""
    paths = [file] if file else find_weights(folder)
    if len(paths) != 1 or "-of-" in paths[0].name:
        has = f" (it has {', '.join(path.name for path in paths[:4])})" if paths else ""
        raise CheckpointError(
            f"found no weights to read in {folder}{has}; it needs one of "
            f"{', '.join(_STANDARD_FILES)}"
        )
    return _read_shards(paths[0]) if paths[0].name.endswith(".index.json") else read_file(paths[0])


def read_tensors(folder: Path, file: Path | None = None) -> StoredTensors:
    found = read_state_dict(folder, file)
    paths = {
        name: ".".join(part for part in name.split(".") if part not in _WRAPPERS) for name in found
    }
    roots = Counter(match[1] for name in paths.values() if (match := _LAYER.match(name)))
    root = roots.most_common(1)[0][0] if roots else ""
    names_on_disk: dict[str, str] = {}
    for name, unwrapped in paths.items():
        relative = relative_name(unwrapped, root)
        if relative in names_on_disk:
            raise CheckpointError(
                f"{folder} holds both {names_on_disk[relative]!r} and {name!r}, which name the "
                "same weight; save one model's state dict"
            )
        names_on_disk[relative] = name
    tensors = {relative: found[name] for relative, name in names_on_disk.items()}
    return StoredTensors(folder, tensors, root, names_on_disk)


def relative_name(name: str, root: str) -> str:
    """Drop `backbone.` or `model.`, and whatever a trainer or DataParallel put before it."""
    while not name.startswith(root):  # the head, for one, lies outside the root
        root = root[: root.rfind(".", 0, -1) + 1]
    name = name.removeprefix(root)
    return EMBEDDING if name in _EMBEDDINGS else name


def find_weights(folder: Path) -> list[Path]:
    """The first file with a standard name, or else every file that may hold a model's weights."""
    for name in _STANDARD_FILES:
        if (folder / name).exists():
            return [folder / name]
    return sorted(
        path
        for path in folder.iterdir()
        if path.suffix in WEIGHT_SUFFIXES and not path.name.startswith(_NOT_WEIGHTS)
    )


def _read_shards(index: Path) -> dict[str, Tensor]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(f, str) for f in weight_map.values()):
        raise CheckpointError(f"{index} has no weight_map of file names; download it again")
    tensors: dict[str, Tensor] = {}
    for file in dict.fromkeys(weight_map.values()):
        if Path(file).anchor or ".." in Path(file).parts:
            raise CheckpointError(
                f"{index} lists {file!r}, which is outside its folder; keep the shards beside it"
            )
        shard = index.parent / file
        if not shard.is_file():
            raise CheckpointError(f"{index} lists {file!r}, which is missing; download it again")
        # Should a tensor be in several shards, the index says which copy counts.
        tensors |= {
            name: tensor
            for name, tensor in read_file(shard).items()
            if weight_map.get(name) == file or name not in tensors
        }
    return tensors


def read_file(path: Path) -> dict[str, Tensor]:
    """The tensors of one safetensors file or pickle."""
    try:
        with path.open("rb") as file:
            start = file.read(32)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`")
    return _read_safetensors(path) if path.suffix == ".safetensors" else _read_pickle(path)


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        with safe_open(path, framework="pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}
    except (SafetensorError, RuntimeError) as error:
        raise _damaged(path, error) from error


class _Skipped:
    """Stands in for each of `_SKIPPED_TYPES` in a pickle, so that none of them is built."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _read_pickle(path: Path) -> dict[str, Tensor]:
    skipping = torch.serialization.safe_globals([(_Skipped, name) for name in _SKIPPED_TYPES])
    try:
        with warnings.catch_warnings(), skipping:
            warnings.simplefilter("ignore")
            content = torch.load(
                path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path)
            )
    except pickle.UnpicklingError as error:
        code = re.search(r"GLOBAL (\S+)", str(error))
        if code is None:
            raise _damaged(path, error) from error
        raise CheckpointError(
            f"{path} is a pickle that holds code ({code[1]}), which ssmrt never runs; save the "
            "state dict alone, or as safetensors"
        ) from error
    except Exception as error:  # an unpickler fed damaged bytes may raise anything
        raise _damaged(path, error) from error
    while isinstance(content, Mapping):
        inner = [content[key] for key in _CONTAINERS if isinstance(content.get(key), Mapping)]
        if not inner or inner[0] is content:
            break
        content = inner[0]
    entries = content.items() if isinstance(content, Mapping) else ()
    tensors = {str(name): value.detach() for name, value in entries if isinstance(value, Tensor)}
    if not tensors:
        raise CheckpointError(f"{path} holds no state dict; save model.state_dict()")
    return tensors


def _damaged(path: Path, error: Exception) -> CheckpointError:
    # torch's own text advises turning weights_only off, which is no advice to pass on.
    hidden = "weights_only" in str(error)
    cause = "" if hidden else re.split(r"\n|\. ", str(error))[0][:120]
    return CheckpointError(
        f"{path} is truncated or damaged ({cause or type(error).__name__}); download or save it "
        "again"
    )
