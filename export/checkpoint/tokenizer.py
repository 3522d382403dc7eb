"""The tokenizer that travels with an export, with its chat templates and special tokens.

transformers reads the files, since what tokenizer_config.json means depends on the tokenizer's
class. Its result is stored as one tokenizer.json, which the runtime reads without transformers.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tokenizers

from ssmrt.export.checkpoint.probe_text import PASSAGES
from ssmrt.export.errors import ExportError, first_line
from ssmrt.export.tracing.trace import quiet
from ssmrt.models import read_json
from ssmrt.models.checkpoint.location import Location, find_location
from ssmrt.runtime.format.metadata import TOKENIZER_FILE, TokenizerOptions
from ssmrt.runtime.text.tokenizer import ByteTokenizer, FileTokenizer, Tokenizer

_BYTE_VALUES = 256
_SETTINGS = "tokenizer_config.json"
_SIDE_FILES = (
    *(_SETTINGS, "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
# The files that can hold a vocabulary, best first, each with the class that reads it as it is.
_VOCABULARIES = {
    TOKENIZER_FILE: "TokenizersBackend",
    "tokenizer.model": "TokenizersBackend",
    "spiece.model": "T5Tokenizer",
    "sentencepiece.bpe.model": "XLMRobertaTokenizer",
    "vocab.json": "GPT2Tokenizer",
    "vocab.txt": "BertTokenizer",
}
_MERGES = "merges.txt"
_PLAIN_TEXT = "hello world, this is a test"


@dataclass(frozen=True)
class ExportedTokenizer:
    runtime: Tokenizer
    """What the runtime will make of the export."""
    reference: Any = None
    """transformers' tokenizer, which `runtime` must equal. None when a token is a byte."""
    options: TokenizerOptions = field(default_factory=TokenizerOptions)
    chat_templates: Mapping[str, str] = field(default_factory=dict)
    """By transformers' names, such as "default" and "tool_use"."""
    special_tokens: Mapping[str, str] = field(default_factory=dict)
    """By the names that chat templates use, such as "eos_token"."""
    end_token: int | None = None
    notes: tuple[str, ...] = ()

    @property
    def file(self) -> bytes | None:
        """The content of the exported tokenizer.json, if there is one."""
        return self.runtime.source.encode() if isinstance(self.runtime, FileTokenizer) else None


def own_tokenizer(locations: Sequence[Location], token_count: int) -> ExportedTokenizer | None:
    """That of the first location with a vocabulary, or else bytes if there are 256 tokens."""
    for index, location in enumerate(locations):
        if vocabulary := _fetch_vocabulary(location):
            # An adapter's folder may hold just a new chat template, or a tokenizer but no config.
            return _read(vocabulary, [each.folder for each in locations[: index + 1]], locations)
    described = any((location.folder / _SETTINGS).exists() for location in locations)
    is_bytes = token_count == _BYTE_VALUES and not described
    return ExportedTokenizer(ByteTokenizer()) if is_bytes else None


