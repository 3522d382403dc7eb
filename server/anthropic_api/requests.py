"""The requests of the Messages API, as the same task that a chat completion becomes."""

import json
from dataclasses import replace
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from ssmrt.runtime import Chat
from ssmrt.server.generation import Task
from ssmrt.server.http.errors import HttpError
from ssmrt.server.openai_api.chat_requests import (
    ChatOptions,
    Effort,
    choosing,
    forcing,
    function_tool,
    past_call,
)
from ssmrt.server.openai_api.requests import Count, Fields, Texts


class TextBlock(Fields):
    hints: ClassVar = {"citations", "parsed_output"}
    type: Literal["text"]
    text: str


_Text = str | Annotated[list[TextBlock], Field(fail_fast=True)]


class ThinkingBlock(Fields):
    hints: ClassVar = {"signature"}
    type: Literal["thinking"]
    thinking: str


class ToolUseBlock(Fields):
    hints: ClassVar = {"caller"}
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, object]


class ToolResultBlock(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: _Text | None = None
    is_error: bool | None = None

    def for_template(self) -> dict[str, object]:
        """No template has a flag for a failure, so the text says it."""
        text = _as_text(self.content)
        if self.is_error and not text.lower().startswith("error"):
            text = f"Error: {text}"
        return {"role": "tool", "content": text, "tool_call_id": self.tool_use_id}


_Block = Annotated[
    TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")
]


class Turn(Fields):
    hints: ClassVar = {"id"}
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[_Block], Field(fail_fast=True)]

    def for_template(self) -> list[dict[str, object]]:
        """Tool results become messages of their own, before the turn's text."""
        if isinstance(self.content, str):
            return [{"role": self.role, "content": self.content}]
        texts = [block for block in self.content if isinstance(block, TextBlock)]
        thoughts = [block.thinking for block in self.content if isinstance(block, ThinkingBlock)]
        uses = [block for block in self.content if isinstance(block, ToolUseBlock)]
        results = [b.for_template() for b in self.content if isinstance(b, ToolResultBlock)]
        if (results and self.role != "user") or ((thoughts or uses) and self.role != "assistant"):
            message = (
                "tool_result belongs in a user message; tool_use and thinking in an assistant's"
            )
            raise HttpError(400, message, param="messages")
        own: dict[str, object] = {"role": self.role, "content": _as_text(texts)}
        if thoughts:
            own["reasoning_content"] = "\n".join(thoughts)
        if uses:
            own["tool_calls"] = [past_call(use.id, use.name, use.input) for use in uses]
        return results if results and not texts else [*results, own]


class Tool(Fields):
    hints: ClassVar = {"eager_input_streaming"}
    type: Literal["custom"] | None = None
    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str | None = None
    input_schema: dict[str, object]
    input_examples: list[dict[str, object]] | None = None
    strict: bool | None = None

    def for_template(self) -> dict[str, object]:
        description = self.description
        if self.input_examples:
            examples = json.dumps(self.input_examples, ensure_ascii=False)
            description = f"{description or ''}\nExample inputs: {examples}".lstrip()
        return function_tool(self.name, description, self.input_schema, self.strict)


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def applied_to(self, chat: Chat) -> Chat:
        if (self.type == "tool") != (self.name is not None):
            message = "tool_choice.name goes with type tool, and only with it"
            raise HttpError(400, message, param="tool_choice")
        if self.type == "tool":
            return forcing(chat, self.name or "")
        chat = replace(chat, parallel_tool_calls=not self.disable_parallel_tool_use)
        return choosing(chat, "required" if self.type == "any" else self.type)


class Thinking(Fields):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted"] | None = None


class OutputFormat(Fields):
    type: Literal["json_schema"]
    definition: dict[str, object] = Field(alias="schema")


class OutputConfig(Fields):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountRequest(ChatOptions):
    hints: ClassVar = {"inference_geo", "speed"}
    messages: Annotated[list[Turn], Field(fail_fast=True)]
    system: _Text | None = None
    tools: Annotated[list[Tool], Field(fail_fast=True)] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = Field(None, description="The older output_config.format.")
    max_tokens: Count | None = None
    stop_sequences: Texts | None = None

    def task(self) -> Task:
        """A last message from the assistant is continued."""
        messages = [{"role": "system", "content": _as_text(self.system)}] if self.system else []
        turns = [message for turn in self.messages for message in turn.for_template()]
        chat = Chat(
            [*messages, *turns],
            tools=[tool.for_template() for tool in self.tools or ()] or None,
            continue_final_message=bool(turns) and turns[-1]["role"] == "assistant",
        )
        chat = (self.tool_choice or ToolChoice(type="auto")).applied_to(chat)
        config, thinking = self.output_config or OutputConfig(), self.thinking
        form = config.format or self.output_format
        sampling = self._sampling(
            self.max_tokens, self.stop_sequences, form.definition if form else None
        )
        sampling = replace(
            sampling, max_reasoning_tokens=thinking.budget_tokens if thinking else None
        )
        effort, kind = config.effort, thinking.type if thinking else None
        if kind is not None:
            effort = "none" if kind == "disabled" else effort or "high"
        task = self._chat_task(chat, sampling, effort, "thinking")
        return task if kind == "enabled" else replace(task, needs_reasoning=None)


class MessagesRequest(CountRequest):
    max_tokens: Count


def _as_text(text: _Text | None) -> str:
    return text if isinstance(text, str) else "\n".join(block.text for block in text or ())
