"""Text to tokens, and each token back to its bytes."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path

import tokenizers

from ssmrt.runtime.errors import InputError, ModelError
from ssmrt.runtime.format.metadata import TOKENIZER_FILE, LanguageMetadata


class Tokenizer(ABC):
    """A model's tokenizer. Safe across threads."""

    adds_leading_space = False
    """Whether a text's first token carries a space that is not part of the text."""

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The tokens of `text`, after a beginning-of-text token if the model uses one."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"the text is not valid Unicode at character {error.start}; send UTF-8"
            ) from None
        return self._encode(text, add_special_tokens)

    def decode(self, token_ids: Iterable[int]) -> str:
        """The text that these tokens add to whatever precedes them, without special tokens."""
        return b"".join(map(self.text_bytes, token_ids)).decode(errors="replace")

    def text_bytes(self, token_id: int) -> bytes:
        """What the token adds to a reply: nothing, if it is a special token."""
        return self.token_bytes(token_id)

    @abstractmethod
    def token_bytes(self, token_id: int) -> bytes:
        """The token's own bytes, which may be part of a character. Empty for a padding row."""

    @abstractmethod
    def _encode(self, text: str, add_special_tokens: bool) -> list[int]: ...


class ByteTokenizer(Tokenizer):
    """A token is a byte of UTF-8."""

    def token_bytes(self, token_id: int) -> bytes:
        return bytes([token_id]) if 0 <= token_id < 256 else b""

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(text.encode())


class FileTokenizer(Tokenizer):
    """A tokenizer.json, as the tokenizers library writes it."""

    def __init__(self, path: Path) -> None:
        try:
            self.source = path.read_text(encoding="utf-8-sig")
            self._tokenizer = tokenizers.Tokenizer.from_str(self.source)
        except Exception as error:  # noqa: BLE001 (the library raises plain Exception)
            raise ModelError(
                f"{path} cannot be read ({error}); keep the exported folder whole"
            ) from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.size: int = max(self._tokenizer.get_vocab().values(), default=0) + 1
        added = self._tokenizer.get_added_tokens_decoder()
        self._special = {token_id for token_id, token in added.items() if token.special}
        self._bytes: dict[int, bytes] = {i: token.content.encode() for i, token in added.items()}
        self._decoder = self._tokenizer.decoder
        steps = json.dumps(json.loads(self.source).get("decoder"))
        self._is_byte_level = '"ByteLevel"' in steps
        self._has_byte_fallback = '"ByteFallback"' in steps
        self.adds_leading_space = not self._is_byte_level and self._join(["\u2581a"]) == "a"

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, this releases the GIL and skips character offsets.
        [encoding] = self._tokenizer.encode_batch_fast([text], False, add_special_tokens)
        return list(encoding.ids)

    def text_bytes(self, token_id: int) -> bytes:
        return b"" if token_id in self._special else self.token_bytes(token_id)

    def token_bytes(self, token_id: int) -> bytes:
        if not 0 <= token_id < self.size:
            return b""
        if (known := self._bytes.get(token_id)) is None:
            known = self._bytes[token_id] = self._spell(self._tokenizer.id_to_token(token_id) or "")
        return known

    def _spell(self, piece: str) -> bytes:
        if self._is_byte_level and all(character in _BYTE_OF for character in piece):
            return bytes(_BYTE_OF[character] for character in piece)
        if self._has_byte_fallback and re.fullmatch("<0x[0-9A-Fa-f]{2}>", piece):
            return bytes([int(piece[3:5], 16)])
        # Decoders treat a text's first token apart, so see what this one adds after another.
        return self._join(["a", piece]).removeprefix(self._join(["a"])).encode()

    def _join(self, pieces: list[str]) -> str:
        return " ".join(pieces) if self._decoder is None else str(self._decoder.decode(pieces))


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and the others from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(b): b for b in printable} | {chr(0x100 + i): b for i, b in enumerate(others)}


_BYTE_OF = _byte_level_alphabet()


def load_tokenizer(folder: Path, metadata: LanguageMetadata) -> Tokenizer | None:
    if metadata.tokenizer == "file":
        return FileTokenizer(folder / TOKENIZER_FILE)
    return ByteTokenizer() if metadata.tokenizer == "bytes" else None
