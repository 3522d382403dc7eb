"""A PEFT LoRA adapter, merged into the tensors of its base model."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from ssmrt.models.checkpoint.settings import Settings, read_json
from ssmrt.models.checkpoint.tensors import (
    EMBEDDING,
    HEAD,
    StoredTensors,
    is_plain,
    read_file,
    relative_name,
)
from ssmrt.models.checkpoint.weights import Layout
from ssmrt.models.errors import CheckpointError

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

_ROOT = "base_model.model."
_MERGE_WITH_PEFT = "merge the adapter with PEFT's merge_and_unload() and save the result"
# The options that are applied, that only say which tensors the file holds, or that only steer
# training. Any other must be unset: it selects a variant, perhaps of a later PEFT.
_KNOWN_OPTIONS = {
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "init_lora_weights"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "lora_bias"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("modules_to_save", "ensure_weight_tying", "fan_in_fan_out", "lora_dropout", "eva_config"),
    *("auto_mapping", "peft_version", "inference_mode", "runtime_config", "megatron_core"),
    *("qalora_group_size", "target_parameters"),
}
# The other initialisations (PiSSA, OLoRA, LoftQ, ...) also change the base model's weights.
_PLAIN_INITIALISATIONS = (None, True, False, "gaussian", "eva", "orthogonal")
_LORA_TENSOR = re.compile(
    r"(.+)\.lora_([AB](?=\.weight$)|B\.bias$|embedding_[AB]$|magnitude_vector)(?:\.weight)?"
)
# A layer's stacked experts have two matrices, and PEFT wraps one adapter around the other.
_EXPERTS_TENSOR = re.compile(
    r"(.*layers\.(\d+)\..*\.experts)((?:\.base_layer)?)\.lora_([AB])\.weight"
)
# Under these, PEFT saves the base model's own tensor, and not a copy that it trained.
_BASE_WRAPPER = re.compile(r"\.(base_layer|original_module)(?=\.)")


def read_adapter_settings(folder: Path) -> Settings | None:
    """The config of the adapter in `folder`, if there is one. Refuses what cannot be merged."""
    if not (folder / ADAPTER_CONFIG).exists():
        if strays := [name for name in ADAPTER_WEIGHTS if (folder / name).exists()]:
            raise CheckpointError(
                f"{folder} has {strays[0]} but no {ADAPTER_CONFIG}, which gives the adapter's "
                "scale; restore that file, or move the adapter away to read the base model alone"
            )
        return None
    settings = Settings(read_json(folder / ADAPTER_CONFIG), file=ADAPTER_CONFIG)
    if settings.values.get("peft_type") != "LORA":
        settings.refuse("peft_type", f"only LORA is supported, so {_MERGE_WITH_PEFT}")
    if settings.values.get("init_lora_weights") not in _PLAIN_INITIALISATIONS:
        settings.refuse("init_lora_weights", f"that changes the base too, so {_MERGE_WITH_PEFT}")
    for key, value in settings.values.items():
        if value and key not in _KNOWN_OPTIONS:
            settings.refuse(key, f"that variant of LoRA is not supported, so {_MERGE_WITH_PEFT}")
    return settings


def has_our_names(folder: Path) -> bool:
    """Whether the adapter was trained on a `LanguageModel`, and not on the family's own class."""
    return any(key.startswith(f"{_ROOT}blocks.") for key in read_file(_weights_file(folder)))


