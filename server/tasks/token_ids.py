"""Whose token ids a request for embeddings holds.

In OpenAI's API they are those of its cl100k_base encoding, which LangChain sends by default. In
vLLM's they are the model's own. Taking one for the other would give a vector of nonsense and no
error. So ids count as a tokenizer's only if it encodes their text to the same ids, and a request
that passes this test for both, or for neither, is refused.
"""

import asyncio
import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import tiktoken

from ssmrt.server.http.errors import HttpError

OPENAI_ENCODING = "cl100k_base"

_LOADING_SECONDS = 20
_loader = ThreadPoolExecutor(1, "ssmrt-tiktoken")
_Ids = Sequence[Sequence[int]]


class OwnTokenizer(Protocol):
    def decode(self, token_ids: Sequence[int]) -> str | None:
        """The text that encodes to exactly these ids, if there is one."""

    @property
    def has_tokenizer(self) -> bool: ...

    @property
    def adds_special_tokens(self) -> bool: ...


async def load_encoding() -> tiktoken.Encoding | None:
    """tiktoken downloads the vocabulary once, with no time limit of its own, and caches it."""
    loading = _loader.submit(tiktoken.get_encoding, OPENAI_ENCODING)
    try:
        return await asyncio.wait_for(asyncio.wrap_future(loading), _LOADING_SECONDS)
    except (OSError, ValueError):
        return None


def resolve(
    inputs: _Ids, own: OwnTokenizer, encoding: tiktoken.Encoding | None, *, stated: bool
) -> _Ids | list[str]:
    """The ids if they are the model's, and otherwise the texts that they stand for.

    `stated` is the client's word that they are OpenAI's.
    """
    own_texts = [None if stated else own.decode(ids) for ids in inputs]
    is_own = None not in own_texts or not (stated or own.has_tokenizer)
    if encoding is None:
        if is_own and own.adds_special_tokens:  # no text begins and ends with those by chance
            return inputs
        raise _refusal(f"the server cannot load {OPENAI_ENCODING} to read token ids")
    texts = _decode(encoding, inputs)
    if texts is not None and (stated or _wrote(encoding, inputs)):
        if is_own and texts != own_texts:
            raise _refusal(f"the token ids could be the model's or those of {OPENAI_ENCODING}")
        return texts
    if not is_own:
        raise _refusal(f"the token ids are neither the model's nor those of {OPENAI_ENCODING}")
    return inputs


def _refusal(cause: str) -> HttpError:
    message = (
        f"{cause}; send text (in LangChain, check_embedding_ctx_length=False), or set the field "
        f"tokenizer to 'model' or '{OPENAI_ENCODING}'"
    )
    return HttpError(400, message, param="input")


def _decode(encoding: tiktoken.Encoding, inputs: _Ids) -> list[str] | None:
    try:
        return [encoding.decode(ids) for ids in inputs]
    except (KeyError, OverflowError):
        return None


def _wrote(encoding: tiktoken.Encoding, inputs: _Ids) -> bool:
    """A client may cut a long text into inputs of one length, even in the middle of a character."""

    def is_whole(ids: Sequence[int]) -> bool:
        return encoding.encode(encoding.decode(ids), allowed_special="all") == list(ids)

    longest, start = max(map(len, inputs)), 0
    for end, ids in enumerate(inputs, start=1):
        if len(ids) < longest or end == len(inputs):
            parts, start = inputs[start:end], end
            if not (all(map(is_whole, parts)) or is_whole([*itertools.chain(*parts)])):
                return False
    return True
