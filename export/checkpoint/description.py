"""What the runtime must know about a language model beyond its graph."""

import hashlib
from dataclasses import replace

import torch

from ssmrt.export.checkpoint.generation import end_tokens, generation_rules, sampling_defaults
from ssmrt.export.checkpoint.tokenizer import ExportedTokenizer
from ssmrt.export.dtypes import DType
from ssmrt.models import LanguageModel
from ssmrt.models.checkpoint.settings import Settings
from ssmrt.models.config import stable_repr
from ssmrt.runtime.format.metadata import LanguageMetadata


def describe(
    model: LanguageModel, dtype: DType, generation: Settings, tokenizer: ExportedTokenizer | None
) -> LanguageMetadata:
    config = model.config
    token_count, ends = config.token_count, set(end_tokens(generation))
    if tokenizer is not None:
        token_count = min(token_count, tokenizer.runtime.size)
        ends |= {tokenizer.end_token} if tokenizer.end_token is not None else set()
    rules = generation_rules(generation, token_count)
    if rules.stop_strings and tokenizer is None:
        generation.refuse("stop_strings", "that needs a tokenizer, so name one with --tokenizer")
    metadata = LanguageMetadata(
        family=config.family,
        dtype=dtype,
        token_count=token_count,
        fingerprint=_fingerprint(model),
        end_tokens=tuple(sorted(end for end in ends if 0 <= end < token_count)),
        context_limit=config.context_limit,
        defaults=sampling_defaults(generation),
        rules=rules,
        notes=config.notes,
    )
    if tokenizer is None:
        return metadata
    return replace(
        metadata,
        tokenizer="bytes" if tokenizer.reference is None else "file",
        tokenizer_options=tokenizer.options,
        chat_template=tokenizer.chat_templates.get("default"),
        tool_chat_template=tokenizer.chat_templates.get("tool_use"),
        special_tokens=tokenizer.special_tokens,
    )


def _fingerprint(model: LanguageModel) -> str:
    digest = hashlib.sha256(stable_repr(replace(model.config, notes=())).encode())
    for weight in model.parameters():
        digest.update(weight.detach().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
