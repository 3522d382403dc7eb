"""Turning any form of prompt into checked token ids."""

import contextlib
from array import array

import numpy as np

from ssmrt.runtime.chat.dialect import Dialect
from ssmrt.runtime.chat.rendering import render
from ssmrt.runtime.errors import ContextLengthError, InputError
from ssmrt.runtime.format.metadata import LanguageMetadata
from ssmrt.runtime.text.chat import check_messages
from ssmrt.runtime.text.tokenizer import Tokenizer
from ssmrt.runtime.types.prompts import Chat, Prompt, TokenIds

_CHUNK_CHARACTERS = 1 << 15


class PromptEncoder:
    """One model's tokenizer, chat template and vocabulary."""

    def __init__(
        self, metadata: LanguageMetadata, tokenizer: Tokenizer | None, vocabulary: int
    ) -> None:
        self._metadata = metadata
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._dialects: dict[str, Dialect] = {}

    def require_tokenizer(self, purpose: str) -> Tokenizer:
        if self._tokenizer is None:
            raise InputError(
                f"{purpose} needs a tokenizer and this model has none; "
                "export it again with --tokenizer, or work in token ids"
            )
        return self._tokenizer

    def dialect_for(self, chat: Chat) -> Dialect:
        check_messages(chat.messages)
        source = self._metadata.chat_template
        if chat.tools is not None or any(message["role"] == "tool" for message in chat.messages):
            source = self._metadata.tool_chat_template or source
        if source is None:
            raise InputError("this model has no chat template; send a plain prompt instead")
        if source not in self._dialects:
            added = self.require_tokenizer("a chat").added_tokens
            self._dialects[source] = Dialect(source, self._metadata.special_tokens, added)
        return self._dialects[source]

    def encode(
        self, prompt: Prompt, *, is_start: bool = True, limit: int | None = None
    ) -> "array[int]":
        """`is_start` is False for text that follows other tokens.

        Text far over `limit` tokens is refused before all of it is tokenized. The caller checks
        the exact length.
        """
        if isinstance(prompt, Chat):
            # The template writes the special tokens itself.
            prompt, is_start = render(self.dialect_for(prompt), prompt), False
        if isinstance(prompt, str):
            tokenizer = self.require_tokenizer("a text prompt")
            if limit is not None and _is_far_over(prompt, limit, tokenizer):
                message = f"the prompt is far over the limit of {limit} tokens; shorten it"
                raise ContextLengthError(message, limit)
            prompt = tokenizer.encode(prompt, add_special_tokens=is_start)
        return self._checked(prompt)

    def _checked(self, token_ids: TokenIds) -> "array[int]":
        if type(token_ids) is list and token_ids and type(token_ids[0]) is int:
            with contextlib.suppress(TypeError, OverflowError):  # 5x as fast as np.asarray
                token_ids = array("I", token_ids)
        try:
            ids = np.asarray(token_ids)
        except (ValueError, TypeError):
            ids = np.asarray(None)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise InputError(
                "a prompt must be text, a Chat or a flat list of token ids "
                f"from 0 to {self._vocabulary - 1}"
            )
        for token in (ids.item(ids.argmin()), ids.item(ids.argmax())) if ids.size else ():
            if not 0 <= token < self._vocabulary:
                raise InputError(
                    f"token id {token} is outside the vocabulary (0 to {self._vocabulary - 1})"
                )
        return array("i", ids.astype(np.intc).tobytes())


def _is_far_over(text: str, limit: int, tokenizer: Tokenizer) -> bool:
    """Counts chunk by chunk, since tokenizing a megabyte at once takes a second and some 200 MB.

    Cutting the text adds a few tokens at most, which the factor of two more than covers.
    """
    count = 0
    for end in range(_CHUNK_CHARACTERS, len(text), _CHUNK_CHARACTERS):
        chunk = text[end - _CHUNK_CHARACTERS : end].encode(errors="replace").decode()
        count += len(tokenizer.encode(chunk, add_special_tokens=False))
        if count > 2 * limit:
            return True
    return False
