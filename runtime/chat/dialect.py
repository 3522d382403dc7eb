"""What a chat template can express, found by rendering small conversations with it."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Literal

from ssmrt.runtime.chat.formats import FORMATS
from ssmrt.runtime.chat.formats.base import CallFormat
from ssmrt.runtime.chat.parser import Markers, Offer, ReplyParser, ReplyShape
from ssmrt.runtime.chat.tools import tools_by_name
from ssmrt.runtime.errors import InputError
from ssmrt.runtime.text.chat import ChatTemplate
from ssmrt.runtime.types.prompts import Chat

Message = Mapping[str, object]
ReasoningPlace = Literal["fields", "block", "content"]

_REASONING_MARKERS = (Markers("<think>", "</think>"), Markers("[THINK]", "[/THINK]"))
_QUESTION, _VALUE, _RESULT, _THOUGHT = "probe_question", "probe_value", "probe_result", "probe_idea"
_USER = {"role": "user", "content": _QUESTION}
_SHORT_ID = "probe1234"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_FUNCTION = {"name": "probe_tool", "description": "A tool.", "parameters": _PARAMETERS}
_TOOLS = ({"type": "function", "function": _FUNCTION},)


class Dialect:
    """One template, and the habits of the model that was trained on it. Safe across threads."""

    def __init__(
        self, source: str, special_tokens: Mapping[str, str], added_tokens: Collection[str] = ()
    ) -> None:
        self.template = ChatTemplate(source, special_tokens)
        self.reasoning = next(
            (
                each
                for each in _REASONING_MARKERS
                if each.close in source or each.close in added_tokens
            ),
            None,
        )
        """The markers around the model's reasoning, if it has any."""

    @functools.cached_property
    def takes_tools(self) -> bool:
        return "probe_tool" in self._render([_USER])

    @functools.cached_property
    def needs_tools(self) -> bool:
        """Whether it fails unless `tools` is a list, as a template for tool use alone may."""
        return not self._render([_USER], None)

    @functools.cached_property
    def takes_bare_tools(self) -> bool:
        """Whether a tool may lack a description and parameters."""
        return bool(self._render([_USER], [{"type": "function", "function": {"name": "f"}}]))

    @functools.cached_property
    def takes_two_system_messages(self) -> bool:
        systems = [{"role": "system", "content": text} for text in (_VALUE, _RESULT)]
        text = self._render([*systems, _USER], None)
        return _VALUE in text and _RESULT in text

    @functools.cached_property
    def takes_any_id(self) -> bool:
        return bool(self._render(_exchange(["call_with_a_long_id"])))

    @functools.cached_property
    def takes_parallel_calls(self) -> bool:
        return bool(self._render(_exchange([_SHORT_ID, "probe5678"])))

    @functools.cached_property
    def renders_calls(self) -> bool:
        return _VALUE in self._rendered_exchange

    @functools.cached_property
    def renders_results(self) -> bool:
        return _RESULT in self._rendered_exchange

    @functools.cached_property
    def call_format(self) -> CallFormat | None:
        if self.renders_calls:
            return next(filter(self._reads_back, FORMATS.values()), None)
        offered = self._render([_USER]) if self.takes_tools else ""
        return next((each for each in FORMATS.values() if each.hint and each.hint in offered), None)

    @functools.cached_property
    def reasoning_place(self) -> ReasoningPlace:
        """Where a message must hold its reasoning for the template to show it, if it ever does."""
        places: tuple[ReasoningPlace, ...] = ("fields", "block", "content")
        for place in places if self.reasoning else ():
            answer = self.with_reasoning({"role": "assistant", "content": "."}, _THOUGHT, place)
            before, found, _ = self._render([_USER, answer], None, is_open=False).partition(
                _THOUGHT
            )
            if found and self.reasoning and before.rstrip().endswith(self.reasoning.open):
                return place
        return "fields"

    def with_reasoning(self, message: Message, text: str, place: ReasoningPlace) -> Message:
        content = message["content"]
        if place == "fields" or self.reasoning is None or not isinstance(content, str):
            return {**message, "reasoning_content": text, "reasoning": text, "thinking": text}
        if place == "block":
            blocks = [{"type": "thinking", "thinking": text}, {"type": "text", "text": content}]
            return {**message, "content": blocks}
        return {**message, "content": f"{self.reasoning.open}{text}{self.reasoning.close}{content}"}

    @functools.cached_property
    def _rendered_exchange(self) -> str:
        return self._render(_exchange([_SHORT_ID]))

    def _reads_back(self, form: CallFormat) -> bool:
        text = self._rendered_exchange.partition(_QUESTION)[2]
        if form.is_marked:
            start = text.rfind(form.open, 0, text.find(_VALUE))
        else:  # the call must stand exactly where an answer would
            answered = self._render([_USER, {"role": "assistant", "content": _VALUE}, _USER])
            header, found, _ = answered.partition(_QUESTION)[2].partition(_VALUE)
            start = len(header) if found and text.startswith(header) else -1
        parser = ReplyParser(ReplyShape(offer=Offer(format=form, tools=tools_by_name(_TOOLS))))
        parser.push(text[start:] if start >= 0 else "")
        parser.finish()
        return any(_VALUE in call.arguments for call in parser.drain().tool_calls)

    def _render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Message] | None = _TOOLS,
        *,
        is_open: bool = True,
    ) -> str:
        """Empty if the template refuses."""
        try:
            return self.template.render(Chat(messages, tools=tools, add_generation_prompt=is_open))
        except InputError:
            return ""


def _exchange(ids: Sequence[str]) -> list[Message]:
    """A question, a call for each id, and their results."""
    function = {"name": "probe_tool", "arguments": {"key": _VALUE}}
    calls = [{"id": each, "type": "function", "function": function} for each in ids]
    result = {"role": "tool", "name": "probe_tool", "content": _RESULT}
    results = [result | {"tool_call_id": each} for each in ids]
    return [_USER, {"role": "assistant", "content": "", "tool_calls": calls}, *results]
