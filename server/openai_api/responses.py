"""The responses of OpenAI's API."""

from typing import Generic, Literal, NotRequired, TypeVar

from pydantic import BaseModel
from typing_extensions import TypedDict

from ssmrt.runtime import Usage

FinishReason = Literal["stop", "length", "tool_calls"]


class ModelCard(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "ssmrt"
    max_model_len: int | None
    generates: bool
    """Whether this is a language model. Any other answers only under /v2."""
    chat: bool
    """Whether the model has a chat template."""


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelCard]


class PromptTokensDetails(BaseModel):
    cached_tokens: int


class CompletionTokensDetails(BaseModel):
    reasoning_tokens: int


class TokenUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails

    @classmethod
    def of(cls, usage: Usage) -> "TokenUsage":
        return cls(
            prompt_tokens=usage.prompt_tokens,
            completion_tokens=usage.completion_tokens,
            total_tokens=usage.prompt_tokens + usage.completion_tokens,
            prompt_tokens_details=PromptTokensDetails(cached_tokens=usage.cached_tokens),
            completion_tokens_details=CompletionTokensDetails(
                reasoning_tokens=usage.reasoning_tokens
            ),
        )


class Choice(BaseModel):
    index: int
    finish_reason: FinishReason | None
    token_ids: list[int] | None = None


class TextLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(Choice):
    text: str
    logprobs: TextLogprobs | None


class TokenLogprob(BaseModel):
    token: str
    bytes: list[int]
    logprob: float


class ChosenLogprob(TokenLogprob):
    top_logprobs: list[TokenLogprob]


class ChatLogprobs(BaseModel):
    content: list[ChosenLogprob]
    refusal: None = None


class CalledFunction(TypedDict):
    name: NotRequired[str]
    arguments: str


class CallPart(TypedDict, total=False):
    """A whole call, or in a stream a piece of one, where only the first has the id and the name."""

    index: int
    id: str
    type: Literal["function"]
    function: CalledFunction


class AssistantMessage(TypedDict, total=False):
    """Clients test whether a key is there, so the empty ones are left out."""

    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning_content: str
    tool_calls: list[CallPart]


class ChatChoice(Choice):
    message: AssistantMessage
    logprobs: ChatLogprobs | None


class ChatDelta(Choice):
    delta: AssistantMessage
    logprobs: ChatLogprobs | None


_Choice = TypeVar("_Choice", bound=Choice)


class Envelope(BaseModel, Generic[_Choice]):
    id: str
    object: Literal["text_completion", "chat.completion", "chat.completion.chunk"]
    created: int
    model: str
    choices: list[_Choice]
    usage: TokenUsage | None = None


class Completion(Envelope[TextChoice]):
    object: Literal["text_completion"] = "text_completion"


class ChatCompletion(Envelope[ChatChoice]):
    object: Literal["chat.completion"] = "chat.completion"


class ChatCompletionChunk(Envelope[ChatDelta]):
    object: Literal["chat.completion.chunk"] = "chat.completion.chunk"
