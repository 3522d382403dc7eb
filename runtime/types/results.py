"""What generation returns: whole results, and the chunks of a stream."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from ssmrt.runtime.types.state import State

FinishReason = Literal["stop", "length", "cancelled"]
"""An end token, a stop string or a complete JSON value; a token limit; `Request.cancel`."""


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability under the model, before any bias, penalty or temperature."""

    token_id: int
    token: bytes
    """May be part of a character. Empty when the model has no tokenizer."""
    logprob: float
    top: tuple["Logprob", ...] = ()
    """The likeliest tokens at this position, best first."""


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts for one request."""

    prompt_tokens: int
    completion_tokens: int
    """Summed over the request's replies."""
    cached_tokens: int = 0
    """The prompt tokens that were skipped, thanks to the prefix cache or a given state."""


@dataclass(frozen=True, slots=True)
class Chunk:
    """The next part of one reply. Its text is valid Unicode and may be empty."""

    index: int = 0
    """Which of the request's `n` replies this belongs to."""
    text: str = ""
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[Logprob, ...] = ()
    """One for each of `token_ids`, when asked for."""
    prompt_logprobs: tuple[Logprob, ...] = ()
    """On each reply's first chunk, when asked for: one for every prompt token but the first."""
    finish_reason: FinishReason | None = None
    """Set on each reply's last chunk."""
    state: State | None = None
    """On each reply's last chunk, with `keep_state`."""
    usage: Usage | None = None
    """Set on the request's last chunk."""


@dataclass(frozen=True)
class Reply:
    """One completion of a prompt."""

    text: str
    token_ids: list[int]
    """Every token sampled, including an end token or those of a stop string."""
    finish_reason: FinishReason
    logprobs: tuple[Logprob, ...] = ()
    state: State | None = None


@dataclass(frozen=True)
class Result:
    """A finished request. `text`, `token_ids` and the like are those of its first reply."""

    replies: tuple[Reply, ...]
    usage: Usage
    prompt_logprobs: tuple[Logprob, ...] = ()

    @property
    def text(self) -> str:
        return self.replies[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.replies[0].token_ids

    @property
    def finish_reason(self) -> FinishReason:
        return self.replies[0].finish_reason

    @property
    def logprobs(self) -> tuple[Logprob, ...]:
        return self.replies[0].logprobs

    @property
    def state(self) -> State | None:
        return self.replies[0].state

    @classmethod
    def from_chunks(cls, chunks: Iterable[Chunk], n: int = 1) -> "Result":
        """Joins a stream. A reply that has no last chunk counts as cancelled."""
        by_reply: list[list[Chunk]] = [[] for _ in range(n)]
        usage: Usage | None = None
        prompt_logprobs: tuple[Logprob, ...] = ()
        for chunk in chunks:
            by_reply[chunk.index].append(chunk)
            usage = chunk.usage or usage
            prompt_logprobs = chunk.prompt_logprobs or prompt_logprobs
        replies = tuple(_join(own or [Chunk()]) for own in by_reply)
        sampled = sum(len(reply.token_ids) for reply in replies)
        return cls(replies, usage or Usage(0, sampled), prompt_logprobs)


def _join(chunks: list[Chunk]) -> Reply:
    return Reply(
        text="".join(chunk.text for chunk in chunks),
        token_ids=[token for chunk in chunks for token in chunk.token_ids],
        finish_reason=chunks[-1].finish_reason or "cancelled",
        logprobs=tuple(logprob for chunk in chunks for logprob in chunk.logprobs),
        state=chunks[-1].state,
    )
