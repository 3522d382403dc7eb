"""The tokenizer for genai, whose own implementation reads only a part of tokenizer.json."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tokenizers

from ssmrt.export.checkpoint.tokenizer import ExportedTokenizer
from ssmrt.export.errors import ExportError
from ssmrt.export.genai.probe_text import probe_texts
from ssmrt.export.genai.process import Difference, GenaiError, ask_tokenizer
from ssmrt.export.genai.tokenizer_rewrites import REWRITES, Description, byte_tokenizer
from ssmrt.runtime import InputError
from ssmrt.runtime.format.metadata import TOKENIZER_FILE
from ssmrt.runtime.text.reply_text import ReplyText
from ssmrt.runtime.text.tokenizer import Tokenizer

SETTINGS_FILE = "tokenizer_config.json"
_WHOLE_TEXTS = 3  # how many of the probes are also encoded with their special tokens
_FORMS = ("NFC", "NFD", "NFKC", "NFKD")


@dataclass(frozen=True)
class GenaiTokenizer:
    files: Mapping[str, bytes]
    checked: int
    """The number of texts on which it was compared."""
    problem: str | None
    """The first difference that remains, and what a user can do about it."""


def genai_tokenizer(exported: ExportedTokenizer) -> GenaiTokenizer:
    """Rewrites the tokenizer wherever that brings genai's ids closer to those of `tokenizers`."""
    ours = exported.runtime
    description = json.loads(exported.file or byte_tokenizer())
    settings = _settings(exported, description)
    probes = _encoded(ours, [*probe_texts(ours.added_tokens), *_vocabulary_texts(ours)])

    def files_of(description: Description) -> dict[str, bytes]:
        # The settings say which tokens open and close a text. genai would guess more from this.
        stored = description | {"post_processor": None}
        return {TOKENIZER_FILE: _to_json(stored), SETTINGS_FILE: _to_json(settings)}

    try:
        differences = _compare_ids(files_of(description), ours, probes)
        for rewrite in REWRITES:
            if differences and (rewritten := rewrite(description)) != description:
                remaining = _compare_ids(files_of(rewritten), ours, probes)
                if len(remaining) < len(differences):
                    description, differences = rewritten, remaining
        files = files_of(description)
        problem = _problem(differences, _compare_text(files, ours, probes), description)
    except GenaiError as error:
        raise ExportError(
            f"onnxruntime-genai cannot use the model's tokenizer ({error}), so nothing was "
            "written; export the model without --format genai"
        ) from error
    return GenaiTokenizer(files, len(probes), problem)


def _settings(exported: ExportedTokenizer, description: Description) -> dict[str, object]:
    """genai keeps rules of its own for some classes, so this names one for which it has none."""
    ours = exported.runtime
    is_unigram = description["model"]["type"] == "Unigram"
    names = ("bos_token", "eos_token", "unk_token")
    tokens = {name: token for name, token in exported.special_tokens.items() if name in names}
    around = ours.encode("")
    start, end = (ours.added_tokens.get(tokens.get(name, "")) for name in names[:2])
    has_start = around[:1] == [start]
    return {
        "tokenizer_class": "SentencePieceBackend" if is_unigram else "PreTrainedTokenizerFast",
        "add_bos_token": has_start,
        "add_eos_token": around[has_start:] == [end],
        **tokens,
    }


def _vocabulary_texts(ours: Tokenizer) -> list[str]:
    """Each token alone. genai takes any word that is in the vocabulary whole, merges or not."""
    texts = (ours.token_bytes(token).decode(errors="replace") for token in range(ours.size))
    return [text for text in texts if text and not {"\0", "\ufffd"} & set(text)]


def _encoded(ours: Tokenizer, texts: Sequence[str]) -> dict[str, list[int]]:
    probes = {}
    for text in texts:
        try:
            probes[text] = ours.encode(text, add_special_tokens=False)
        except InputError:  # a small vocabulary may have no token for unknown text
            continue
    return probes


def _compare_ids(
    files: Mapping[str, bytes], ours: Tokenizer, probes: Mapping[str, list[int]]
) -> list[tuple[str, Difference]]:
    whole = list(probes)[:_WHOLE_TEXTS]
    expected = [*probes.items(), *((text, ours.encode(text)) for text in whole)]
    actual = ask_tokenizer("tokenize", files, texts=list(probes), whole_texts=whole)
    return [
        (text, Difference(f"{text!a:.200}", found, ids))
        for (text, ids), found in zip(expected, actual, strict=True)
        if found != ids
    ]


def _compare_text(
    files: Mapping[str, bytes], ours: Tokenizer, probes: Mapping[str, list[int]]
) -> Difference | None:
    """The first of the probes whose tokens genai streams as another text, after a prompt."""
    replies = [[t for t in ids if t not in ours.special_tokens] for ids in probes.values()]
    for ids, actual in zip(
        replies, ask_tokenizer("detokenize", files, replies=replies), strict=True
    ):
        reply = ReplyText(ours)
        if actual != (expected := "".join(map(reply.push, ids)) + reply.flush()):
            return Difference(f"the tokens of {expected!a:.200}", actual, expected)
    return None


def _problem(
    in_ids: Sequence[tuple[str, Difference]], in_text: Difference | None, description: Description
) -> str | None:
    form = (description.get("normalizer") or {}).get("type")
    normalize = getattr(tokenizers.normalizers, form)().normalize_str if form in _FORMS else str
    in_normal_text = (difference for text, difference in in_ids if normalize(text) == text)
    if difference := next(in_normal_text, in_text):
        return difference.describe("tokenizer")
    if in_ids:
        return (
            f"{in_ids[0][1].describe('tokenizer')}, since it skips Unicode normalisation. Text "
            f"that the application normalises to {form} gets the right ids"
        )
    return None


def _to_json(value: Mapping[str, Any]) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode()
