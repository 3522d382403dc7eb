"""The requests of OpenAI's API. A field is honoured or refused; none is quietly dropped."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from ssmrt.runtime import Chat, Sampling
from ssmrt.runtime.remote.tensor_wire import Message
from ssmrt.runtime.types.prompts import Prompt
from ssmrt.runtime.types.sampling import DefaultMaxTokens
from ssmrt.server.http.bodies import unsupported
from ssmrt.server.http.errors import HttpError

_COMPLETION_TOKENS = DefaultMaxTokens(16)  # OpenAI's default for /v1/completions

# Features that we lack, each with the values that ask for nothing. Clients send these by habit.
_ASKS_NOTHING: dict[str, tuple[object, ...]] = {
    "annotations": ([],),
    "continue_final_message": (False,),
    "continuous_usage_stats": (False,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "include_obfuscation": (False,),
    "length_penalty": (1,),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "parallel_tool_calls": (False, True),
    "reasoning_effort": ("none",),
    "service_tier": ("auto", "default"),
    "skip_special_tokens": (True,),
    "store": (False,),
    "suffix": ("",),
    "tool_calls": ([],),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
}

_Count = Annotated[int, Field(ge=0)]
_TopCount = Annotated[int, Field(ge=0, le=20)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Texts = Annotated[list[str], Field(fail_fast=True)]
TokenIds = Annotated[list[int], Field(fail_fast=True)]


class Fields(Message):
    """Takes an undeclared field only if it is null or asks for nothing."""

    model_config = ConfigDict(extra="allow", json_schema_extra={"additionalProperties": False})

    @model_validator(mode="after")
    def _refuse_the_rest(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value is not None and value not in _ASKS_NOTHING.get(name, ()):
                raise unsupported(name)
        return self


class StreamOptions(Fields):
    include_usage: bool | None = None


class JsonSchema(Fields):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    definition: dict[str, object] = Field({}, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def constraint(self) -> dict[str, object] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            message = "response_format.json_schema goes with type json_schema, and only with it"
            raise HttpError(400, message, param="response_format")
        if self.json_schema is not None:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class GenerationRequest(Fields):
    """What completions and chat completions share."""

    model: str | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: _Share | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    logit_bias: (
        dict[
            Annotated[str, Field(pattern=r"^[0-9]{1,10}$")],
            Annotated[float, Field(ge=-100, le=100)],
        ]
        | None
    ) = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: str | _Texts | None = None
    n: Annotated[int, Field(ge=1)] | None = None
    response_format: ResponseFormat | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    # Labels for the caller's own records, which have no bearing on a reply.
    user: str | None = None
    metadata: dict[str, str] | None = None
    safety_identifier: str | None = None

    # Requests share the prefix cache only if both of these agree. vLLM named the second.
    prompt_cache_key: str | None = None
    cache_salt: str | None = None

    # Beyond OpenAI's API, under the names that vLLM gave them.
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: _Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    ignore_eos: bool | None = None
    return_token_ids: bool | None = None

    def _sampling(
        self, default_tokens: int | None, logprobs: int | None, *, echo: bool = False
    ) -> Sampling:
        asked = (self.max_tokens, self.max_completion_tokens)
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return Sampling(
            max_tokens=min((most for most in asked if most is not None), default=default_tokens),
            temperature=self.temperature,
            top_k=None if self.top_k is None else max(self.top_k, 0),
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty or 0.0,
            frequency_penalty=self.frequency_penalty or 0.0,
            logit_bias={int(token): bias for token, bias in (self.logit_bias or {}).items()},
            seed=self.seed,
            stop=[text for text in stop if text],
            ignore_end_tokens=bool(self.ignore_eos),
            n=self.n or 1,
            logprobs=logprobs,
            prompt_logprobs=logprobs if echo else None,
            json_schema=self.response_format.constraint() if self.response_format else None,
        )


class CompletionRequest(GenerationRequest):
    prompt: str | _Texts | TokenIds | Annotated[list[TokenIds], Field(fail_fast=True)]
    echo: bool | None = None
    logprobs: _TopCount | None = None
    best_of: int | None = Field(None, description="Only a value equal to n, or 1.")

    def prompts(self) -> list[Prompt]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        several: list[Prompt] = [item for item in self.prompt if not isinstance(item, int)]
        return several or [[item for item in self.prompt if isinstance(item, int)]]

    def sampling(self) -> Sampling:
        if self.best_of not in (None, 1, self.n):
            raise unsupported("best_of")
        return self._sampling(_COMPLETION_TOKENS, self.logprobs, echo=bool(self.echo))


class TextPart(Fields):
    type: Literal["text"]
    text: str


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)]
    name: str | None = None
    type: Literal["text", "message"] | None = None
    parsed: object = Field(None, description="The openai client's own reading of `content`.")

    def for_template(self) -> dict[str, object]:
        """Chat templates know "system" but not its newer name, and want the content as text."""
        role = "system" if self.role == "developer" else self.role
        parts = self.content
        content = parts if isinstance(parts, str) else "\n".join(part.text for part in parts)
        return {"role": role, "content": content} | ({"name": self.name} if self.name else {})


class ChatRequest(GenerationRequest):
    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)]
    logprobs: bool | None = None
    top_logprobs: _TopCount | None = None
    add_generation_prompt: bool | None = None
    chat_template_kwargs: dict[str, object] | None = None

    def chat(self) -> Chat:
        return Chat(
            [message.for_template() for message in self.messages],
            add_generation_prompt=self.add_generation_prompt is not False,
            variables=self.chat_template_kwargs or {},
        )

    def sampling(self) -> Sampling:
        if self.top_logprobs and not self.logprobs:
            raise HttpError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        return self._sampling(None, (self.top_logprobs or 0) if self.logprobs else None)
