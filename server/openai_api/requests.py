"""The requests of OpenAI's API. A field is honoured or refused; none is quietly dropped."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, Literal, Self, TypeVar

import pydantic_core
from pydantic import ConfigDict, Field, model_validator

from ssmrt.runtime import Sampling
from ssmrt.runtime.remote.tensor_wire import Message
from ssmrt.runtime.types.prompts import Prompt
from ssmrt.runtime.types.sampling import DefaultMaxTokens
from ssmrt.server.generation import Task
from ssmrt.server.http.bodies import unknown, unsupported
from ssmrt.server.http.errors import HttpError
from ssmrt.server.storage.shelves import NAME_PATTERN

_Value = TypeVar("_Value")

_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions

# Labels, and advice on caching and scheduling. None of them can change a reply.
_HINTS = {
    *("cache_control", "prompt_cache_breakpoint", "prompt_cache_options", "prompt_cache_retention"),
    *("metadata", "provider_specific_fields", "request_id", "safety_identifier", "user"),
    *("include_obfuscation", "prediction", "priority", "service_tier", "store"),
}

# Features that we lack, each with the values that ask for nothing. Clients send these by habit.
_ASKS_NOTHING: dict[str, tuple[object, ...]] = {
    "audio": (),
    "background": (False,),
    "continuous_usage_stats": (False,),
    "conversation": (),
    "defer_loading": (False,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "parallel_tool_calls": (False, True),
    "reasoning_effort": ("none",),
    "refusal": ("",),
    "skip_special_tokens": (True,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "truncation": ("disabled",),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
}

Count = Annotated[int, Field(ge=0)]
TopCount = Annotated[int, Field(ge=0, le=20)]
Texts = Annotated[list[str], Field(fail_fast=True)]
TokenIds = Annotated[list[int], Field(fail_fast=True)]
StateName = Annotated[str, Field(pattern=NAME_PATTERN)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]


class Fields(Message):
    """Takes an undeclared field only if it is null, a hint, or asks for nothing."""

    model_config = ConfigDict(extra="allow", json_schema_extra={"additionalProperties": False})
    hints: ClassVar[Collection[str]] = ()
    """This object's own, beside those that may stand anywhere."""

    @model_validator(mode="after")
    def _refuse_the_rest(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if value is None or name in _HINTS or name in self.hints:
                continue
            if name not in _ASKS_NOTHING:
                declared = (field.alias or key for key, field in type(self).model_fields.items())
                raise unknown(name, [*declared, *_HINTS])
            if value not in _ASKS_NOTHING[name]:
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


class StructuredOutputs(Fields):
    definition: dict[str, object] | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Texts | None = None
    grammar: str | None = None


class Options(Fields):
    """What every API that generates text takes, whether or not its own definition has it."""

    model: str | None = None
    stream: bool | None = None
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

    # Requests share the prefix cache only if both of these agree. vLLM named the second.
    prompt_cache_key: str | None = None
    cache_salt: str | None = None

    state: StateName | None = Field(None, description="A named state that the prompt follows.")
    save_state: StateName | None = Field(None, description="Keeps the state after the reply.")

    # Beyond OpenAI's API, under the names that vLLM gave them.
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: _Share | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    ignore_eos: bool | None = None
    min_tokens: Count | None = None
    stop_token_ids: Annotated[list[Count], Field(max_length=1024, fail_fast=True)] | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, object] | str | None = None
    guided_regex: str | None = None
    guided_choice: Texts | None = None
    guided_grammar: str | None = None

    def _task(self, prompts: Sequence[Prompt], sampling: Sampling) -> Task:
        return Task(
            model=self.model,
            prompts=prompts,
            sampling=sampling,
            salts=(self.cache_salt, self.prompt_cache_key),
            state=self.state,
            save_state=self.save_state,
        )

    def _sampling(
        self, max_tokens: int | None, stop: Sequence[str] | None, schema: dict[str, object] | None
    ) -> Sampling:
        newer = self.structured_outputs or StructuredOutputs(json=None)
        any_object = {"type": "object"} if newer.json_object else None
        schemas = map(_as_schema, (schema, newer.definition, any_object, self.guided_json))
        return Sampling(
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_k=None if self.top_k is None else max(self.top_k, 0),
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty or 0.0,
            frequency_penalty=self.frequency_penalty or 0.0,
            logit_bias={int(token): bias for token, bias in (self.logit_bias or {}).items()},
            seed=self.seed,
            stop=[text for text in stop or () if text],
            stop_token_ids=self.stop_token_ids or (),
            ignore_end_tokens=bool(self.ignore_eos),
            min_tokens=self.min_tokens or 0,
            json_schema=_only("JSON schema", *schemas),
            regex=_only("regex", newer.regex, self.guided_regex),
            choice=_only("choice", newer.choice, self.guided_choice),
            grammar=_only("grammar", newer.grammar, self.guided_grammar),
        )


class GenerationRequest(Options):
    """What completions and chat completions share."""

    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: str | Texts | None = None
    n: Annotated[int, Field(ge=1)] | None = None
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None

    def _openai_sampling(self, default_tokens: int | None, logprobs: int | None) -> Sampling:
        asked = (self.max_tokens, self.max_completion_tokens)
        sampling = self._sampling(
            min((most for most in asked if most is not None), default=default_tokens),
            [self.stop] if isinstance(self.stop, str) else self.stop,
            self.response_format.constraint() if self.response_format else None,
        )
        return replace(sampling, n=self.n or 1, logprobs=logprobs)


class CompletionRequest(GenerationRequest):
    prompt: str | Texts | TokenIds | Annotated[list[TokenIds], Field(fail_fast=True)]
    echo: bool | None = None
    logprobs: TopCount | None = None
    best_of: int | None = Field(None, description="Only a value equal to n, or 1.")

    def task(self) -> Task:
        if self.best_of not in (None, 1, self.n):
            raise unsupported("best_of")
        if self.echo and self.state:
            raise HttpError(400, "echo cannot be combined with state; leave it out", param="echo")
        default_tokens = DefaultMaxTokens(max(_COMPLETION_TOKENS, self.min_tokens or 0))
        sampling = self._openai_sampling(default_tokens, self.logprobs)
        scored = replace(sampling, prompt_logprobs=self.logprobs if self.echo else None)
        return self._task(self._prompts(), scored)

    def _prompts(self) -> list[Prompt]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        several: list[Prompt] = [item for item in self.prompt if not isinstance(item, int)]
        return several or [[item for item in self.prompt if isinstance(item, int)]]


def _only(what: str, *values: _Value | None) -> _Value | None:
    if len(given := [value for value in values if value is not None]) > 1:
        raise HttpError(400, f"the request has more than one {what}; give one")
    return given[0] if given else None


def _as_schema(schema: Mapping[str, object] | str | None) -> Mapping[str, object] | None:
    """vLLM also takes a schema as JSON text."""
    if not isinstance(schema, str):
        return schema
    with contextlib.suppress(ValueError):
        if isinstance(parsed := pydantic_core.from_json(schema), dict):
            return parsed
    raise HttpError(400, "a JSON schema in a string must be a JSON object")
