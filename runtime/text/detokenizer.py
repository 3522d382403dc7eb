"""Incremental detokenizers: each takes a reply's tokens one by one and gives whole characters."""

import codecs
import re
from collections.abc import Sequence
from typing import Protocol

import tokenizers
from tokenizers.decoders import DecodeStream

# DecodeStream decodes all undecided tokens again at each step, which takes 0.15 us a token. Only a
# reply that never completes a character comes near this many, and it must not slow down the batch.
_MAX_UNDECIDED = 256

# What transformers' clean_up_tokenization_spaces joins to the word before, in its order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
# No entry of _SPACED reaches across three characters without a space.
_SETTLED = re.compile(r".*[^ ]{3}", re.DOTALL)


class Detokenizer(Protocol):
    def step(self, token_id: int) -> str:
        """The text that this token completes, which may be empty."""

    def flush(self) -> str:
        """The text of the tokens that are still undecided, with U+FFFD for a broken character."""


class ByteDetokenizer:
    """For a vocabulary in which a token is a byte of UTF-8."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def step(self, token_id: int) -> str:
        return self._decoder.decode(bytes([token_id])) if token_id < 256 else ""

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)


class StreamDetokenizer:
    """The tokenizers library's `DecodeStream`, which by itself can be neither ended nor bounded.

    Decoders treat a text's first token specially, for example by dropping its leading space. So
    text that continues other text is decoded after `lead_in`, which is any ordinary token.
    """

    def __init__(
        self, backend: tokenizers.Tokenizer, lead_in: Sequence[int], *, starts_text: bool
    ) -> None:
        self._backend = backend
        self._lead_in = list(lead_in)
        self._context = [] if starts_text else self._lead_in
        self._stream = DecodeStream(self._context)
        self._undecided: list[int] = []

    def step(self, token_id: int) -> str:
        self._undecided.append(token_id)
        try:
            text: str | None = self._stream.step(self._backend, token_id)
        except Exception:  # noqa: BLE001 (the library raises plain Exception)
            # With byte fallback, a stray byte spoils the bytes before it, which were already sent.
            return self.flush()
        if text is None:
            return self.flush() if len(self._undecided) >= _MAX_UNDECIDED else ""
        self._context, self._undecided = self._lead_in, []
        return text

    def flush(self) -> str:
        text = decode_after(self._backend, self._context, self._undecided)
        self._context, self._undecided = self._lead_in, []
        self._stream = DecodeStream(self._context)
        return text


class CleaningDetokenizer:
    """Applies `clean_up_spaces` to another detokenizer's text."""

    def __init__(self, inner: Detokenizer) -> None:
        self._inner = inner
        self._held = ""

    def step(self, token_id: int) -> str:
        text = self._held + self._inner.step(token_id)
        settled = _SETTLED.match(text, max(len(self._held) - 2, 0))
        end = settled.end() if settled else 0
        self._held = text[end:]
        return clean_up_spaces(text[:end])

    def flush(self) -> str:
        text, self._held = self._held + self._inner.flush(), ""
        return clean_up_spaces(text)


def decode_after(backend: tokenizers.Tokenizer, context: list[int], token_ids: list[int]) -> str:
    """The text that `token_ids` add to that of `context`, special tokens included."""
    whole: str = backend.decode(context + token_ids, skip_special_tokens=False)
    return whole.removeprefix(backend.decode(context, skip_special_tokens=False))


def clean_up_spaces(text: str) -> str:
    """Removes the space before punctuation and English contractions."""
    for spaced in _SPACED:
        text = text.replace(spaced, spaced.strip())
    return text
