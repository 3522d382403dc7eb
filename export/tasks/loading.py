"""Building a checkpoint's model with transformers' own classes, and never with its own code."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ssmrt.export.errors import first_line
from ssmrt.export.tasks.choice import classifier_tensors, import_transformers, is_timm
from ssmrt.export.tasks.timm_models import import_timm
from ssmrt.export.tracing.trace import quiet
from ssmrt.models import CheckpointError, LanguageModel, read_json
from ssmrt.models.checkpoint.adapter import ADAPTER_WEIGHTS, merge_into
from ssmrt.models.checkpoint.settings import Settings
from ssmrt.models.checkpoint.tensors import (
    EMBEDDING,
    HEAD,
    read_file,
    read_state_dict,
    read_tensors,
)
from ssmrt.models.config import Mamba3Decay
from ssmrt.models.families import is_mamba_ssm, names_a_family
from ssmrt.models.loading import Checkpoint, apply_decay, read_model, saved_class

_AS_MODULE = "export the model as a module (ssmrt export file.py:function)"
_ADAPTER_TASKS = {
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
    "FEATURE_EXTRACTION": "MODEL_MAPPING",
    "CAUSAL_LM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "SEQ_2_SEQ_LM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
}
_CLASS_WEIGHTS = ("classifier.weight", "classifier.out_proj.weight", "score.weight")


@dataclass(frozen=True)
class Head:
    name: str
    layer: nn.Linear


@dataclass(frozen=True)
class Loaded:
    model: Any
    settings: Settings
    """The whole of config.json."""
    missing: tuple[str, ...] = ()
    """The weights that the checkpoint lacks. They hold NaN, which shows where they are used."""
    head: Head | None = None
    """The classifier of a checkpoint whose class transformers lacks. `model` is its backbone."""
    notes: tuple[str, ...] = ()


def load_model(
    checkpoint: Checkpoint, dtype: torch.dtype, decay: Mamba3Decay | None, *, backbone: bool
) -> Loaded:
    """The class that was saved, or with `backbone` the model below its head."""
    base = checkpoint.base
    settings = Settings(read_json(base.folder / "config.json"))
    if is_mamba_ssm(settings) and not is_timm(settings):
        return _load_mamba_ssm(checkpoint, settings, dtype, decay)
    if settings.has("quantization_config"):
        settings.refuse("quantization_config", "export the unquantised model, with --quantize")
    with quiet(), _without_progress_bars():
        config = _config(settings)
        model_class, head = _choose_class(checkpoint, settings, config, backbone=backbone)
        _refuse_own_code(settings, model_class)
        tensors = _without_trainers_prefix(read_state_dict(base.folder, base.weights), model_class)
        try:
            model, found = model_class.from_pretrained(
                None,
                config=config,
                state_dict=tensors,
                dtype=dtype,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        except Exception as error:  # a model's constructor may raise anything for a bad config
            raise CheckpointError(
                f"transformers cannot build a {model_class.__name__} from {base.folder} "
                f"({first_line(error)}); check its config.json"
            ) from error
    missing = {*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])}
    for name, weight in model.named_parameters():
        if name in missing:
            weight.data.fill_(math.nan)
    notes = []
    if checkpoint.adapter and (adapter := checkpoint.adapter_settings):
        merge_into(model, checkpoint.adapter.folder, adapter)
        notes.append("the LoRA adapter is merged into the base model's weights")
    if (unused := sorted(found["unexpected_keys"])) and not (backbone or head or notes):
        if saved_class(settings) is None and any(key.endswith(_CLASS_WEIGHTS) for key in unused):
            settings.refuse("architectures", "the weights have a classifier, so name its class")
        notes.append(f"{model_class.__name__} has no use for {_some(unused)}")
    lacking = tuple(n for n, w in model.named_parameters() if n in missing and w.isnan().all())
    return Loaded(model.eval(), settings, lacking, head, tuple(notes))


def missing_weights(loaded: Loaded) -> CheckpointError:
    return CheckpointError(
        f"the checkpoint lacks {_some(list(loaded.missing))}, or has another shape there than "
        f"config.json gives a {type(loaded.model).__name__}; save the trained model again"
    )


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    logging = import_transformers().utils.logging
    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()


def _config(settings: Settings) -> Any:
    if is_timm(settings):
        import_timm()
    model_type = "timm_wrapper" if is_timm(settings) else settings.values["model_type"]
    try:
        return import_transformers().CONFIG_MAPPING[model_type].from_dict(_plain(settings.values))
    except Exception as error:  # each config class validates in its own way
        raise CheckpointError(
            f"transformers cannot read config.json ({first_line(error)}); repair it"
        ) from error


def _plain(values: Mapping[str, object]) -> dict[str, object]:
    """Without the choices of kernels, which may name code on the hub, or of what a call returns."""
    calls = ("return_dict", "torchscript", "output_attentions", "output_hidden_states")
    return {
        key: _plain(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if "_implementation" not in key and key not in calls
    }


def _choose_class(
    checkpoint: Checkpoint, settings: Settings, config: Any, *, backbone: bool
) -> tuple[Any, Head | None]:
    """The class, and the head to put on it if transformers has no class with that head."""
    transformers, name = import_transformers(), saved_class(settings)

    def mapped(mapping: str) -> Any:
        found = getattr(transformers, mapping).get(type(config), None)
        if found is None:
            settings.refuse(
                "model_type", f"transformers has no class for this use, so {_AS_MODULE}"
            )
        return found[0] if isinstance(found, tuple) else found

    adapter = checkpoint.adapter_settings
    if checkpoint.adapter and adapter and adapter.has("task_type"):
        folder = checkpoint.adapter.folder
        saved = read_file(next(folder / n for n in ADAPTER_WEIGHTS if (folder / n).exists()))
        for key, weight in saved.items():
            if key.endswith(_CLASS_WEIGHTS) and len(weight) != config.num_labels:
                config.num_labels = len(weight)
        return mapped(adapter.choice("task_type", among=_ADAPTER_TASKS)), None
    if is_timm(settings):
        has_head = config.num_labels and not backbone
        return mapped(f"MODEL{'_FOR_IMAGE_CLASSIFICATION' * bool(has_head)}_MAPPING"), None
    saved_as = getattr(transformers, name, None) if name else None
    is_known = isinstance(saved_as, type) and issubclass(saved_as, transformers.PreTrainedModel)
    if is_known and not backbone:
        return saved_as, None
    head = None
    if not is_known and names_a_family(settings):
        head = _linear_head(checkpoint)
    if name and not is_known and not (head and name.endswith("SequenceClassification")):
        settings.refuse("architectures", f"transformers has no such class, so {_AS_MODULE}")
    encodes = type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING and (
        backbone and (config.is_encoder_decoder or "Encoder" in str(name))
    )
    return mapped("MODEL_FOR_TEXT_ENCODING_MAPPING" if encodes else "MODEL_MAPPING"), head


def _linear_head(checkpoint: Checkpoint) -> Head | None:
    stored = read_tensors(checkpoint.base.folder, checkpoint.base.weights)
    if not (names := classifier_tensors(stored)):
        return None
    name = names[0].rpartition(".")[0]
    weight, bias = (stored.tensors.get(f"{name}.{part}") for part in ("weight", "bias"))
    if weight is None or weight.dim() != 2 or len(names) != 1 + (bias is not None):
        raise CheckpointError(
            f"the head ({_some(names)}) is not one linear layer, and only its own code says what "
            f"it computes; {_AS_MODULE}"
        )
    head = nn.Linear(weight.shape[1], len(weight), bias=bias is not None)
    head.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
    return Head(name, head)


def _refuse_own_code(settings: Settings, model_class: Any) -> None:
    """Published checkpoints often carry a copy of transformers' code, under the same names."""
    code = settings.section("auto_map")
    for key, target in code.values.items():
        own = getattr(import_transformers(), str(target).rpartition(".")[2], None)
        is_copy = getattr(own, "__module__", None) == model_class.__module__
        is_head = key.endswith("SequenceClassification") and names_a_family(settings)
        if key.startswith("AutoModel") and not (is_copy or is_head):
            code.refuse(
                key,
                "ssmrt never runs a checkpoint's code. Remove auto_map if transformers' "
                f"{model_class.__name__} computes the same, or {_AS_MODULE}",
            )


