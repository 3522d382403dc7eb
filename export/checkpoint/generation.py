"""A checkpoint's generation settings. Each that changes a reply is applied or refused by name."""

import math
import os
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import pydantic

from ssmrt.export.errors import ExportError
from ssmrt.models import LanguageModel, read_json
from ssmrt.models.checkpoint.location import Location
from ssmrt.models.checkpoint.settings import Settings
from ssmrt.runtime import InputError, Sampling
from ssmrt.runtime.format.metadata import GenerationDefaults, GenerationRules, check_rules

_FILE = "generation_config.json"
# The fields of transformers' GenerationConfig that we lack, each with the value that turns it off.
# Its other fields are applied below, steer only speed or what `generate` returns, or act only
# together with one of these.
_UNSUPPORTED: dict[str, object] = {
    "num_beams": 1,
    "constraints": None,
    "force_words_ids": None,
    "penalty_alpha": 0,
    "dola_layers": None,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "forced_bos_token_id": None,
    "force_bos_token_to_be_generated": False,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "token_healing": False,
    "watermarking_config": None,
    "max_time": None,
    "num_return_sequences": 1,
}
_UNSUPPORTED_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
# Older versions of transformers wrote this default into every config that they saved.
_UNCHOSEN_MAX_LENGTH = 20


def read_generation_settings(
    given: str | os.PathLike[str] | None, locations: Sequence[Location], model: LanguageModel
) -> Settings:
    """From the file `given`, the first location that has one, or else from config.json."""
    path = None if given is None else Path(given)
    for location in locations:
        if path is None:
            location.fetch([_FILE])
            path = location.folder / _FILE if (location.folder / _FILE).exists() else None
    ends = {"eos_token_id": model.settings.values.get("eos_token_id")}
    if path is not None:
        settings = Settings(ends | read_json(path), file=path.name)
    else:  # where transformers used to keep them; mamba_ssm never did
        settings = Settings(ends) if model.config.family == "mamba_ssm" else model.settings
    samples = settings.flag("do_sample", default=False)
    for key, off in (_UNSUPPORTED | (_UNSUPPORTED_IN_SAMPLING if samples else {})).items():
        if settings.has(key) and settings.values[key] != off:
            settings.refuse(
                key,
                "that changes the replies and is not supported. Remove it, or give a copy of the "
                "settings without it as --generation-config",
            )
    return settings


def end_tokens(settings: Settings) -> list[int]:
    ends = _typed(settings, "eos_token_id", int | list[int | None] | None, None)
    return [end for end in (ends if isinstance(ends, list) else [ends]) if end is not None]


def sampling_defaults(settings: Settings) -> GenerationDefaults:
    names = [field.name for field in fields(GenerationDefaults)]
    stated: dict[str, Any] = {name: settings.values[name] for name in names if settings.has(name)}
    if not settings.flag("do_sample", default=True):
        stated["temperature"] = 0.0
    if stated.get("top_k") == -1:  # vLLM's way to keep every token
        stated["top_k"] = 0
    try:
        Sampling(**stated)
    except InputError as error:
        raise _unusable(settings, error) from error
    return GenerationDefaults(**stated)


def generation_rules(settings: Settings, token_count: int) -> GenerationRules:
    """Padding ids, from `token_count` on, are never sampled, so rules on them are left out."""

    def real(tokens: Sequence[int]) -> bool:
        return all(token < token_count for token in tokens)

    def count(key: str) -> int:
        return settings.size(key, default=0, least=0, most=2**62)

    ends = [[end] for end in end_tokens(settings)]  # which bad_words_ids never bans
    banned = [[token] for token in _typed(settings, "suppress_tokens", list[int], [])]
    banned += [t for t in _typed(settings, "bad_words_ids", list[list[int]], []) if t not in ends]
    pairs = _typed(settings, "sequence_bias", list[tuple[list[int], float]], [])
    biases = {tuple(tokens): bias for tokens, bias in pairs if real(tokens)}
    banned += [list(tokens) for tokens, bias in biases.items() if bias == -math.inf]
    first = _typed(settings, "begin_suppress_tokens", list[int], [])
    stop = _typed(settings, "stop_strings", str | list[str], [])
    # As in transformers, a count of new tokens overrides the matching length.
    has_max_length = not count("max_new_tokens") and count("max_length") != _UNCHOSEN_MAX_LENGTH
    rules = GenerationRules(
        banned_sequences=tuple(map(tuple, filter(real, banned))),
        banned_first=tuple(token for token in first if token < token_count),
        sequence_bias=tuple(pair for pair in biases.items() if pair[1] != -math.inf),
        no_repeat_ngram_size=count("no_repeat_ngram_size"),
        min_new_tokens=count("min_new_tokens"),
        min_length=0 if settings.has("min_new_tokens") else count("min_length"),
        max_new_tokens=count("max_new_tokens") or None,
        max_length=(count("max_length") or None) if has_max_length else None,
        stop_strings=(stop,) if isinstance(stop, str) else tuple(stop),
    )
    try:
        check_rules(rules, token_count)
    except InputError as error:
        raise _unusable(settings, error) from error
    return rules


def _typed(settings: Settings, key: str, kind: Any, default: object) -> Any:
    try:
        value = settings.values[key] if settings.has(key) else default
        return pydantic.TypeAdapter(kind).validate_python(value)
    except pydantic.ValidationError:
        settings.refuse(key, f"it must have the type {kind}")


def _unusable(settings: Settings, error: InputError) -> ExportError:
    return ExportError(f"{settings.file} cannot be used: {error}; correct or remove that key")
