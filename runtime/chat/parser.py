"""Splitting a reply, as it is written, into reasoning, content and tool calls."""

import contextlib
import enum
import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ssmrt.runtime.chat.formats.base import CallFormat
from ssmrt.runtime.chat.literals import parse_literal, to_json
from ssmrt.runtime.chat.reader import Malformed, Reader, Reading
from ssmrt.runtime.chat.tools import Tool
from ssmrt.runtime.types.results import ToolCall


class Markers(NamedTuple):
    open: str
    close: str


class Parts(NamedTuple):
    reasoning: str
    content: str
    tool_calls: tuple[ToolCall, ...]


class Phase(enum.Enum):
    """Where in a reply the next token falls."""

    START = enum.auto()
    """The model has yet to show whether it will reason."""
    REASONING = enum.auto()
    CONTENT = enum.auto()
    MARKUP = enum.auto()
    """In a tool call, or in the whitespace that follows the reasoning."""


class Entry(enum.Enum):
    """A point from which a grammar takes over the reply."""

    START = enum.auto()
    ANSWER = enum.auto()
    AFTER_REASONING = enum.auto()
    CALL = enum.auto()
    """Just after the marker that opens the first call."""


@dataclass(frozen=True, kw_only=True)
class Offer:
    """The tools that a reply may call."""

    format: CallFormat
    tools: Mapping[str, Tool]
    is_required: bool = False
    is_parallel: bool = True
    is_constrained: bool = False
    """Whether a grammar follows the calls, so that they are well-formed and fit their schemas."""


@dataclass(frozen=True, kw_only=True)
class ReplyShape:
    """What a reply may hold."""

    reasoning: Markers | None = None
    offer: Offer | None = None
    constrains_content: bool = False
    first_phase: Phase = Phase.CONTENT
    is_continued: bool = False
    """It carries on a message, so leading whitespace counts."""

    @property
    def is_bound(self) -> bool:
        """Whether a grammar follows all of the reply but its reasoning."""
        return self.constrains_content or (self.offer is not None and self.offer.is_required)

    @property
    def markers(self) -> tuple[str, ...]:
        return (*(self.reasoning or ()), *(self.offer.format.markers if self.offer else ()))


