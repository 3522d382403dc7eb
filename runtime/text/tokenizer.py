"""A model's tokenizer: text to token ids and back."""

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

import tokenizers

from ssmrt.runtime.errors import InputError, ModelError, printable
from ssmrt.runtime.format.contents import read_tokenizer
from ssmrt.runtime.format.metadata import TOKENIZER_FILE, TokenizerOptions
from ssmrt.runtime.format.model_file import ModelFile
from ssmrt.runtime.text.detokenizer import (
    ByteDetokenizer,
    CleaningDetokenizer,
    Detokenizer,
    StreamDetokenizer,
    clean_up_spaces,
    decode_after,
)

_FALLBACK_BYTE = re.compile("<0x([0-9A-Fa-f]{2})>")


class Tokenizer(ABC):
    """A model's tokenizer. Safe across threads."""

    size: int
    """One more than the highest token id."""
    special_tokens: Mapping[int, str]
    """The tokens that a reply's text leaves out, with their spellings."""
    added_tokens: Mapping[str, int]
    """The ids of the tokens that are matched whole, special or not, by their spellings."""

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The tokens of `text`, after a beginning-of-text token if the model uses one."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"the text is not valid Unicode at character {error.start}; send UTF-8"
            ) from None
        return self._encode(text, add_special_tokens)

    @abstractmethod
    def decode(self, token_ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        """The text of these tokens, as transformers decodes it. Padding ids add nothing."""

    @abstractmethod
    def detokenizer(self, *, starts_text: bool) -> Detokenizer:
        """Decodes one reply, which either starts a text or continues its prompt's."""

    @abstractmethod
    def token_bytes(self, token_id: int) -> bytes:
        """The token's own bytes, which may be part of a character. Empty for a padding id."""

    def text_bytes(self, token_id: int) -> bytes:
        """What the token adds to a reply: nothing, if it is a special token."""
        return b"" if token_id in self.special_tokens else self.token_bytes(token_id)

    @abstractmethod
    def _encode(self, text: str, add_special_tokens: bool) -> list[int]: ...


class ByteTokenizer(Tokenizer):
    """A token is a byte of UTF-8."""

    def __init__(self) -> None:
        self.size, self.special_tokens, self.added_tokens = 256, {}, {}

    def decode(self, token_ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        return b"".join(map(self.token_bytes, token_ids)).decode(errors="replace")

    def detokenizer(self, *, starts_text: bool) -> Detokenizer:
        return ByteDetokenizer()

    def token_bytes(self, token_id: int) -> bytes:
        return bytes([token_id]) if 0 <= token_id < self.size else b""

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(text.encode())


class FileTokenizer(Tokenizer):
    """The tokenizer that `source`, the text of a tokenizer.json, describes."""

    def __init__(self, source: str, options: TokenizerOptions | None = None) -> None:
        self.source = source
        self._options = options or TokenizerOptions()
        self._backend = tokenizers.Tokenizer.from_str(source)
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = self._options.split_special_tokens
        self.size = max(self._backend.get_vocab().values(), default=0) + 1
        added = self._backend.get_added_tokens_decoder()
        self.special_tokens = {i: token.content for i, token in added.items() if token.special}
        self.added_tokens = {token.content: i for i, token in added.items()}
        self._bytes: dict[int, bytes] = {i: token.content.encode() for i, token in added.items()}

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            # Unlike `encode`, this releases the GIL and skips character offsets.
            [encoding] = self._backend.encode_batch_fast([text], False, add_special_tokens)
        except Exception as error:  # noqa: BLE001 (the library raises plain Exception)
            raise InputError(
                f"the model's tokenizer cannot encode this text ({printable(str(error))})"
            ) from None
        return list(encoding.ids)

    def decode(self, token_ids: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        known = [token for token in token_ids if 0 <= token < self.size]
        text: str = self._backend.decode_batch([known], skip_special_tokens)[0]  # without the GIL
        return clean_up_spaces(text) if self._options.clean_up_spaces else text

    def detokenizer(self, *, starts_text: bool) -> Detokenizer:
        stream = StreamDetokenizer(self._backend, self._lead_in, starts_text=starts_text)
        return CleaningDetokenizer(stream) if self._options.clean_up_spaces else stream

    def token_bytes(self, token_id: int) -> bytes:
        if not 0 <= token_id < self.size:
            return b""
        if (known := self._bytes.get(token_id)) is None:
            known = self._bytes[token_id] = self._look_up_bytes(token_id)
        return known

    def _look_up_bytes(self, token_id: int) -> bytes:
        """The library decodes only to text, so part of a character is read from the vocabulary.

        llguidance has these bytes too, but it takes 0.3 s to index 50,000 tokens, refuses
        Metaspace and WordPiece decoders, and drops the byte 0xFF.
        """
        text = decode_after(self._backend, self._lead_in, [token_id])
        entry = self._backend.id_to_token(token_id) or ""
        if "\ufffd" not in text or "\ufffd" in entry:
            return text.encode()
        if fallback := _FALLBACK_BYTE.fullmatch(entry):
            return bytes.fromhex(fallback[1])
        return entry.translate(_BYTE_LEVEL_TO_LATIN_1).encode("latin-1", errors="replace")

    @functools.cached_property
    def _lead_in(self) -> list[int]:
        """A token of plain letters, after which others decode as in the middle of a text."""
        for token in range(self.size):
            entry = self._backend.id_to_token(token) or ""
            if token not in self.special_tokens and re.fullmatch("[\u2581\u0120]?[a-zA-Z]+", entry):
                return [token]
        return []


# Byte-level BPE writes a printable byte as its Latin-1 character, and the others from U+0100 on.
_BYTE_LEVEL_TO_LATIN_1 = dict(enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD], start=0x100))


def load_tokenizer(file: ModelFile) -> Tokenizer | None:
    metadata = file.language
    if metadata is None or metadata.tokenizer is None:
        return None
    if metadata.tokenizer == "bytes":
        return ByteTokenizer()
    source = read_tokenizer(file)
    try:
        return FileTokenizer(source.decode("utf-8-sig"), metadata.tokenizer_options)
    except Exception as error:  # noqa: BLE001 (the library raises plain Exception)
        raise ModelError(
            f"the {TOKENIZER_FILE} of {file.path} cannot be read ({error}); keep the exported "
            "folder whole"
        ) from None
