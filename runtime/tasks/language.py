"""Embeddings from a language model: the head's input at the last token, at unit length."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from ssmrt.runtime.errors import InferenceError, InputError
from ssmrt.runtime.generator import Generator
from ssmrt.runtime.tasks.results import Floats, unit_length
from ssmrt.runtime.tasks.text import Text, enough_of
from ssmrt.runtime.types.prompts import Prompt

MAX_TOKENS = 8192  # OpenAI's limit. The engine returns a row for every token.
CONCURRENT_TEXTS = 16  # the engine packs those that wait into one step


class LanguageEmbedder:
    """Safe across threads."""

    def __init__(self, generator: Generator) -> None:
        self._generator = generator
        self.has_tokenizer = generator.tokenizer is not None
        self.max_tokens = min(generator.metadata.context_limit or MAX_TOKENS, MAX_TOKENS)

    def encode(
        self, texts: Sequence[Text], truncate: int | None = None, prompt_name: str | None = None
    ) -> list[list[int]]:
        """`truncate` cuts each to that many tokens, or with -1 to the limit."""
        most = self.max_tokens
        if prompt_name is not None:
            raise InputError("a language model has no named prompts; put yours before the text")
        if truncate not in (None, -1) and not 1 <= (truncate or 0) <= most:
            raise InputError(f"texts can be cut to between 1 and {most} tokens, not {truncate}")
        limit = most if truncate == -1 else truncate
        encode, encoded = self._generator.encode, []
        for index, text in enumerate(texts):
            if isinstance(text, str):
                text = enough_of(text, most, lambda part: len(encode(part)))
            encoded.append(ids := encode(cast(Prompt, text))[:limit])
            if not ids:
                raise InputError(f"input {index} is empty; give at least one token")
            if len(ids) > most:
                raise InputError(
                    f"input {index} is over the limit of {most} tokens; shorten it, or ask for "
                    "truncation"
                )
        return encoded

    def decode(self, token_ids: Sequence[int]) -> str | None:
        """The text that encodes to exactly these ids, if there is one."""
        if (tokenizer := self._generator.tokenizer) is None:
            return None
        text = tokenizer.decode(token_ids)
        return text if tokenizer.encode(text) == list(token_ids) else None

    @property
    def adds_special_tokens(self) -> bool:
        tokenizer = self._generator.tokenizer
        return tokenizer is not None and bool(tokenizer.encode(""))

    def embed(self, token_ids: Sequence[int]) -> Floats:
        """Waits for the engine."""
        last = self._generator.hidden_states(token_ids)[-1]
        if not np.isfinite(last).all():
            raise InferenceError(
                "the model's hidden state is not finite; if it is an fp16 export, try bf16 or fp32"
            )
        return unit_length(last)
