"""Tokenizing texts and pairs of texts for an encoder."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import tokenizers

from ssmrt.runtime.errors import InputError, ModelError, printable
from ssmrt.runtime.format.task import TextInput
from ssmrt.runtime.tasks.batches import Item

Text = str | tuple[str, str] | Sequence[int]
"""A text, a pair of them, or token ids with any special tokens."""

_CHARACTERS_PER_TOKEN = 16  # several times what prose has
_TEXTS_AT_ONCE = 64  # the library keeps much more of each text than its ids


class TextEncoder:
    """Safe across threads."""

    def __init__(self, spec: TextInput, tokenizer: str | None, *, with_spans: bool) -> None:
        """`with_spans` keeps the characters that each token stands for."""
        self._spec, self._source, self._with_spans = spec, tokenizer, with_spans
        # The library holds its limit as a setting, so each limit has a copy of the tokenizer.
        self._cutting_at = functools.lru_cache(4)(self._load)
        self._vocabulary = spec.vocabulary or 1 << 31
        self._added = [0, 0]
        """The special tokens of a text, and of a pair."""
        self.has_tokenizer = tokenizer is not None
        if tokenizer is not None:
            backend = self._cutting_at(spec.max_tokens + (not spec.truncate))
            self._added = [backend.num_special_tokens_to_add(is_pair) for is_pair in (False, True)]
            self._vocabulary = spec.vocabulary or max(backend.get_vocab().values(), default=0) + 1

    def encode(
        self, texts: Sequence[object], truncate: int | None = None, prompt_name: str | None = None
    ) -> list[Item]:
        """`truncate` cuts each to that many tokens, or with -1 to the model's limit."""
        most = self._spec.max_tokens
        if truncate is None:
            limit = most if self._spec.truncate else most + 1  # one more shows that it is too long
        elif truncate == -1 or 1 <= truncate <= most:
            limit = most if truncate == -1 else truncate
        else:
            raise InputError(f"texts can be cut to between 1 and {most} tokens, not {truncate}")
        if all(map(_is_text, texts)):
            prompt, items = self._prompt(prompt_name), []
            for start in range(0, len(texts), _TEXTS_AT_ONCE):
                items += self._tokenize(texts[start : start + _TEXTS_AT_ONCE], limit, prompt)
        elif prompt_name is not None:
            raise InputError("a prompt goes before text, not before token ids")
        else:
            items = [self._from_ids(ids, truncate and limit) for ids in texts]
        for index, item in enumerate(items):
            self._check(item, f"input {index}" if len(items) > 1 else "the input")
        return items

    def decode(self, token_ids: Sequence[int]) -> str | None:
        """The text that encodes to exactly these ids, if there is one."""
        if self._source is None or not all(0 <= token < self._vocabulary for token in token_ids):
            return None
        backend = self._cutting_at(None)
        text: str = backend.decode(list(token_ids))
        return text if backend.encode(text).ids == list(token_ids) else None

    @property
    def adds_special_tokens(self) -> bool:
        return self._added[0] > 0

    def _load(self, limit: int | None) -> tokenizers.Tokenizer:
        if self._source is None:
            raise InputError(
                "text needs a tokenizer and this model has none; export it again with "
                "--tokenizer, or give token ids"
            )
        try:
            backend = tokenizers.Tokenizer.from_str(self._source)
        except Exception as error:  # noqa: BLE001 (the library raises plain Exception)
            reason = printable(str(error))
            raise ModelError(f"the model's tokenizer cannot be read ({reason})") from None
        backend.encode_special_tokens = self._spec.split_special_tokens
        backend.no_padding()
        backend.no_truncation()
        if limit is not None:
            backend.enable_truncation(limit, direction=self._spec.truncation_side)
        return backend

    def _prompt(self, name: str | None) -> str:
        prompts, name = self._spec.prompts, name or self._spec.default_prompt
        if name is not None and name not in prompts:
            known = ", ".join(prompts) or "none"
            raise InputError(f"the model has no prompt named {name!r:.80}; it has {known}")
        return "" if name is None else prompts[name]

    def _tokenize(self, texts: Sequence[object], limit: int, prompt: str) -> list[Item]:
        is_pair = any(isinstance(text, tuple) for text in texts)
        if limit <= self._added[is_pair]:
            raise InputError(f"a limit of {limit} tokens leaves no room beside the special tokens")
        backend, kept = self._cutting_at(limit), list[str | tuple[str, ...]]()
        try:
            for text in texts:
                first, *rest = text if isinstance(text, tuple) else (text,)
                if rest:
                    kept.append(self._shortened_pair(prompt + first, rest[0], limit))
                else:
                    kept.append(self._shortened(prompt + first, limit))
            encode = backend.encode_batch if self._with_spans else backend.encode_batch_fast
            encodings = encode(kept)
        except UnicodeEncodeError as error:
            raise InputError(
                f"a text is not valid Unicode at character {error.start}; send UTF-8"
            ) from None
        except Exception as error:  # noqa: BLE001 (the library raises plain Exception)
            raise InputError(
                f"the model's tokenizer cannot encode this text ({printable(str(error))})"
            ) from None
        items = []
        for encoding in encodings:
            spans = None
            if self._with_spans:
                marks = zip(encoding.offsets, encoding.special_tokens_mask, strict=True)
                spans = [None if is_special else span for span, is_special in marks]
            ids, types = (np.array(each, np.int64) for each in (encoding.ids, encoding.type_ids))
            items.append(Item(ids, types, spans))
        return items

    def _count(self, text: str) -> int:
        return len(self._cutting_at(None).encode_batch_fast([text])[0])

    def _shortened(self, text: str, limit: int) -> str:
        text.encode()
        if self._spec.truncation_side == "right":
            return enough_of(text, limit, self._count)
        return text if self._with_spans else enough_of(text, limit, self._count, from_end=True)

    def _shortened_pair(self, first: str, second: str, limit: int) -> tuple[str, str]:
        """The text with more tokens must still have more, as truncation gives it any odd place."""
        parts = self._shortened(first, limit), self._shortened(second, limit)
        if parts == (first, second):
            return parts
        enough = self._count(min(first, second, key=len))
        if enough < limit // 2:  # that text is kept whole
            return parts
        counts = [self._count(self._shortened(text, enough)) for text in (first, second)]
        if counts[0] > counts[1]:
            return self._shortened(first, max(limit, self._count(parts[1]))), parts[1]
        return parts[0], self._shortened(second, max(limit, self._count(parts[0])))

    def _from_ids(self, given: object, limit: int | None) -> Item:
        try:
            ids = np.asarray(given)
        except (ValueError, TypeError):
            ids = np.asarray(None)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise InputError("the inputs must all be texts or pairs of texts, or all be token ids")
        ids = ids[:limit].astype(np.int64)
        return Item(ids, np.zeros_like(ids))

    def _check(self, item: Item, name: str) -> None:
        ids, most = item.values, self._spec.max_tokens
        if not len(ids):
            raise InputError(f"{name} is empty; give at least one token")
        if len(ids) > most:
            raise InputError(
                f"{name} is over the model's limit of {most} tokens; shorten it, or ask for "
                "truncation"
            )
        if ids.min() < 0 or ids.max() >= self._vocabulary:
            raise InputError(
                f"{name} has a token id outside the vocabulary (0 to {self._vocabulary - 1})"
            )


def enough_of(text: str, limit: int, count: Callable[[str], int], *, from_end: bool = False) -> str:
    """A part with well over `limit` tokens, as a megabyte takes a second and 200 MB to tokenize.

    The cut can change only the tokens near it, and those are far past the limit.
    """
    size = _CHARACTERS_PER_TOKEN * limit
    while size < len(text):
        if count(part := text[-size:] if from_end else text[:size]) > 2 * limit + 64:
            return part
        size *= 4
    return text


def _is_text(value: object) -> bool:
    parts = value if isinstance(value, tuple) and len(value) == 2 else (value,)
    return all(isinstance(part, str) for part in parts)
