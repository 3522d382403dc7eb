"""The engine's chunks as OpenAI's choices. A whole reply is written as one long chunk."""

import codecs
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ssmrt.runtime import Chunk, Logprob, ToolCall
from ssmrt.runtime.text.tokenizer import Tokenizer
from ssmrt.server.openai_api.responses import (
    AssistantMessage,
    CalledFunction,
    CallPart,
    ChatChoice,
    ChatDelta,
    ChatLogprobs,
    ChosenLogprob,
    FinishReason,
    TextChoice,
    TextLogprobs,
    TokenLogprob,
)


@dataclass(frozen=True)
class Echo:
    """A prompt, to be repeated before its completion."""

    text: str
    first_token: Logprob
    """Only its id and bytes count: nothing came before it to predict it."""


@dataclass
class _Position:
    """How many characters a choice's tokens have spelled so far."""

    characters: int
    decoder: codecs.IncrementalDecoder = field(
        default_factory=lambda: codecs.getincrementaldecoder("utf-8")("replace")
    )

    def advance(self, spelled: bytes) -> int:
        start = self.characters
        self.characters += len(self.decoder.decode(spelled))
        return start


class TextWriter:
    """Writes the choices of one completion. `offsets` and `echoes` have an entry per choice."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        offsets: Sequence[int],
        echoes: Sequence[Echo] | None,
        *,
        logprobs: bool,
        ids: bool,
    ) -> None:
        self._text_bytes = tokenizer.text_bytes if tokenizer else lambda _: b""
        self._offsets, self._echoes, self._logprobs, self._ids = offsets, echoes, logprobs, ids
        self._positions: dict[int, _Position] = {}

    def choice(self, chunk: Chunk) -> TextChoice:
        first = chunk.index not in self._positions
        echo = self._echoes[chunk.index] if first and self._echoes else None
        if first:
            self._positions[chunk.index] = _Position(self._offsets[chunk.index])
        return TextChoice(
            index=chunk.index,
            text=echo.text + chunk.text if echo else chunk.text,
            logprobs=self._text_logprobs(chunk, echo) if self._logprobs else None,
            finish_reason=_finish_reason(chunk),
            token_ids=list(chunk.token_ids) if self._ids else None,
        )

    def _text_logprobs(self, chunk: Chunk, echo: Echo | None) -> TextLogprobs:
        prompt = [echo.first_token, *chunk.prompt_logprobs] if echo else []
        tokens = [*prompt, *chunk.logprobs]
        position = self._positions[chunk.index]
        written = TextLogprobs(
            tokens=list(map(_spell, tokens)),
            token_logprobs=[token.logprob for token in tokens],
            top_logprobs=list(map(_alternatives, tokens)),
            text_offset=[
                *self._prompt_offsets(prompt, echo.text if echo else ""),
                *(position.advance(self._text_bytes(token.token_id)) for token in chunk.logprobs),
            ],
        )
        if echo:
            written.token_logprobs[0] = written.top_logprobs[0] = None
        return written

    def _prompt_offsets(self, tokens: Sequence[Logprob], text: str) -> Iterator[int]:
        """A special token or a leading space that the tokenizer added takes no room in the text."""
        position = _Position(0)
        for token in tokens:
            spelled = token.token
            if not self._text_bytes(token.token_id):
                if not text.startswith(spelled.decode(errors="replace"), position.characters):
                    spelled = b""
            elif not text.startswith(" ", position.characters):
                spelled = spelled.removeprefix(b" ")
            yield min(position.advance(spelled), len(text))


class ChatWriter:
    """Writes the choices of one chat completion."""

    def __init__(self, *, logprobs: bool, ids: bool) -> None:
        self._logprobs, self._ids = logprobs, ids
        self._calls_begun: Counter[int] = Counter()

    def choice(self, chunk: Chunk) -> ChatChoice:
        content = chunk.content or (None if chunk.tool_calls else "")
        message = AssistantMessage(role="assistant", content=content, refusal=None)
        if chunk.reasoning:
            message["reasoning_content"] = chunk.reasoning
        if chunk.tool_calls:
            message["tool_calls"] = list(map(_whole_call, chunk.tool_calls))
        return ChatChoice(
            index=chunk.index,
            message=message,
            logprobs=self._chat_logprobs(chunk),
            finish_reason=_finish_reason(chunk, has_calls=bool(chunk.tool_calls)),
            token_ids=list(chunk.token_ids) if self._ids else None,
        )

    def opening(self, index: int) -> ChatDelta:
        return ChatDelta(
            index=index,
            delta={"role": "assistant", "content": ""},
            logprobs=None,
            finish_reason=None,
        )

    def delta(self, chunk: Chunk) -> ChatDelta:
        delta = AssistantMessage()
        if chunk.reasoning:
            delta["reasoning_content"] = chunk.reasoning
        if chunk.tool_calls:
            delta["tool_calls"] = [self._piece(chunk.index, call) for call in chunk.tool_calls]
        if chunk.content or not delta:
            delta["content"] = chunk.content
        return ChatDelta(
            index=chunk.index,
            delta=delta,
            logprobs=self._chat_logprobs(chunk),
            finish_reason=_finish_reason(chunk, has_calls=chunk.index in self._calls_begun),
            token_ids=list(chunk.token_ids) if self._ids else None,
        )

    def _piece(self, choice: int, call: ToolCall) -> CallPart:
        if call.index < self._calls_begun[choice]:
            return {"index": call.index, "function": {"arguments": call.arguments}}
        self._calls_begun[choice] += 1
        return {"index": call.index, **_whole_call(call)}

    def _chat_logprobs(self, chunk: Chunk) -> ChatLogprobs | None:
        if not self._logprobs:
            return None
        content = [
            ChosenLogprob(**dict(_entry(token)), top_logprobs=list(map(_entry, token.top)))
            for token in chunk.logprobs
        ]
        return ChatLogprobs(content=content)


def _whole_call(call: ToolCall) -> CallPart:
    function = CalledFunction(name=call.name, arguments=call.arguments)
    return {"id": call.id, "type": "function", "function": function}


def _entry(token: Logprob) -> TokenLogprob:
    return TokenLogprob(token=_spell(token), bytes=list(token.token), logprob=token.logprob)


def _alternatives(token: Logprob) -> dict[str, float]:
    """The likeliest tokens and the chosen one. Of two with one spelling, the likelier stays."""
    scores: dict[str, float] = {}
    for other in (*token.top, token):
        scores.setdefault(_spell(other), other.logprob)
    return scores


def _spell(token: Logprob) -> str:
    """A token as text; one that is not whole characters in OpenAI's notation, `bytes:\\xe8`."""
    if not token.token:
        return f"token_id:{token.token_id}"
    try:
        return token.token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.token)


def _finish_reason(chunk: Chunk, *, has_calls: bool = False) -> FinishReason | None:
    assert chunk.finish_reason != "cancelled", "Generation.chunks raises on these"
    return "tool_calls" if has_calls and chunk.finish_reason == "stop" else chunk.finish_reason
