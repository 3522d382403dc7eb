"""From a checkpoint to a language model."""

import os
from dataclasses import replace
from pathlib import Path
from typing import get_args

import torch

from ssmrt.models.checkpoint.location import locate
from ssmrt.models.checkpoint.settings import read_settings
from ssmrt.models.checkpoint.tensors import StoredTensors, read_tensors
from ssmrt.models.checkpoint.weights import fill, is_plain
from ssmrt.models.config import Mamba3Config, Mamba3Decay, ModelConfig
from ssmrt.models.errors import CheckpointError
from ssmrt.models.families import find_family
from ssmrt.models.language_model import LanguageModel

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def load(
    source: str | os.PathLike[str],
    *,
    dtype: torch.dtype = torch.float32,
    mamba3_decay: Mamba3Decay = "heavy_tail",
) -> LanguageModel:
    """Read a language model in the layout of mamba_ssm or of transformers.

    The model is in eval mode and takes no gradients. Weights that are stored in `dtype` and need
    no rearranging stay memory-mapped; the rest are converted one at a time.

    Args:
        source: a checkpoint's folder, or a hub id such as "state-spaces/mamba2-130m".
        dtype: the type of the matrices and activations. Norms, decays, the residual, recurrent
            state and the logits are fp32 regardless.
        mamba3_decay: how Mamba-3 makes A positive, which a checkpoint does not record:
            "softplus" up to mamba_ssm 2.3.2.post1, "heavy_tail" after it.

    Raises:
        CheckpointError: the checkpoint is missing, damaged, inconsistent or not supported.
    """
    if dtype not in _DTYPES:
        raise CheckpointError(f"dtype {dtype} is not supported; use one of {_DTYPES}")
    if mamba3_decay not in get_args(Mamba3Decay):
        raise CheckpointError(
            f"mamba3_decay {mamba3_decay!r} is not known; use one of {get_args(Mamba3Decay)}"
        )
    folder = checkpoint_folder(source)
    settings = read_settings(folder)
    describe = find_family(settings)
    stored = read_tensors(folder)
    config, layout = describe(settings, stored.tensors.keys())
    config = _with_decay(_with_stored_tying(config, stored), mamba3_decay)
    with torch.device("meta"):
        model = LanguageModel(config, dtype)
    fill(model, stored, layout)
    model.settings = settings
    return model.eval()


def checkpoint_folder(source: str | os.PathLike[str]) -> Path:
    """The folder that `load` reads. The hub's weights come only if their family is supported."""
    return locate(source, check=lambda folder: find_family(read_settings(folder)))


def _with_stored_tying(config: ModelConfig, stored: StoredTensors) -> ModelConfig:
    """Where both matrices are stored, their values say whether they are tied."""
    embedding, head = stored.tensors.get("embedding.weight"), stored.tensors.get("lm_head.weight")
    if embedding is None or head is None:
        return config
    comparable = is_plain(embedding) and is_plain(head) and embedding.dtype == head.dtype
    tied = comparable and torch.equal(embedding, head)
    notes = config.notes
    if config.tie_embeddings and not tied:
        notes += ("config.json ties the embedding to the head, but they differ: both are kept",)
    return replace(config, tie_embeddings=tied, notes=notes)


def _with_decay(config: ModelConfig, decay: Mamba3Decay) -> ModelConfig:
    if not any(isinstance(block.mamba, Mamba3Config) for block in config.blocks):
        return config
    blocks = tuple(
        replace(block, mamba=replace(block.mamba, decay=decay))
        if isinstance(block.mamba, Mamba3Config)
        else block
        for block in config.blocks
    )
    note = {
        "heavy_tail": "Mamba-3's A is heavy-tail; for a model trained with mamba_ssm 2.3.2.post1 "
        "or an earlier release, set the Mamba-3 decay to softplus",
        "softplus": "Mamba-3's A is softplus, as in mamba_ssm releases up to 2.3.2.post1",
    }[decay]
    return replace(config, blocks=blocks, notes=(*config.notes, note))