class ReplyParser:
    """Takes a reply's text with `push`, and gives out its parts with `drain`.

    Free text needs no grammar. So the parser stops where one must take over, and sets `entry`.
    The token that got it there may have run on: that text is `unread`, and the caller must say
    with `resume` how much of it the grammar accepts.
    """

    def __init__(self, shape: ReplyShape) -> None:
        self.phase = shape.first_phase
        self.entry: Entry | None = None
        self.is_over = False
        """Whether the reply has made the one call that it may."""
        self._shape, self._reader = shape, Reader()
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._has_content = False
        self._calls = _Calls(shape.offer, self._reader) if shape.offer else None
        self._parsing = self._read_reply()
        self.push("")

    @property
    def unread(self) -> str:
        return self._reader.text

    def push(self, text: str) -> None:
        self._reader.text += text
        next(self._parsing, None)

    def resume(self, accepted: int) -> None:
        """Goes on with the first `accepted` characters of `unread`, and drops the others."""
        self._reader.text, self.entry = self._reader.text[:accepted], None
        self.push("")

    def finish(self) -> None:
        self._reader.ended = True
        self.push("")
        if self.entry is not None:
            self.resume(0)

    def drain(self) -> Parts:
        """What has become certain since the last call."""
        reasoning, content = "".join(self._reasoning), "".join(self._content)
        self._reasoning.clear()
        self._content.clear()
        return Parts(reasoning, content, self._calls.drain() if self._calls else ())

    def _read_reply(self) -> Reading[None]:
        shape, reader = self._shape, self._reader
        if shape.reasoning is not None and self.phase is not Phase.CONTENT:
            opens = yield from reader.accept(shape.reasoning.open)
            if opens or self.phase is Phase.REASONING:
                yield from self._read_reasoning(shape.reasoning.close)
        self.phase = Phase.CONTENT
        if (offer := shape.offer) is not None:
            self.phase = Phase.MARKUP if offer.is_required else Phase.CONTENT
            while not self.is_over and (yield from self._finds_call(offer)):
                yield from self._read_block(offer)
        if not self.is_over:
            yield from reader.rest(self._say)

    def _read_reasoning(self, close: str) -> Reading[None]:
        shape, reader = self._shape, self._reader
        self.phase = Phase.REASONING
        if not shape.is_continued:
            yield from reader.skip()
        if (yield from reader.until(close, self._reasoning.append)):
            yield from reader.expect(close)
            self.phase = Phase.MARKUP
            if shape.is_bound:
                yield from self._hand_over(Entry.AFTER_REASONING)
            yield from reader.skip("\n" if shape.constrains_content else None)

    def _finds_call(self, offer: Offer) -> Reading[bool]:
        """Constrained content is the whole answer, so a marker inside it is only text."""
        if offer.format.is_marked and not self._shape.constrains_content:
            return (yield from self._reader.until(offer.format.open, self._say))
        return (yield from offer.format.begins(self._reader, offer.tools))

    def _read_block(self, offer: Offer) -> Reading[None]:
        reader, calls, form = self._reader, self._calls, offer.format
        assert calls is not None
        self.phase, is_first = Phase.MARKUP, calls.count == 0
        reader.taken.clear()
        yield from reader.accept(form.open)
        if offer.is_constrained and is_first and not self._shape.is_bound:
            yield from self._hand_over(Entry.CALL)
        try:
            yield from form.read(reader, calls)
        except Malformed:
            if not calls.is_streaming:
                self._say("".join(reader.taken))
            self.phase = Phase.CONTENT
            return
        if not (yield from reader.accept(form.close)) and form.close.startswith(
            reader.text.strip()
        ):
            reader.take(len(reader.text))  # the reply ended inside the marker
        self.is_over = not (offer.is_parallel or offer.is_constrained)
        yield from reader.skip()
        if not (offer.is_constrained or (yield from form.begins(reader, offer.tools))):
            self.phase = Phase.CONTENT
            if self._has_content and reader.text and not self.is_over:
                self._say("\n")

    def _hand_over(self, entry: Entry) -> Reading[None]:
        self.entry = entry
        while self.entry is not None:
            yield

    def _say(self, text: str) -> None:
        """A reply that must be a call has no content, even if it is cut off too soon to tell."""
        if text and not (self._shape.offer and self._shape.offer.is_required):
            self._content.append(text)
            self._has_content = True


class _Calls:
    """A `CallSink`. A constrained call goes out as it is written, and any other once it is whole.

    So a call that turns out to be malformed has not been announced, and can become content.
    """

    def __init__(self, offer: Offer, reader: Reader) -> None:
        self.count = 0
        self._offer, self._reader = offer, reader
        self._open: ToolCall | None = None
        self._arguments: list[str] = []
        self._ready: dict[int, ToolCall] = {}

    @property
    def is_streaming(self) -> bool:
        return self._offer.is_constrained and self._open is not None

    def begin(self, name: str) -> Tool:
        if name not in self._offer.tools:
            raise Malformed
        self._open = ToolCall(self.count, f"call_{secrets.token_hex(12)}", name, "")
        self._arguments = []
        self.write("")
        return self._offer.tools[name]

    def write(self, arguments: str) -> None:
        self._arguments.append(arguments)
        if self.is_streaming and (arguments or len(self._arguments) == 1):
            self._send(arguments)

    def end(self) -> None:
        written = "".join(self._arguments)
        if not self.is_streaming:
            arguments = _as_json_object(written or "{}")
            if self._offer.is_parallel or self.count == 0:
                self._send(arguments)
        self._open, self.count = None, self.count + 1
        self._reader.taken.clear()

    def drain(self) -> tuple[ToolCall, ...]:
        ready, self._ready = self._ready, {}
        return tuple(ready.values())

    def _send(self, arguments: str) -> None:
        assert self._open is not None
        call = self._ready.get(self.count, self._open)
        self._ready[self.count] = replace(call, arguments=call.arguments + arguments)


def _as_json_object(text: str) -> str:
    """The text itself if it is valid. It may also be Python's spelling, or JSON inside a string."""
    value = parse_literal(text)
    if isinstance(value, str):
        value = parse_literal(value)
    if not isinstance(value, dict):
        raise Malformed
    with contextlib.suppress(ValueError):
        if json.loads(text) == value:
            return text
    return to_json(value)
