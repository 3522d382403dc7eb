"""The request of /v1/responses, as the same task that a chat completion becomes."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from ssmrt.runtime import Chat
from ssmrt.runtime.types.prompts import ToolChoice
from ssmrt.server.generation import Task
from ssmrt.server.http.bodies import unsupported
from ssmrt.server.http.errors import HttpError
from ssmrt.server.openai_api.chat_requests import ChatOptions, Effort, Function, choosing, forcing
from ssmrt.server.openai_api.requests import Count, Fields, StreamOptions, Texts
from ssmrt.server.responses_api.items import InputItem, Item, MessageItem, as_messages


class Tool(Function):
    hints: ClassVar = {"output_schema"}
    type: Literal["function"]


class NamedTool(Fields):
    type: Literal["function"]
    name: str


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], Field(fail_fast=True)]


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    definition: dict[str, object] | None = Field(None, alias="schema")

    def constraint(self) -> dict[str, object] | None:
        if (self.type == "json_schema") != (self.definition is not None):
            message = "text.format.schema goes with type json_schema, and only with it"
            raise HttpError(400, message, param="text.format")
        return {"type": "object"} if self.type == "json_object" else self.definition


class TextOptions(Fields):
    format: TextFormat | None = None


class Reasoning(Fields):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None


class ResponseRequest(ChatOptions):
    input: str | Annotated[list[InputItem], Field(fail_fast=True)] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[list[Tool], Field(fail_fast=True)] | None = None
    tool_choice: (
        ToolChoice | Annotated[NamedTool | AllowedTools, Field(discriminator="type")] | None
    ) = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: Reasoning | None = None
    include: Texts | None = None
    stream_options: StreamOptions | None = None
    metadata: dict[str, str] | None = None

    def items(self) -> list[InputItem]:
        if isinstance(self.input, str):
            return [MessageItem(role="user", content=self.input)]
        return self.input or []

    def task(self, items: Sequence[Item]) -> Task:
        """`items` is the whole conversation, with what the request only refers to."""
        if "message.output_text.logprobs" in (self.include or ()):
            raise unsupported("include")
        if not (items or self.state):
            message = "give an input"
            raise HttpError(400, message, param="input", code="missing_required_parameter")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        chat = Chat(
            [*system, *as_messages(items)],
            tools=[tool.for_template() for tool in self.tools or ()] or None,
            parallel_tool_calls=self.parallel_tool_calls is not False,
        )
        match self.tool_choice:
            case NamedTool(name=name):
                chat = forcing(chat, name)
            case AllowedTools(mode=mode, tools=tools):
                chat = choosing(chat, mode, [tool.name for tool in tools])
            case choice:
                chat = choosing(chat, choice)
        form = self.text.format if self.text else None
        sampling = self._sampling(self.max_output_tokens, None, form.constraint() if form else None)
        effort = self.reasoning.effort if self.reasoning else None
        return self._chat_task(chat, sampling, effort, "reasoning.effort")
