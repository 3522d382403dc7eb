"""The tokenizer that travels with an export, with its chat template and special tokens."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tokenizers

from ssmrt.export.errors import ExportError, first_line
from ssmrt.export.tracing.trace import quiet
from ssmrt.models import ModelConfig, locate, read_json
from ssmrt.runtime.format.metadata import TOKENIZER_FILE

_BYTE_VALUES = 256
_OLDER_FORMATS = ("tokenizer.model", "vocab.json", "vocab.txt")


@dataclass(frozen=True)
class Tokenizer:
    backend: tokenizers.Tokenizer | None
    """None when a token is a byte."""
    chat_template: str | None = None
    special_tokens: Mapping[str, str] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return _BYTE_VALUES if self.backend is None else max(self.backend.get_vocab().values()) + 1

    @property
    def end_token(self) -> int | None:
        text = self.special_tokens.get("eos_token")
        return self.backend.token_to_id(text) if self.backend and text else None


def find_tokenizer(
    given: str | os.PathLike[str] | None, checkpoint: Path, config: ModelConfig
) -> Tokenizer | None:
    """The tokenizer asked for, else the checkpoint's own, else bytes if the vocabulary is 256."""
    if given is None:
        own = _read_folder(checkpoint)
        return own or (Tokenizer(None) if config.token_count == _BYTE_VALUES else None)
    if given == "bytes":
        tokenizer: Tokenizer | None = Tokenizer(None)
    elif Path(given).is_file():
        tokenizer = _with_settings(_read_file(Path(given)), Path(given).parent)
    else:
        tokenizer = _read_folder(locate(given, weights=False))
    if tokenizer is None:
        raise ExportError(f"{given} has no {TOKENIZER_FILE}; name a folder or hub id that has one")
    if tokenizer.size > config.vocab_size:
        raise ExportError(
            f"the tokenizer {given} has {tokenizer.size} tokens and the model only "
            f"{config.vocab_size}; name the tokenizer that the model was trained with"
        )
    return tokenizer


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _read_folder(folder: Path) -> Tokenizer | None:
    if (folder / TOKENIZER_FILE).is_file():
        return _with_settings(_read_file(folder / TOKENIZER_FILE), folder)
    if any((folder / name).is_file() for name in _OLDER_FORMATS):
        return _with_settings(_convert_older_format(folder), folder)
    return None


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ExportError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def _read_file(path: Path) -> tokenizers.Tokenizer:
    text = _read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing more specific
        raise ExportError(
            f"{path} is not a tokenizer ({first_line(error)}); download it again"
        ) from error
    if not backend.get_vocab_size():
        raise ExportError(f"{path} has an empty vocabulary; download it again")
    return backend


def _convert_older_format(folder: Path) -> tokenizers.Tokenizer:
    try:
        with quiet():
            from transformers import AutoTokenizer

            converted: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        return tokenizers.Tokenizer.from_str(converted.backend_tokenizer.to_str())
    except Exception as error:  # tokenizers and sentencepiece raise nothing more specific
        raise ExportError(
            f"{folder} has no {TOKENIZER_FILE}, and converting its older tokenizer files failed "
            f"({first_line(error)}); pip install transformers sentencepiece, or pass --tokenizer"
        ) from error


def _with_settings(backend: tokenizers.Tokenizer, folder: Path) -> Tokenizer:
    settings = read_optional_json(folder / "tokenizer_config.json")
    # Left over from training, these would silently cut or pad prompts.
    backend.no_truncation()
    backend.no_padding()
    older = read_optional_json(folder / "added_tokens.json")
    listed = {str(index): {"content": text} for text, index in older.items()}
    _add_listed_tokens(backend, settings.get("added_tokens_decoder") or listed)
    special_tokens = {}
    for source in (read_optional_json(folder / "special_tokens_map.json"), settings):
        for name, token in source.items():
            text = token.get("content") if isinstance(token, dict) else token
            if name.endswith("_token") and isinstance(text, str):
                special_tokens[name] = text
    # Tokenizer classes have defaults that they do not save, but the model beside them has the ids.
    config = read_optional_json(folder / "config.json")
    for name in ("bos_token", "eos_token"):
        index = config.get(f"{name}_id")
        token = backend.get_added_tokens_decoder().get(index) if isinstance(index, int) else None
        if token is not None and name not in settings:
            special_tokens.setdefault(name, token.content)
    return Tokenizer(backend, _chat_template(folder, settings), special_tokens)


def _add_listed_tokens(backend: tokenizers.Tokenizer, listed: object) -> None:
    """Fine-tuning may add tokens beside tokenizer.json alone, listed by consecutive ids."""
    if not isinstance(listed, dict):
        return
    while isinstance(token := listed.get(str(backend.get_vocab_size())), dict):
        names = ("single_word", "lstrip", "rstrip", "normalized", "special")
        flags = {name: bool(token[name]) for name in names if name in token}
        before = backend.get_vocab_size()
        backend.add_tokens([tokenizers.AddedToken(str(token.get("content", "")), **flags)])
        if backend.get_vocab_size() == before:
            return


def _chat_template(folder: Path, settings: Mapping[str, Any]) -> str | None:
    if (folder / "chat_template.jinja").is_file():
        return _read_text(folder / "chat_template.jinja")
    template = (read_optional_json(folder / "chat_template.json") or settings).get("chat_template")
    if isinstance(template, list):
        named = (entry for entry in template if isinstance(entry, dict))
        template = next((e.get("template") for e in named if e.get("name") == "default"), None)
    return template if isinstance(template, str) else None
