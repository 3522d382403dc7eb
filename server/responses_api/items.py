"""The items of a conversation in the Responses API, and the messages that they make up."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Discriminator, Field, Tag

from ssmrt.server.openai_api.chat_requests import past_call
from ssmrt.server.openai_api.requests import Fields


class Part(Fields):
    hints: ClassVar = {"annotations", "logprobs", "parsed", "id"}
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


_Parts = Annotated[list[Part], Field(fail_fast=True)]


class _Item(Fields):
    hints: ClassVar = {"status", "phase", "caller", "parsed_arguments", "encrypted_content"}
    id: str | None = None


class MessageItem(_Item):
    type: Literal["message"] | None = None
    role: Literal["system", "developer", "user", "assistant"]
    content: str | _Parts


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    summary: _Parts | None = None
    content: _Parts | None = None


class CallItem(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class ResultItem(_Item):
    hints: ClassVar = {*_Item.hints, "name"}
    type: Literal["function_call_output"]
    call_id: str
    output: str | _Parts


class Reference(Fields):
    type: Literal["item_reference"] | None = None
    id: str


Item = MessageItem | ReasoningItem | CallItem | ResultItem


def _type_of(item: Any) -> str:
    """The tags are capitalised, so that an error's path leaves them out."""
    fields = item if isinstance(item, dict) else getattr(item, "__dict__", {})
    usual = "item_reference" if fields.keys() - {"type"} == {"id"} else "message"
    return str(fields.get("type") or usual).capitalize()


InputItem = Annotated[
    Annotated[MessageItem, Tag("Message")]
    | Annotated[ReasoningItem, Tag("Reasoning")]
    | Annotated[CallItem, Tag("Function_call")]
    | Annotated[ResultItem, Tag("Function_call_output")]
    | Annotated[Reference, Tag("Item_reference")],
    Discriminator(
        _type_of,
        custom_error_type="unknown_item",
        custom_error_message="Must be a message, reasoning, a call, its output or a reference",
    ),
]


def as_messages(items: Iterable[Item]) -> list[dict[str, object]]:
    """The reasoning, text and calls of one assistant turn are separate items, and one message."""
    messages: list[dict[str, Any]] = []

    def assistant(*unless_it_has: str) -> dict[str, Any]:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(map(last.get, unless_it_has)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        match item:
            case ReasoningItem():
                if text := _as_text(item.content or item.summary or ""):
                    turn = assistant("reasoning_content", "content", "tool_calls")
                    turn["reasoning_content"] = text
            case CallItem():
                call = past_call(item.call_id, item.name, item.arguments)
                assistant().setdefault("tool_calls", []).append(call)
            case ResultItem():
                text = _as_text(item.output)
                messages.append({"role": "tool", "content": text, "tool_call_id": item.call_id})
            case MessageItem(role="assistant"):
                has_calls = messages and messages[-1].get("tool_calls")
                turn = assistant() if has_calls else assistant("content")
                turn["content"] += _as_text(item.content)
            case MessageItem():
                role = "system" if item.role == "developer" else item.role
                messages.append({"role": role, "content": _as_text(item.content)})
    return messages


def _as_text(text: str | list[Part]) -> str:
    return text if isinstance(text, str) else "\n".join(part.text for part in text)
