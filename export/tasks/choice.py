"""Whether a checkpoint is exported for generation, or through its class in transformers."""

from typing import Any

from ssmrt.models.checkpoint.settings import Settings, read_settings
from ssmrt.models.checkpoint.tensors import StoredTensors, read_tensors
from ssmrt.models.families import names_a_family
from ssmrt.models.loading import Checkpoint, has_language_head, saved_class

MODULES_FILE = "modules.json"
"""Marks a model of sentence-transformers."""

_HEADS = ("score", "classifier", "classification_head", "head")


def import_transformers() -> Any:
    """Only when it is needed, as that takes seconds."""
    import transformers

    return transformers


def is_timm(settings: Settings) -> bool:
    return settings.has("pretrained_cfg")


def require_exportable(checkpoint: Checkpoint) -> None:
    settings = read_settings(checkpoint.base.folder)
    if is_timm(settings) or names_a_family(settings):
        return
    if str(settings.values.get("model_type")) not in import_transformers().CONFIG_MAPPING:
        settings.refuse(
            "model_type",
            "neither ssmrt nor the installed transformers knows it. Upgrade transformers, or "
            "export the model's own code as a module (ssmrt export file.py:function)",
        )


def is_language_model(checkpoint: Checkpoint) -> bool:
    """Whether it is one that the engine generates from."""
    base, adapter = checkpoint.base, checkpoint.adapter_settings
    settings = read_settings(base.folder)
    if is_timm(settings) or not names_a_family(settings):
        return False
    if adapter and adapter.values.get("task_type") not in (None, "CAUSAL_LM"):
        return False
    for location in checkpoint.locations:
        location.fetch([MODULES_FILE])
        if (location.folder / MODULES_FILE).exists():
            return False
    if str(saved_class(settings)).endswith("Classification"):
        return False
    stored = read_tensors(base.folder, base.weights)
    return has_language_head(settings, stored) and not classifier_tensors(stored)


def classifier_tensors(stored: StoredTensors) -> list[str]:
    """The names of those that belong to a head which is not a language model's."""
    return [name for name in stored.tensors if name.partition(".")[0] in _HEADS]
