"""From a language model to a checkpoint in mamba_ssm's layout."""

import json
import os
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from ssmrt.models.checkpoint.weights import as_stored
from ssmrt.models.creation import CONFIG_KEYS
from ssmrt.models.errors import CheckpointError
from ssmrt.models.families.mamba_ssm import mamba_ssm
from ssmrt.models.language_model import LanguageModel


def save(model: LanguageModel, folder: str | os.PathLike[str]) -> None:
    """Write config.json and pytorch_model.bin, as mamba_ssm's `save_pretrained` does.

    Files that are already there are replaced only when both new ones are complete.

    Raises:
        CheckpointError: the model is of another family, or the folder cannot take it.
    """
    folder = Path(folder)
    if model.config.family != "mamba_ssm":
        raise CheckpointError(
            f"a {model.config.family} model cannot be saved: only mamba_ssm's layout is written"
        )
    if others := sorted(folder.glob("model.safetensors*")):
        raise CheckpointError(
            f"{others[0]} would be loaded in place of the new weights; save to another folder"
        )
    config = {key: value for key, value in model.settings.values.items() if key in CONFIG_KEYS}
    config["tie_embeddings"] = model.config.tie_embeddings
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=folder) as scratch:
            with Path(scratch, "pytorch_model.bin").open("wb") as file:
                torch.save(_state_dict(model), file)
            Path(scratch, "config.json").write_text(json.dumps(config, indent=4) + "\n")
            for path in list(Path(scratch).iterdir()):
                path.replace(folder / path.name)
    except OSError as error:
        raise CheckpointError(f"cannot write to {folder}: {error.strerror}") from error


def _state_dict(model: LanguageModel) -> dict[str, Tensor]:
    # A trainable model holds A_log itself, under the name that torch's parametrisation gives it.
    parameters = {
        name.replace("parametrizations.A.original", "A"): (
            (-value).log() if name.endswith("mamba.A") else value
        )
        for name, value in model.named_parameters()
    }
    tensors = as_stored(parameters, mamba_ssm(model.settings, ())[1])
    head = tensors.pop("lm_head.weight", tensors["embedding.weight"])
    return {f"backbone.{name}": value for name, value in tensors.items()} | {"lm_head.weight": head}
