"""What generation returns: whole results, and the chunks of a stream."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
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
    reasoning_tokens: int = 0
    """The completion tokens that went into reasoning."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call of one of a chat's tools."""

    index: int
    """Its position among the reply's calls."""
    id: str
    name: str
    arguments: str
    """A JSON object as text. In a chunk, only the next piece of that text."""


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
    stop_string: str | None = None
    """On the last chunk of a reply that one of them ended."""
    reasoning: str = ""
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    """These three are the reply to a `Chat` in its parts. `text` is all of it, with the markup."""


@dataclass(frozen=True)
class Reply:
    """One completion of a prompt."""

    text: str
    token_ids: list[int]
    """Every token sampled, including an end token or those of a stop string."""
    finish_reason: FinishReason
    logprobs: tuple[Logprob, ...] = ()
    state: State | None = None
    stop_string: str | None = None
    reasoning: str = ""
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()

    @property
    def message(self) -> dict[str, object]:
        """The reply to a `Chat` as a message, to append to its history."""
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in self.tool_calls
        ]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {
            key: value for key, value in optional.items() if value
        }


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

    @property
    def reasoning(self) -> str:
        return self.replies[0].reasoning

    @property
    def content(self) -> str:
        return self.replies[0].content

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return self.replies[0].tool_calls

    @property
    def message(self) -> dict[str, object]:
        return self.replies[0].message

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
        replies = tuple(join_chunks(own or [Chunk()]) for own in by_reply)
        sampled = sum(len(reply.token_ids) for reply in replies)
        return cls(replies, usage or Usage(0, sampled), prompt_logprobs)


def join_chunks(chunks: list[Chunk]) -> Reply:
    """The chunks of one reply, of which there must be at least one."""
    calls: dict[int, list[ToolCall]] = {}
    for chunk in chunks:
        for piece in chunk.tool_calls:
            calls.setdefault(piece.index, []).append(piece)
    return Reply(
        text="".join(chunk.text for chunk in chunks),
        token_ids=[token for chunk in chunks for token in chunk.token_ids],
        finish_reason=chunks[-1].finish_reason or "cancelled",
        logprobs=tuple(logprob for chunk in chunks for logprob in chunk.logprobs),
        state=chunks[-1].state,
        stop_string=chunks[-1].stop_string,
        reasoning="".join(chunk.reasoning for chunk in chunks),
        content="".join(chunk.content for chunk in chunks),
        tool_calls=tuple(
            replace(pieces[0], arguments="".join(piece.arguments for piece in pieces))
            for pieces in calls.values()
        ),
    )
