"""The request of /v1/chat/completions. The other chat APIs are translated into its parts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from ssmrt.runtime import Chat, Sampling
from ssmrt.runtime.types.prompts import ToolChoice
from ssmrt.server.generation import Task
from ssmrt.server.http.errors import HttpError
from ssmrt.server.openai_api.requests import Count, Fields, GenerationRequest, Options, TopCount

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_REASONING_TOKENS: dict[Effort | None, int] = {
    "none": 0,
    "minimal": 256,
    "low": 1024,
    "medium": 4096,
}


class TextPart(Fields):
    hints: ClassVar = {"id", "index", "annotations"}
    type: Literal["text"]
    text: str


Text = str | Annotated[list[TextPart], Field(fail_fast=True)]


def as_text(text: Text | None) -> str:
    return text if isinstance(text, str) else "\n".join(part.text for part in text or ())


class Function(Fields):
    name: Annotated[str, Field(min_length=1, max_length=256)]
    description: str | None = None
    parameters: dict[str, object] | None = None
    strict: bool | None = None

    def for_template(self) -> dict[str, object]:
        return function_tool(self.name, self.description, self.parameters, self.strict)


class ChatTool(Fields):
    type: Literal["function"]
    function: Function


class FunctionName(Fields):
    name: str


class NamedTool(Fields):
    type: Literal["function"]
    function: FunctionName


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], Field(fail_fast=True)]


class AllowedToolsChoice(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class FunctionCall(Fields):
    hints: ClassVar = {"parsed_arguments"}
    name: str
    arguments: str | dict[str, object] | None = None


class PastCall(Fields):
    hints: ClassVar = {"index"}
    id: str | None = None
    type: Literal["function"] | None = None
    function: FunctionCall


class ChatMessage(Fields):
    hints: ClassVar = {"id", "parsed", "annotations"}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text | None = None
    name: str | None = None
    type: Literal["text", "message"] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = Field(None, description="Another name for reasoning_content.")
    tool_calls: Annotated[list[PastCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None

    def for_template(self) -> dict[str, object]:
        """Chat templates know "system" but not its newer name, and want the content as text."""
        reasoning = self.reasoning_content or self.reasoning
        if self.role != "assistant" and (self.content is None or self.tool_calls or reasoning):
            message = f"a {self.role} message must have content, and no tool_calls or reasoning"
            raise HttpError(400, message, param="messages", code="invalid_value")
        optional = {
            "name": self.name,
            "reasoning_content": reasoning,
            "tool_call_id": self.tool_call_id,
            "tool_calls": [
                past_call(call.id, call.function.name, call.function.arguments)
                for call in self.tool_calls or ()
            ],
        }
        role = "system" if self.role == "developer" else self.role
        given = {key: value for key, value in optional.items() if value}
        return {"role": role, "content": as_text(self.content), **given}


class ChatOptions(Options):
    """What the three chat APIs share."""

    chat_template_kwargs: dict[str, object] | None = None
    thinking_token_budget: Count | None = None

    def _chat_task(
        self, chat: Chat, sampling: Sampling, effort: Effort | None, effort_field: str
    ) -> Task:
        """An effort switches the template's reasoning on or off, and bounds its length."""
        if not (chat.messages or self.state):
            raise HttpError(400, "give at least one message", param="messages", code="empty_array")
        variables: dict[str, object] = {}
        if effort is not None:
            variables = {"enable_thinking": effort != "none", "reasoning_effort": effort}
        budgets = (
            sampling.max_reasoning_tokens,
            self.thinking_token_budget,
            _REASONING_TOKENS.get(effort),
        )
        budget = min((each for each in budgets if each is not None), default=None)
        chat = replace(chat, variables=variables | (self.chat_template_kwargs or {}))
        task = self._task([chat], replace(sampling, max_reasoning_tokens=budget))
        return replace(task, needs_reasoning=None if effort in (None, "none") else effort_field)


class ChatRequest(GenerationRequest, ChatOptions):
    messages: Annotated[list[ChatMessage], Field(fail_fast=True)]
    tools: Annotated[list[ChatTool], Field(fail_fast=True)] | None = None
    tool_choice: (
        ToolChoice | Annotated[NamedTool | AllowedToolsChoice, Field(discriminator="type")] | None
    ) = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def task(self) -> Task:
        if self.top_logprobs and not self.logprobs:
            raise HttpError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        if self.add_generation_prompt and self.continue_final_message:
            message = "continue_final_message and add_generation_prompt cannot both be true"
            raise HttpError(400, message, param="continue_final_message")
        chat = Chat(
            [message.for_template() for message in self.messages],
            tools=[tool.function.for_template() for tool in self.tools or ()] or None,
            parallel_tool_calls=self.parallel_tool_calls is not False,
            add_generation_prompt=self.add_generation_prompt is not False,
            continue_final_message=bool(self.continue_final_message),
        )
        match self.tool_choice:
            case NamedTool(function=function):
                chat = forcing(chat, function.name)
            case AllowedToolsChoice(allowed_tools=allowed):
                chat = choosing(chat, allowed.mode, [tool.function.name for tool in allowed.tools])
            case choice:
                chat = choosing(chat, choice)
        sampling = self._openai_sampling(None, (self.top_logprobs or 0) if self.logprobs else None)
        return self._chat_task(chat, sampling, self.reasoning_effort, "reasoning_effort")


def function_tool(
    name: str, description: str | None, parameters: dict[str, object] | None, strict: bool | None
) -> dict[str, object]:
    function = {"name": name, "description": description, "parameters": parameters}
    given = {key: value for key, value in function.items() if value is not None}
    return {"type": "function", "function": given | ({"strict": True} if strict else {})}


def past_call(call_id: str | None, name: str, arguments: object) -> dict[str, object]:
    function = {"name": name, "arguments": arguments}
    return ({"id": call_id} if call_id else {}) | {"type": "function", "function": function}


def choosing(chat: Chat, choice: ToolChoice | None, names: Sequence[str] | None = None) -> Chat:
    return replace(chat, tool_choice=choice or "auto", allowed_tools=names)


def forcing(chat: Chat, name: str) -> Chat:
    """The reply is exactly one call, of this tool."""
    return replace(choosing(chat, "required", [name]), parallel_tool_calls=False)
