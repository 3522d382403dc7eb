"""`Generator`'s own arguments and chunks as JSON, so that a remote one loses nothing."""

import dataclasses
import operator
from typing import Annotated

import pydantic
from pydantic import BaseModel, Field

from ssmrt.runtime.errors import InputError
from ssmrt.runtime.remote.tensor_wire import Message
from ssmrt.runtime.types.prompts import Chat, Prompt, ToolChoice
from ssmrt.runtime.types.results import Chunk, FinishReason, Logprob, ToolCall, Usage
from ssmrt.runtime.types.sampling import DefaultMaxTokens, Sampling

ROUTE = "/ssmrt/v1/models"

_BANNED = -1e30  # stands for a logit bias of minus infinity, which JSON cannot hold


class ChatPrompt(Message):
    messages: list[dict[str, object]]
    tools: list[dict[str, object]] | None = None
    tool_choice: ToolChoice | None = None
    allowed_tools: list[str] | None = None
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: dict[str, object] = Field(default_factory=dict)


class PromptRequest(Message):
    prompt: str | Annotated[list[int], Field(fail_fast=True)] | ChatPrompt

    def local_prompt(self) -> Prompt:
        return Chat(**dict(self.prompt)) if isinstance(self.prompt, ChatPrompt) else self.prompt


class GenerateRequest(PromptRequest):
    sampling: Sampling = Sampling()
    cache_salt: str | None = None


class Token(BaseModel):
    id: int
    hex: str
    logprob: float
    top: list[tuple[int, str, float]]

    @classmethod
    def of(cls, token: Logprob) -> "Token":
        top = [(other.token_id, other.token.hex(), other.logprob) for other in token.top]
        return cls(id=token.token_id, hex=token.token.hex(), logprob=token.logprob, top=top)

    def local(self) -> Logprob:
        top = tuple(Logprob(token, bytes.fromhex(text), score) for token, text, score in self.top)
        return Logprob(self.id, bytes.fromhex(self.hex), self.logprob, top)


class Event(BaseModel):
    """One chunk, or the error that ends a stream."""

    index: int = 0
    text: str = ""
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[Token, ...] = ()
    prompt_logprobs: tuple[Token, ...] = ()
    finish_reason: FinishReason | None = None
    usage: Usage | None = None
    stop_string: str | None = None
    reasoning: str = ""
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    error: str | None = None

    @classmethod
    def of(cls, chunk: Chunk) -> "Event":
        return cls(
            index=chunk.index,
            text=chunk.text,
            token_ids=chunk.token_ids,
            logprobs=tuple(map(Token.of, chunk.logprobs)),
            prompt_logprobs=tuple(map(Token.of, chunk.prompt_logprobs)),
            finish_reason=chunk.finish_reason,
            usage=chunk.usage,
            stop_string=chunk.stop_string,
            reasoning=chunk.reasoning,
            content=chunk.content,
            tool_calls=chunk.tool_calls,
        )

    def chunk(self) -> Chunk:
        return Chunk(
            index=self.index,
            text=self.text,
            token_ids=self.token_ids,
            logprobs=tuple(token.local() for token in self.logprobs),
            prompt_logprobs=tuple(token.local() for token in self.prompt_logprobs),
            finish_reason=self.finish_reason,
            usage=self.usage,
            stop_string=self.stop_string,
            reasoning=self.reasoning,
            content=self.content,
            tool_calls=self.tool_calls,
        )


def encode_request(
    prompt: Prompt, sampling: Sampling | None = None, cache_salt: str | None = None
) -> bytes:
    """The JSON of a `GenerateRequest`, or of a `PromptRequest` when there is no `sampling`."""
    try:
        body: dict[str, object] = {"prompt": prompt}
        if isinstance(prompt, Chat):
            body["prompt"] = vars(prompt)
        elif not isinstance(prompt, str):
            body["prompt"] = list(map(operator.index, prompt))
        if sampling is not None:
            bias = {int(token): max(bias, _BANNED) for token, bias in sampling.logit_bias.items()}
            options = vars(dataclasses.replace(sampling, logit_bias=bias))
            body["sampling"] = {
                name: value
                for name, value in options.items()
                if not isinstance(value, DefaultMaxTokens)  # the server has the same default
            }
        if cache_salt is not None:
            body["cache_salt"] = cache_salt
        return pydantic.TypeAdapter(object).dump_json(body, fallback=lambda scalar: scalar.item())
    except (TypeError, ValueError, AttributeError):
        raise InputError(
            "a prompt must be valid Unicode text, a flat list of token ids or a Chat of JSON values"
        ) from None
