"""From a checkpoint to a language model."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import torch

from ssmrt.models.checkpoint.adapter import (
    ADAPTER_WEIGHTS,
    has_our_names,
    merge_experts,
    merge_into,
    read_adapter_settings,
    with_adapter,
)
from ssmrt.models.checkpoint.location import Location, find_location
from ssmrt.models.checkpoint.quantized import dequantized, read_quantization
from ssmrt.models.checkpoint.settings import Settings, read_settings
from ssmrt.models.checkpoint.tensors import (
    EMBEDDING,
    HEAD,
    WEIGHT_SUFFIXES,
    StoredTensors,
    find_weights,
    is_plain,
    read_tensors,
)
from ssmrt.models.checkpoint.weights import Storage, fill
from ssmrt.models.config import Mamba3Decay, ModelConfig
from ssmrt.models.errors import CheckpointError
from ssmrt.models.families import find_family, is_mamba_ssm
from ssmrt.models.language_model import LanguageModel

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_CLASSES_WITH_A_HEAD = ("CausalLM", "LMHeadModel", "ForConditionalGeneration")


@dataclass(frozen=True)
class Checkpoint:
    """A base model's files, and those of a LoRA adapter, which may be in the same folder."""

    base: Location
    adapter: Location | None = None

    @property
    def locations(self) -> list[Location]:
        """Where to look for a tokenizer or generation settings, in order."""
        return list(dict.fromkeys([self.adapter or self.base, self.base]))

    @property
    def adapter_settings(self) -> Settings | None:
        return read_adapter_settings(self.adapter.folder) if self.adapter else None


Check = Callable[[Checkpoint], None]
"""Sees a checkpoint's settings before its weights are downloaded, and raises if it is of no use."""


def load(
    source: str | os.PathLike[str],
    *,
    dtype: torch.dtype = torch.float32,
    mamba3_decay: Mamba3Decay | None = None,
    revision: str | None = None,
) -> LanguageModel:
    """Read a language model in the layout of mamba_ssm or of transformers.

    The model is in eval mode and takes no gradients. It holds its own copy of the weights, so the
    files may be changed or deleted afterwards.

    Args:
        source: a checkpoint's folder, a file of weights in one, or a hub id such as
            "state-spaces/mamba2-130m". A PEFT LoRA adapter there is merged into its base model.
        dtype: the type of the matrices and activations. Norms, decays, the residual, recurrent
            state and the logits are fp32 regardless.
        mamba3_decay: how Mamba-3 makes A positive, which a checkpoint does not record:
            "softplus" up to mamba_ssm 2.3.2.post1, "heavy_tail" after it. By default
            "heavy_tail" is assumed, and `config.notes` says so.
        revision: a branch, tag or commit of a hub id.

    Raises:
        CheckpointError: the checkpoint is missing, damaged, inconsistent or not supported.
    """
    if dtype not in _DTYPES:
        raise CheckpointError(f"dtype {dtype} is not supported; use one of {_DTYPES}")
    check_decay(mamba3_decay)
    model = read_model(find_checkpoint(source, revision), dtype, memory_mapped=False)
    apply_decay(model, mamba3_decay)
    model.name_or_path = os.fspath(source)
    return model


def read_config(source: str | os.PathLike[str]) -> ModelConfig:
    """What `source`'s config.json alone describes."""
    is_file = _is_weights_file(Path(source))
    location = _from_file(Path(source), None) if is_file else find_location(source)
    settings = read_settings(location.folder)
    return find_family(settings)(settings, ())[0]


def apply_decay(model: LanguageModel, decay: Mamba3Decay | None, evidence: str = "") -> None:
    """Sets Mamba-3's definition of A, or with None assumes one, and adds a note that says which."""
    if not model.has_mamba3:
        return
    model.set_mamba3_decay(decay or "heavy_tail")
    note = {
        "heavy_tail": "Mamba-3's A is heavy-tail",
        "softplus": "Mamba-3's A is softplus",
        None: "Mamba-3's A is assumed to be heavy-tail; for a model trained with mamba_ssm "
        "2.3.2.post1 or an earlier release, set the Mamba-3 decay to softplus",
    }[decay]
    model.config = model.config.with_note(f"{note}. {evidence}" if evidence else note)


def check_decay(decay: Mamba3Decay | None) -> None:
    if decay not in (None, *get_args(Mamba3Decay)):
        raise CheckpointError(
            f"mamba3_decay {decay!r} is not known; use one of {get_args(Mamba3Decay)}"
        )


def require_language_model(checkpoint: Checkpoint) -> None:
    adapter = checkpoint.adapter_settings
    if adapter and adapter.values.get("task_type") not in (None, "CAUSAL_LM"):
        adapter.refuse("task_type", "only an adapter for CAUSAL_LM gives a language model")
    settings = read_settings(checkpoint.base.folder)
    find_family(settings)
    read_quantization(settings, checkpoint.base.folder)


def find_checkpoint(
    source: str | os.PathLike[str],
    revision: str | None = None,
    check: Check = require_language_model,
) -> Checkpoint:
    """From the hub, weights come only once `check` has passed."""

    def with_weights(base: Location, adapter: Location | None = None) -> Checkpoint:
        check(checkpoint := Checkpoint(base, adapter))
        base.fetch_weights()
        return checkpoint

    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises for an unknown user)
    if _is_weights_file(path):
        if path.name in ADAPTER_WEIGHTS:
            return find_checkpoint(path.parent, revision, check)
        return with_weights(_from_file(path, revision))
    if path.suffix in WEIGHT_SUFFIXES and not os.path.exists(path):  # noqa: PTH110
        raise CheckpointError(f"there is no file {os.fspath(source)!r}; check the spelling")
    location = find_location(source, revision)
    adapter = read_adapter_settings(location.folder)
    if adapter is None:
        return with_weights(location)
    location.fetch_weights(ADAPTER_WEIGHTS)
    if (location.folder / "config.json").exists():
        together = with_weights(location, location)
        if find_weights(location.folder):
            return together
    return with_weights(_find_base(location, adapter), location)


