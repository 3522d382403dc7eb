"""What an exported file stores in its ONNX metadata: written by export, read by the runtime."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Literal

import pydantic

from ssmrt.runtime.errors import InputError, ModelError, printable
from ssmrt.runtime.types.sampling import Sampling

FORMAT_VERSION = 1
MODEL_FILE = "model.onnx"
TOKENIZER_FILE = "tokenizer.json"
MAX_VOCABULARY = 1 << 22  # far above any tokenizer's; tables are sized by it before any run

_VERSION_KEY = "ssmrt.format_version"
_LANGUAGE_KEY = "ssmrt.language_model"


@dataclass(frozen=True, kw_only=True)
class GenerationDefaults:
    """The checkpoint's own sampling settings, used where a request gives none."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0


@dataclass(frozen=True, kw_only=True)
class GenerationRules:
    """What the checkpoint's generation_config.json asks of every reply. Lengths count tokens."""

    banned_sequences: tuple[tuple[int, ...], ...] = ()
    """A token is never sampled where it would complete one of these."""
    banned_first: tuple[int, ...] = ()
    """Never a reply's first token."""
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = ()
    """Each bias is added to the logit of the token that would complete its sequence."""
    no_repeat_ngram_size: int = 0
    min_new_tokens: int = 0
    min_length: int = 0
    """This and `max_length` count the prompt too."""
    max_new_tokens: int | None = None
    max_length: int | None = None
    """The two maximums apply only to a request that chooses no `max_tokens`."""
    stop_strings: tuple[str, ...] = ()
    """They end a reply as the end tokens do."""


@dataclass(frozen=True, kw_only=True)
class TokenizerOptions:
    """The settings of tokenizer_config.json for which tokenizer.json has no place."""

    split_special_tokens: bool = False
    """Encode a special token's spelling as ordinary text."""
    clean_up_spaces: bool = False
    """Decode without the space before punctuation and English contractions."""


@dataclass(frozen=True, kw_only=True)
class LanguageMetadata:
    """What generation needs beyond the graph."""

    family: str
    dtype: Literal["fp32", "fp16", "bf16"]
    token_count: int
    """Real tokens. Rows of the logits from here on are padding and are never sampled."""
    fingerprint: str
    """Identifies the weights, so that a saved state is refused by any other model."""
    tokenizer: Literal["bytes", "file"] | None = None
    """With "file", `TOKENIZER_FILE` lies beside the model."""
    tokenizer_options: TokenizerOptions = TokenizerOptions()
    end_tokens: tuple[int, ...] = ()
    chat_template: str | None = None
    tool_chat_template: str | None = None
    """Used instead of `chat_template` for a chat that has tools."""
    special_tokens: Mapping[str, str] = field(default_factory=dict)
    """Variables of the chat template, such as {"bos_token": "<s>"}."""
    context_limit: int | None = None
    defaults: GenerationDefaults = GenerationDefaults()
    rules: GenerationRules = GenerationRules()
    notes: tuple[str, ...] = ()
    """Choices made at export that the checkpoint left open."""


def write_metadata(language: LanguageMetadata | None = None) -> dict[str, str]:
    """The entries to add to an exported model's `metadata_props`."""
    entries = {_VERSION_KEY: str(FORMAT_VERSION)}
    if language is not None:
        entries[_LANGUAGE_KEY] = json.dumps(asdict(language), allow_nan=False)
    return entries


def read_metadata(entries: Mapping[str, str]) -> LanguageMetadata | None:
    """Checks the format version; returns None for anything but an exported language model."""
    version = entries.get(_VERSION_KEY, str(FORMAT_VERSION))
    if version not in map(str, range(1, FORMAT_VERSION + 1)):
        raise ModelError(
            f"the model has format version {version!r:.40} and this ssmrt reads up to "
            f"{FORMAT_VERSION}; upgrade ssmrt or export the model again"
        )
    if _LANGUAGE_KEY not in entries:
        return None
    try:
        language = pydantic.TypeAdapter(LanguageMetadata).validate_json(entries[_LANGUAGE_KEY])
        _check_ranges(language)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or _LANGUAGE_KEY
        fault = f"{place}: {first['msg']}"
    except InputError as error:
        fault = str(error)
    else:
        return language
    raise ModelError(f"the model's metadata is damaged ({printable(fault)}); export it again")


def _check_ranges(language: LanguageMetadata) -> None:
    if not 1 <= language.token_count <= MAX_VOCABULARY:
        raise InputError(f"token_count must be from 1 to {MAX_VOCABULARY}")
    if not all(0 <= token < language.token_count for token in language.end_tokens):
        raise InputError(f"end_tokens must be from 0 to {language.token_count - 1}")
    if language.context_limit is not None and language.context_limit < 1:
        raise InputError("context_limit must be at least 1")
    Sampling(**asdict(language.defaults))
    check_rules(language.rules, language.token_count)


def check_rules(rules: GenerationRules, token_count: int) -> None:
    """Raises `InputError` unless a model with `token_count` tokens can follow the rules."""
    sequences = [*rules.banned_sequences, *(tokens for tokens, _ in rules.sequence_bias)]
    named = [*rules.banned_first, *(token for tokens in sequences for token in tokens)]
    if not all(sequences) or not all(0 <= token < token_count for token in named):
        raise InputError(f"banned and biased tokens must be ids from 0 to {token_count - 1}")
    for _, bias in rules.sequence_bias:
        Sampling(logit_bias={0: bias})
    Sampling(stop=rules.stop_strings)
    if any(most is not None and most < 1 for most in (rules.max_new_tokens, rules.max_length)):
        raise InputError("max_new_tokens and max_length must be at least 1")