def _without_trainers_prefix(tensors: dict[str, Tensor], model_class: Any) -> dict[str, Tensor]:
    """A trainer's module holds the model under a name of its own, such as `model.` or `module.`."""
    root = f"{model_class.base_model_prefix}."
    prefixes = {f".{key}".rpartition(f".{root}")[0][1:] for key in tensors if f".{root}" in key}
    if len(prefixes) != 1 or not all(key.startswith(f"{min(prefixes)}.") for key in tensors):
        return tensors
    return {key.removeprefix(f"{min(prefixes)}."): tensor for key, tensor in tensors.items()}


class _Backbone(nn.Module):
    """Our own model, called as transformers' are. As in mamba_ssm, padding must follow the text."""

    main_input_name = "input_ids"

    def __init__(self, model: LanguageModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        hidden = self.model.embed(input_ids)
        for block in self.model.blocks:
            hidden, _ = block(hidden)
        normed, _ = self.model.norm.after_adding(hidden.update, hidden.residual)
        return {"last_hidden_state": normed}

    def get_input_embeddings(self) -> Any:
        return nn.Embedding.from_pretrained(self.model.embedding)


def _load_mamba_ssm(
    checkpoint: Checkpoint, settings: Settings, dtype: torch.dtype, decay: Mamba3Decay | None
) -> Loaded:
    """transformers does not read this layout."""
    stored = read_tensors(checkpoint.base.folder, checkpoint.base.weights)
    head = set(classifier_tensors(stored))
    tensors = {name: tensor for name, tensor in stored.tensors.items() if name not in head}
    # The embedding stands in for a head, which is never run.
    if HEAD not in tensors and EMBEDDING in tensors:
        tensors[HEAD] = tensors[EMBEDDING]
    model = read_model(
        checkpoint, dtype, memory_mapped=True, stored=replace(stored, tensors=tensors)
    )
    if model.has_mamba3 and decay is None:
        raise CheckpointError("the checkpoint does not record Mamba-3's decay; give --mamba3-decay")
    apply_decay(model, decay)
    return Loaded(
        _Backbone(model).eval(), settings, (), _linear_head(checkpoint), model.config.notes
    )
