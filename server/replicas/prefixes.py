"""The prefixes of a request for text, by which the front finds the replica that has cached one.

The front has no tokenizer, so it hashes what the client sent: a chat up to the end of each
message, and a text up to each of a series of lengths. A wrong guess costs only a prefill.
"""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass

from pydantic import BaseModel

SHORTEST_PREFIX = 64  # bytes: about the 16 tokens below which the prefix cache keeps nothing

_CUT_GROWTH = 1.25
_MOST_PREFIXES = 64
# Clients move or rewrite these from one turn to the next, and none of them reaches the prompt.
_LABELS = ("cache_control", "id", "status", "type")


@dataclass(frozen=True)
class Prefix:
    key: bytes
    size: int
    """In bytes of the client's text."""


class Prompted(BaseModel):
    """The fields that make up the prompt, in any of the APIs."""

    model: object = None
    cache_salt: object = None
    prompt_cache_key: object = None
    state: object = None
    previous_response_id: str | None = None
    tools: object = None
    system: object = None
    instructions: object = None
    messages: object = None
    input: object = None
    prompt: object = None

    def prefixes(self, path: str, client: int) -> list[Prefix]:
        """From the shortest to the longest."""
        scope = [path, client, self.model, self.cache_salt, self.prompt_cache_key, self.state]
        scope.append(self.previous_response_id)
        digest, size, found = hashlib.blake2b(json.dumps(scope).encode(), digest_size=16), 0, []
        for part in self._parts():
            digest.update(part + b"\0")
            size += len(part)
            found.append(Prefix(digest.digest(), size))
        if self.previous_response_id is not None:
            return [response_prefix(self.previous_response_id, client), *found[-1:]]
        return found[-_MOST_PREFIXES:]

    def _parts(self) -> Iterator[bytes]:
        if opening := _text([self.tools, self.system, self.instructions]):
            yield opening
        asked = self.messages or self.input or self.prompt
        if isinstance(asked, dict):  # a remote Generator's Chat
            asked = asked.get("messages")
        if isinstance(self.input, str):
            asked = [{"role": "user", "content": self.input}]
        if isinstance(asked, list) and asked and isinstance(asked[0], dict):
            yield from map(_text, asked)
            return
        text = _text(asked) if isinstance(asked, str) else json.dumps(asked).encode()
        start, end = 0, SHORTEST_PREFIX
        while end <= len(text):
            yield text[start:end]
            start, end = end, int(end * _CUT_GROWTH)


def response_prefix(response_id: str, client: int) -> Prefix:
    """Stands for the conversation up to the end of a stored response, unseen by the front."""
    return Prefix(hashlib.blake2b(f"{client} {response_id}".encode(), digest_size=16).digest(), 0)


def _text(value: object) -> bytes:
    """The strings in a JSON value, so that content reads the same as a string and as parts."""
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value) if key not in _LABELS]
    if isinstance(value, list):
        return b"".join(map(_text, value))
    return value.encode() if isinstance(value, str) else b""
