"""Keeping a reply inside a JSON schema, with llguidance."""

import json
from collections.abc import Mapping

import llguidance
import numpy as np
from numpy.typing import NDArray

from ssmrt.runtime.errors import InputError
from ssmrt.runtime.format.metadata import LanguageMetadata
from ssmrt.runtime.text.tokenizer import FileTokenizer, Tokenizer


class SchemaMatcher:
    """How far one reply has come through its schema."""

    def __init__(self, matcher: llguidance.LLMatcher, token_count: int) -> None:
        self._matcher = matcher
        self._token_count = token_count

    def copy(self) -> "SchemaMatcher":
        return SchemaMatcher(self._matcher.deep_copy(), self._token_count)

    def forbidden(self) -> NDArray[np.bool_]:
        """Which tokens cannot come next."""
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8, self._token_count)
        self._check()
        return np.logical_not(allowed)

    def accept(self, token: int) -> bool:
        """Takes the token that was drawn, and says whether the value is now complete."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = _reason(self._matcher)
            raise InputError(f"json_schema cannot be followed ({reason}); check that a value fits")


class SchemaCompiler:
    """One model's vocabulary, indexed for matching. Building it takes a moment."""

    def __init__(self, tokenizer: Tokenizer, metadata: LanguageMetadata) -> None:
        self._token_count = metadata.token_count
        size = max(metadata.token_count, getattr(tokenizer, "size", 0))
        ends = list(metadata.end_tokens) or [size]  # llguidance needs one, even if never drawn
        size = max(size, max(ends) + 1)
        source: str | llguidance.TokenizerWrapper
        if isinstance(tokenizer, FileTokenizer):
            source = tokenizer.source
        else:
            source = llguidance.TokenizerWrapper(_ByteVocabulary(tokenizer, size, ends))
        try:
            self._vocabulary = llguidance.LLTokenizer(source, n_vocab=size, eos_token=ends)
        except ValueError as error:
            raise InputError(
                f"this model's tokenizer cannot follow a JSON schema: {error!s:.200}"
            ) from None

    def compile(self, schema: Mapping[str, object]) -> SchemaMatcher:
        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(
                json.dumps(dict(schema), allow_nan=False),
                # Given free whitespace, a weak model writes nothing else.
                overrides={
                    "whitespace_flexible": False,
                    "item_separator": ", ?",
                    "key_separator": ": ?",
                },
            )
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"json_schema is not valid JSON: {error!s:.200}") from None
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise InputError(f"json_schema cannot be used: {_reason(matcher)}")
        compiled = SchemaMatcher(matcher, self._token_count)
        compiled.copy().forbidden()  # refuses a schema that allows no first token
        return compiled


class _ByteVocabulary:
    """The byte tokenizer, in the form that llguidance wraps."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, ends: list[int]) -> None:
        self.eos_token_id = ends[0]
        self.special_token_ids = [token for token in ends if token >= 256]
        self.tokens = [tokenizer.token_bytes(token) for token in range(size)]
        for token in self.special_token_ids:
            self.tokens[token] = f"<end {token}>".encode()

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def _reason(matcher: llguidance.LLMatcher) -> str:
    return matcher.get_error().partition("\n")[0][:300]
