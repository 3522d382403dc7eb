"""What the runtime must know about a language model beyond its graph."""

import hashlib
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from ssmrt.export.checkpoint.tokenizer import Tokenizer, read_optional_json
from ssmrt.export.dtypes import DType
from ssmrt.export.errors import ExportError
from ssmrt.models import LanguageModel, ModelConfig
from ssmrt.runtime import InputError, Sampling
from ssmrt.runtime.format.metadata import GenerationDefaults, LanguageMetadata

_NO_TOKENIZER = (
    "the checkpoint has no tokenizer, so prompts must be token ids; supply one with --tokenizer "
    "(state-spaces' Mamba-1 and Mamba-2 models use EleutherAI/gpt-neox-20b)"
)


def describe(
    model: LanguageModel, dtype: DType, checkpoint: Path, tokenizer: Tokenizer | None
) -> LanguageMetadata:
    config = model.config
    generation = read_optional_json(checkpoint / "generation_config.json")
    token_count = min(config.token_count, tokenizer.size) if tokenizer else config.token_count
    stated = (
        generation
        if "eos_token_id" in generation
        else read_optional_json(checkpoint / "config.json")
    )
    ends = stated.get("eos_token_id")
    ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer and tokenizer.end_token]
    return LanguageMetadata(
        family=config.family,
        dtype=dtype,
        token_count=token_count,
        fingerprint=_fingerprint(model),
        tokenizer=None if tokenizer is None else "file" if tokenizer.backend else "bytes",
        end_tokens=tuple(sorted({e for e in ends if isinstance(e, int) and 0 <= e < token_count})),
        chat_template=tokenizer.chat_template if tokenizer else None,
        special_tokens=tokenizer.special_tokens if tokenizer else {},
        context_limit=config.context_limit,
        defaults=_defaults(generation),
        notes=config.notes,
    )


def tokenizer_notes(tokenizer: Tokenizer | None, config: ModelConfig) -> tuple[str, ...]:
    if tokenizer is None:
        return (_NO_TOKENIZER,)
    if tokenizer.size > config.vocab_size:
        return (
            f"the checkpoint's tokenizer has {tokenizer.size} tokens and the model only "
            f"{config.vocab_size}; a prompt that holds one of the others will be refused",
        )
    return ()


def _defaults(generation: dict[str, Any]) -> GenerationDefaults:
    names = [field.name for field in fields(GenerationDefaults)]
    stated = {name: generation[name] for name in names if generation.get(name) is not None}
    if generation.get("do_sample") is False:
        stated["temperature"] = 0.0
    try:
        Sampling(**stated)
    except InputError as error:
        raise ExportError(
            f"generation_config.json cannot be used: {error}; correct or remove that key"
        ) from error
    return GenerationDefaults(**stated)


def _fingerprint(model: LanguageModel) -> str:
    digest = hashlib.sha256(repr(replace(model.config, notes=())).encode())
    for weight in model.parameters():
        digest.update(weight.detach().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