def named_tokenizer(name: str | os.PathLike[str], revision: str | None) -> ExportedTokenizer:
    """`name` is "bytes", a tokenizer's file, a folder or a hub id."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for an unknown user)
    if revision is not None and (name == "bytes" or path.is_file()):
        raise ExportError(f"the tokenizer {name} is no hub id, so it has no revision; omit it")
    if name == "bytes":
        return ExportedTokenizer(ByteTokenizer())
    if path.is_file():
        return _read(path, [path.parent], [])
    location = find_location(name, revision)
    if (vocabulary := _fetch_vocabulary(location)) is None:
        raise ExportError(f"{name} has no {TOKENIZER_FILE}; name a folder or hub id that has one")
    return _read(vocabulary, [location.folder], [location])


def _fetch_vocabulary(location: Location) -> Path | None:
    location.fetch([TOKENIZER_FILE, *_SIDE_FILES])
    if not (location.folder / TOKENIZER_FILE).is_file():
        location.fetch([*_VOCABULARIES, _MERGES])
    return next(filter(Path.is_file, (location.folder / name for name in _VOCABULARIES)), None)


def _read(
    vocabulary: Path, folders: Sequence[Path], models: Sequence[Location]
) -> ExportedTokenizer:
    """Side files come from the first of `folders` that has them, and config.json from `models`."""
    configs = (location.folder / "config.json" for location in models)
    config = next((read_json(path) for path in configs if path.is_file()), {})
    with tempfile.TemporaryDirectory() as scratch, quiet():
        folder = Path(scratch)
        own_class = _stage(vocabulary, folders, config, folder)
        settings = read_json(folder / _SETTINGS) if (folder / _SETTINGS).exists() else {}
        if settings.get("auto_map") and models:
            raise ExportError(
                f"auto_map in {_SETTINGS} names the tokenizer's own code, which ssmrt never runs; "
                f"if the file alone gives the same ids, pass --tokenizer {vocabulary}"
            )
        is_declared = bool(settings.get("tokenizer_class") or config.get("tokenizer_class"))
        reference, notes = _load(folder, vocabulary, own_class, is_declared=is_declared)

    backend = reference.backend_tokenizer
    # Left over from training, these would cut or pad prompts, or split them at random.
    backend.no_truncation()
    backend.no_padding()
    is_bpe = isinstance(backend.model, tokenizers.models.BPE)
    if is_bpe:
        backend.model.dropout = None
    # transformers cleans up after BPE only when that is asked for twice.
    insists = settings.get(
        "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
    )
    options = TokenizerOptions(
        split_special_tokens=bool(reference.split_special_tokens),
        clean_up_spaces=bool(reference.clean_up_tokenization_spaces and (insists or not is_bpe)),
    )
    special = reference.special_tokens_map
    return ExportedTokenizer(
        FileTokenizer(backend.to_str(), options),
        reference,
        options,
        _chat_templates(reference, vocabulary.parent),
        {name: token for name, token in special.items() if isinstance(token, str)},
        reference.eos_token_id,
        (*notes, *_overruled_settings(settings, reference)),
    )


def _stage(vocabulary: Path, folders: Sequence[Path], config: Mapping[str, Any], to: Path) -> str:
    """Copies the files as the plain UTF-8 that transformers needs. Returns the vocabulary's class.

    Nothing else is copied, so transformers finds no code and no hub id to follow.
    """
    name = vocabulary.name
    if name not in _VOCABULARIES:
        name = "tokenizer.model" if vocabulary.suffix == ".model" else TOKENIZER_FILE
    files = {
        str(path.relative_to(folder)): path
        for folder in reversed(folders)
        for pattern in (*_SIDE_FILES, _MERGES)
        for path in folder.glob(pattern)
    }
    for target, path in (files | {name: vocabulary}).items():
        (to / target).parent.mkdir(exist_ok=True)
        if target.endswith(".model"):
            shutil.copyfile(path, to / target)
        elif target.endswith(".json"):
            (to / target).write_text(json.dumps(read_json(path)), encoding="utf-8")
        else:
            (to / target).write_text(_read_text(path), encoding="utf-8")
    keys = ("model_type", "tokenizer_class", "transformers_version")
    (to / "config.json").write_text(json.dumps({key: config[key] for key in keys if key in config}))
    return _VOCABULARIES[name]


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ExportError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def _load(
    folder: Path, vocabulary: Path, own_class: str, *, is_declared: bool
) -> tuple[Any, list[str]]:
    """AutoTokenizer's result, unless it garbles the vocabulary; and notes.

    AutoTokenizer rebuilds a tokenizer around the vocabulary by the rules of one class, which it
    guesses from the model's type if none is declared. A SentencePiece model beside a Mamba config
    becomes GPT-NeoX's byte-level BPE in this way, and loses every space.
    """
    automatic, _ = _load_as("AutoTokenizer", folder)
    works = _restores_text(automatic)
    if works and (is_declared or type(automatic).__name__ == own_class):
        return automatic, []
    literal, failure = _load_as(own_class, folder)
    rebuilt = f"AutoTokenizer rebuilds {vocabulary.name} as a {type(automatic).__name__}"
    if works:
        if not _restores_text(literal) or _probe_ids(literal) == _probe_ids(automatic):
            return automatic, []
        return automatic, [
            f"{rebuilt}, and so does this export, but the file's own rules give other ids; if "
            f"the model was trained with those, pass --tokenizer {vocabulary}"
        ]
    # A vocabulary that is not for English restores no sentence under any class.
    if automatic is not None and is_declared and not _restores_text(literal):
        return automatic, []
    if literal is None:
        raise ExportError(
            f"{vocabulary} is not a tokenizer that transformers can read ({failure}); download it "
            "again, or name another with --tokenizer"
        )
    if automatic is None or type(automatic) is type(literal):
        return literal, []
    return literal, [f"{rebuilt}, which garbles text, so the file was read by its own rules"]


def _load_as(class_name: str, folder: Path) -> tuple[Any, str]:
    """The tokenizer, or None and the reason."""
    try:
        import transformers
    except ImportError as error:
        raise ExportError(
            "exporting a tokenizer needs transformers; install ssmrt's [export] extra"
        ) from error
    try:
        loaded = getattr(transformers, class_name).from_pretrained(folder, trust_remote_code=False)
        has_tokens = loaded.backend_tokenizer.get_vocab_size(with_added_tokens=False)
    except Exception as error:  # noqa: BLE001 (tokenizers and sentencepiece raise plain Exception)
        return None, first_line(error)
    return (loaded, "") if has_tokens else (None, "its vocabulary is empty")


def _restores_text(tokenizer: Any) -> bool:
    """Whether a plain sentence comes back from its own ids."""
    if tokenizer is None:
        return False
    try:
        ids = tokenizer.encode(_PLAIN_TEXT, add_special_tokens=False)
    except Exception:  # noqa: BLE001 (a small vocabulary may have no token for unknown text)
        return False
    return bool(tokenizer.decode(ids, skip_special_tokens=True).strip() == _PLAIN_TEXT)


def _probe_ids(tokenizer: Any) -> object:
    return tokenizer.encode("".join(PASSAGES), add_special_tokens=False)


def _chat_templates(reference: Any, folder: Path) -> dict[str, str]:
    templates = reference.chat_template
    if templates is None and (folder / "chat_template.json").is_file():  # as processors save it
        templates = read_json(folder / "chat_template.json").get("chat_template")
    named = templates if isinstance(templates, dict) else {"default": templates}
    return {name: source for name, source in named.items() if isinstance(source, str)}


def _overruled_settings(settings: Mapping[str, Any], reference: Any) -> list[str]:
    """Beside a tokenizer.json, transformers 5 takes these two from that file alone."""
    added = reference.encode("")
    states = {"add_bos_token": reference.bos_token_id, "add_eos_token": reference.eos_token_id}
    return [
        f"{_SETTINGS} sets {key}, but {TOKENIZER_FILE} adds no such token, and as in transformers "
        "that file counts"
        for key, token in states.items()
        if settings.get(key) and token is not None and token not in added
    ]