def merge_into(model: nn.Module, folder: Path, settings: Settings) -> None:
    """For an adapter that `has_our_names`."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    merged = with_adapter(StoredTensors(folder, weights, "", {}), folder, settings, is_tied=False)
    for name in merged.adapted:
        module, _, leaf = name.rpartition(".")
        value = merged.read(name).to(weights[name].dtype, copy=True)
        setattr(model.get_submodule(module), leaf, nn.Parameter(value, requires_grad=False))


def _weights_file(folder: Path) -> Path:
    path = next((folder / name for name in ADAPTER_WEIGHTS if (folder / name).exists()), None)
    if path is None:
        raise CheckpointError(f"{folder} has no {ADAPTER_WEIGHTS[0]}; download or save it again")
    return path


def with_adapter(
    base: StoredTensors,
    folder: Path,
    settings: Settings,
    *,
    is_tied: bool,
    unused: tuple[str, ...] = (),
) -> StoredTensors:
    """`base` with the adapter in `folder`. Each matrix is merged only when it is read.

    As in PEFT's forward pass, adapting one of a tied embedding and head leaves the other as it was.
    What it holds for the `unused` modules, such as a vision tower, is skipped as they are.
    """
    path, tensors = _weights_file(folder), dict(base.tensors)
    if is_tied and len(ends := tensors.keys() & {EMBEDDING, HEAD}) == 1:
        tensors[EMBEDDING] = tensors[HEAD] = tensors[ends.pop()]

    updates: dict[str, Callable[[Tensor], Tensor]] = {}
    trained: dict[str, Tensor] = {}
    factors: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in read_file(path).items():
        key = key.removeprefix(_ROOT)
        if relative_name(key, base.root).startswith(unused) or _EXPERTS_TENSOR.fullmatch(key):
            continue
        if not is_plain(tensor):
            raise _unmergeable(path, key, "is not a plain floating-point tensor")
        if match := _LORA_TENSOR.fullmatch(key):
            factors[match[1]][match[2]] = tensor
            continue
        name = _name_in_base(_BASE_WRAPPER.sub("", key).replace(".modules_to_save.", "."), tensors)
        if name is None:
            raise _unmergeable(path, key, "has no place in the base model")
        if not _BASE_WRAPPER.search(key):
            trained[name] = tensor
            continue
        for each in (EMBEDDING, HEAD) if is_tied and name in (EMBEDDING, HEAD) else (name,):
            trained.setdefault(each, tensor)
    tensors |= trained

    for module, parts in factors.items():
        target = _target_parameter(settings, module, "weight") or module
        scale = _scale(settings, target)
        if (offset := parts.pop("B.bias", None)) is not None:
            name = _name_in_base(f"{module}.bias", tensors)
            if name is None or tensors[name].shape != offset.shape:
                raise _unmergeable(path, module, "has a lora_bias, and its base layer no such bias")
            trained[name] = tensors[name] = tensors[name].float() + scale * offset.float()
        name = _name_in_base(f"{module}.weight", tensors)
        if name is None:
            raise _unmergeable(path, module, "has no place in the base model")
        if parts.keys() == {"embedding_A", "embedding_B"}:
            parts = {"A": parts["embedding_B"].t(), "B": parts["embedding_A"].t()}
        if not _fit(parts, tensors[name], _rank(settings, target), settings):
            raise _unmergeable(path, module, "does not fit the base model's matrix and the config")
        updates[name] = partial(_merge, parts, scale)
    adapted = frozenset(trained) | frozenset(updates)
    decoders = {name: decode for name, decode in base.decoders.items() if name not in trained}
    return replace(base, tensors=tensors, decoders=decoders, updates=updates, adapted=adapted)


def merge_experts(model: nn.Module, folder: Path, settings: Settings, layout: Layout) -> None:
    """The part of an adapter that `with_adapter` leaves: a pair of factors for each expert.

    PEFT adapts the stacked matrices, whichever way the base is stored, and so does this.
    """
    path = _weights_file(folder)
    factors: dict[tuple[str, ...], dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in read_file(path).items():
        if match := _EXPERTS_TENSOR.fullmatch(key.removeprefix(_ROOT)):
            factors[match.groups()[:3]][match[4]] = tensor.float()
    weights = dict(model.named_parameters())
    for (module, layer, _), parts in factors.items():
        fitting = []
        for ours, theirs in (("w_in", "gate_up_proj"), ("w_in", "up_proj"), ("w_out", "down_proj")):
            name = f"blocks.{layer}.experts.{ours}"
            if name in weights and (target := _target_parameter(settings, module, theirs)):
                count, rows, columns = weights[name].shape
                width = count * _rank(settings, target)
                shapes = {part: tuple(tensor.shape) for part, tensor in parts.items()}
                if shapes == {"A": (width, columns), "B": (rows, width)}:
                    fitting.append((name, _scale(settings, target)))
        if len(fitting) != 1:
            raise _unmergeable(path, module, "does not fit exactly one matrix of the experts")
        ((name, scale),) = fitting
        weight, multiplier = weights[name], layout.scales.get(name, 1.0)
        assert not isinstance(multiplier, tuple)
        A = torch.unflatten(parts["A"], 0, (len(weight), -1))
        B = torch.unflatten(parts["B"], 1, (-1, len(weight))).permute(2, 0, 1)
        weight.data = weight.float().baddbmm(B, A, alpha=scale * multiplier).to(weight.dtype)


def _target_parameter(settings: Settings, module: str, parameter: str) -> str | None:
    """The parameter's path, if `target_parameters` selects it."""
    path, targets = f"{module}.{parameter}", settings.values.get("target_parameters")
    targets = targets if isinstance(targets, list) else []
    return path if any(f".{path}".endswith(f".{target}") for target in targets) else None


def _name_in_base(key: str, tensors: Mapping[str, Tensor]) -> str | None:
    """PEFT names a module by its path in memory, whose root may differ from that on disk."""
    root = re.match(r"((?:.*?\.)??)(layers\.\d+\.|[^.]+\.[^.]+$)", key)
    name = key if key in tensors else relative_name(key, root[1] if root else "")
    return name if name in tensors else None


def _rank(settings: Settings, module: str) -> float:
    return _setting_for(settings, module, "rank_pattern", "r")


def _scale(settings: Settings, module: str) -> float:
    alpha = _setting_for(settings, module, "alpha_pattern", "lora_alpha")
    rank = _rank(settings, module)
    return alpha / (math.sqrt(rank) if settings.flag("use_rslora", default=False) else rank)


def _setting_for(settings: Settings, module: str, patterns_key: str, key: str) -> float:
    """The value of the first pattern that matches the end of `module`, or else that of `key`."""
    patterns = settings.section(patterns_key)
    for pattern in patterns.values:
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return patterns.number(pattern, positive=key == "r")
        except re.error:
            settings.refuse(patterns_key, "its keys must be regular expressions")
    return settings.number(key, default=8, positive=key == "r")


def _fit(parts: Mapping[str, Tensor], weight: Tensor, rank: float, settings: Settings) -> bool:
    if weight.dim() != 2:
        return False
    rows, columns = weight.shape
    shapes: dict[str, tuple[float, ...]] = {"A": (rank, columns), "B": (rows, rank)}
    if settings.flag("use_dora", default=False):
        shapes["magnitude_vector"] = (rows,)
    return {name: tuple(part.shape) for name, part in parts.items()} == shapes


def _merge(parts: Mapping[str, Tensor], scale: float, weight: Tensor) -> Tensor:
    """In fp32. DoRA then gives each row the length that it learned."""
    merged = weight.float().addmm(parts["B"].float(), parts["A"].float(), alpha=scale)
    if (magnitude := parts.get("magnitude_vector")) is not None:
        merged *= (magnitude.float() / merged.norm(dim=1))[:, None]
    return merged


def _unmergeable(path: Path, name: str, reason: str) -> CheckpointError:
    return CheckpointError(
        f"{name!r} in {path} {reason}; check that the adapter was trained on this base model, or "
        f"{_MERGE_WITH_PEFT}"
    )