def _is_weights_file(path: Path) -> bool:
    return path.suffix in WEIGHT_SUFFIXES and os.path.isfile(path)  # noqa: PTH113


def _from_file(file: Path, revision: str | None) -> Location:
    """The file alone, whatever adapter lies beside it.

    Trainers save snapshots in a folder below the config, so that is looked for there too.
    """
    nearby = file.absolute().parents[:2]
    folder = next((folder for folder in nearby if (folder / "config.json").exists()), None)
    if folder is None:
        raise CheckpointError(
            f"there is no config.json beside {file} or in the folder above; put the model's there"
        )
    is_shard = "-of-" in file.name and folder == nearby[0]  # its index names the others
    return replace(find_location(folder, revision), weights=None if is_shard else file)


def _find_base(adapter: Location, settings: Settings) -> Location:
    key = "base_model_name_or_path"
    name, revision = settings.values.get(key), settings.values.get("revision")
    if not name or not isinstance(name, str):
        settings.refuse(key, "set it to the base model's folder or hub id")
    # PEFT records the path as training saw it, so a relative one is tried from the adapter too.
    folders = [start / name for start in (Path(), adapter.folder, adapter.folder.parent)]
    if file := next(filter(_is_weights_file, folders), None):
        return _from_file(file, None)
    folder = next(filter(os.path.isdir, folders), None)
    try:
        base = find_location(folder or name, None if folder or not revision else str(revision))
    except CheckpointError as error:
        settings.refuse(key, f"set it to where the base model is now ({error})")
    if read_adapter_settings(base.folder) is not None:
        settings.refuse(key, "that folder holds an adapter too, so name a base model without one")
    return base


def read_model(
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    *,
    memory_mapped: bool,
    stored: StoredTensors | None = None,
) -> LanguageModel:
    """With `memory_mapped`, weights that need no conversion stay in the checkpoint's files.

    `stored` takes the place of the base model's tensors.
    """
    settings = read_settings(checkpoint.base.folder)
    describe = find_family(settings)
    stored = stored or read_tensors(checkpoint.base.folder, checkpoint.base.weights)
    if quantization := read_quantization(settings, checkpoint.base.folder):
        stored = dequantized(stored, quantization)
    config, layout = describe(settings, stored.tensors.keys())
    _require_head(settings, stored)
    folder = checkpoint.adapter and checkpoint.adapter.folder
    adapter = folder and read_adapter_settings(folder)
    if folder and adapter and not has_our_names(folder):
        stored = with_adapter(
            stored, folder, adapter, is_tied=config.tie_embeddings, unused=layout.unused
        )
        rows = stored.tensors[EMBEDDING].shape[:1] if EMBEDDING in stored.adapted else ()
        if rows and rows[0] != config.vocab_size:  # fine-tuning added tokens
            settings = settings.overridden(vocab_size=rows[0])
            config, layout = describe(settings, stored.tensors.keys())
    if adapter:
        config = config.with_note("the LoRA adapter is merged into the base model's weights")
    if stored.decoders:
        config = config.with_note("the checkpoint's quantised weights were dequantised")
    config = _with_stored_tying(config, stored)
    with torch.device("meta"):
        model = LanguageModel(config, dtype)
    fill(model, stored, layout, copy=not memory_mapped)
    if folder and adapter and has_our_names(folder):
        merge_into(model, folder, adapter)
    elif folder and adapter:
        merge_experts(model, folder, adapter, layout)
    model.settings = settings
    model.storage = Storage(frozenset(t.dtype for t in stored.tensors.values()), layout.scales)
    return model.eval()


def saved_class(settings: Settings) -> str | None:
    classes = settings.values.get("architectures")
    return str(classes[0]) if isinstance(classes, list) and classes else None


def has_language_head(settings: Settings, stored: StoredTensors) -> bool:
    """A tied head is not stored, so only the saved class tells a language model from a backbone."""
    if HEAD in stored.tensors:
        return True
    if name := saved_class(settings):
        return name.endswith(_CLASSES_WITH_A_HEAD)
    return bool(stored.root) or is_mamba_ssm(settings)  # whose config is always a language model's


def _require_head(settings: Settings, stored: StoredTensors) -> None:
    if not has_language_head(settings, stored):
        raise CheckpointError(
            f"{stored.folder} holds a {saved_class(settings) or 'bare backbone'}, which has no "
            "language-model head; save it from its ForCausalLM class, or use 'ssmrt export'"
        )


def _with_stored_tying(config: ModelConfig, stored: StoredTensors) -> ModelConfig:
    """Where both matrices are stored, their values say whether they are tied."""
    if not stored.tensors.keys() >= {EMBEDDING, HEAD}:
        return config
    tied = is_plain(stored.tensors[EMBEDDING]) and is_plain(stored.tensors[HEAD])
    if tied:
        embedding, head = stored.read(EMBEDDING), stored.read(HEAD)
        tied = embedding.dtype == head.dtype and torch.equal(embedding, head)
    if config.tie_embeddings and not tied:
        config = config.with_note(
            "config.json ties the embedding to the head, but they differ: both are kept"
        )
    return replace(config, tie_embeddings=tied)
