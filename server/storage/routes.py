"""/v1/states: reading a text once, and keeping the model's state after it under a name."""

import asyncio
from typing import Annotated, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from ssmrt.runtime import Chat, InputError, Sampling, State
from ssmrt.runtime.types.prompts import Prompt
from ssmrt.server.generation import Generation, Task
from ssmrt.server.http.bodies import body_schema
from ssmrt.server.http.errors import HttpError, OpenAIError
from ssmrt.server.openai_api.chat_requests import ChatMessage, ChatTool
from ssmrt.server.openai_api.requests import Fields, StateName, TokenIds
from ssmrt.server.service import Call
from ssmrt.server.storage.owners import states_of
from ssmrt.server.storage.shelves import Stamp, is_name

_BINARY = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}

router = APIRouter(
    prefix="/v1/states", tags=["Named state"], responses={"4XX": {"model": OpenAIError}}
)


class StateRequest(Fields):
    name: StateName
    model: str | None = None
    state: StateName | None = Field(None, description="A state to start from.")
    prompt: str | TokenIds | None = None
    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)] | None = None
    tools: Annotated[list[ChatTool], Field(fail_fast=True)] | None = None
    chat_template_kwargs: dict[str, object] | None = None
    cache_salt: str | None = None

    def task(self) -> Task:
        prompt: Prompt = self.prompt or ""
        if self.messages is not None:
            if self.prompt is not None:
                raise HttpError(400, "give a prompt or messages, not both", param="prompt")
            prompt = Chat(
                [message.for_template() for message in self.messages],
                tools=[tool.function.for_template() for tool in self.tools or ()] or None,
                add_generation_prompt=False,
                variables=self.chat_template_kwargs or {},
            )
        elif self.tools or self.chat_template_kwargs:
            raise HttpError(400, "tools and chat_template_kwargs need messages", param="messages")
        return Task(
            model=self.model,
            prompts=[prompt],
            sampling=Sampling(max_tokens=0),
            salts=(self.cache_salt, None),
            state=self.state,
            save_state=self.name,
        )


class StateEntry(BaseModel):
    object: Literal["state"] = "state"
    name: str
    bytes: int
    created: int

    @classmethod
    def of(cls, name: str, stamp: Stamp) -> "StateEntry":
        return cls(name=name, bytes=stamp.size, created=stamp.written_ns // 10**9)


class StateCard(StateEntry):
    model: str | None
    """A served model that can continue it, if there is one."""
    tokens: int
    messages: int


class StateList(BaseModel):
    object: Literal["list"] = "list"
    data: list[StateEntry]
    quota_bytes: int


class Deleted(BaseModel):
    object: Literal["state"] = "state"
    name: str
    deleted: bool = True


@router.post("", openapi_extra=body_schema(StateRequest))
async def create_state(request: Request) -> StateCard:
    call = Call(request)
    asked = await call.parse(StateRequest)
    if asked.state is not None and not (asked.model or asked.prompt or asked.messages):
        copied = await asyncio.to_thread(states_of(request).get, asked.state)
        asked = asked.model_copy(update={"model": _model_of(call, copied)})
    generation = await Generation.start(request, asked.task())
    async for _ in generation.chunks():
        pass
    assert generation.saved is not None
    return _card(call, asked.name, *generation.saved)


@router.get("")
async def list_states(request: Request) -> StateList:
    stamps = await asyncio.to_thread(states_of(request).stamps)
    entries = [StateEntry.of(name, stamps[name]) for name in sorted(stamps)]
    return StateList(data=entries, quota_bytes=Call(request).settings.state_quota_bytes)


@router.get("/{name}")
async def retrieve_state(name: str, request: Request) -> StateCard:
    states = states_of(request)
    found = await asyncio.to_thread(lambda: (states.stamp(name), states.get(name)))
    return _card(Call(request), name, *found)


@router.delete("/{name}")
async def delete_state(name: str, request: Request) -> Deleted:
    await asyncio.to_thread(states_of(request).remove, name)
    return Deleted(name=name)


@router.get("/{name}/content", response_class=Response, responses={200: {"content": _BINARY}})
async def download_state(name: str, request: Request) -> Response:
    """The file that `State.load` reads."""
    data = await asyncio.to_thread(states_of(request).read, name)
    return Response(data, media_type="application/octet-stream")


@router.post(
    "/{name}/content", openapi_extra={"requestBody": {"required": True, "content": _BINARY}}
)
async def upload_state(name: str, request: Request) -> StateCard:
    """Takes a download, or a file that `State.save` wrote."""
    call, states = Call(request), states_of(request)
    if not is_name(name):
        message = "a state's name has up to 128 letters, digits, dots, hyphens and underscores"
        raise HttpError(400, f"{message}, and begins with a letter or a digit", param="name")

    def store(data: bytes) -> StateCard:
        state = State.from_bytes(data, "the body")
        if (model := _model_of(call, state)) is None:
            raise InputError("this state was saved by a model that this server does not have")
        call.generator(model).check_state(state)
        if not all(np.isfinite(tensor).all() for tensor in state.tensors.values()):
            raise InputError("this state holds NaN or infinity; save it again")
        return _card(call, name, states.write(name, data, state), state)

    return await asyncio.to_thread(store, call.exchange.body)


def _model_of(call: Call, state: State) -> str | None:
    models = call.service.catalog.generators.items()
    return next((n for n, model in models if model.metadata.fingerprint == state.fingerprint), None)


def _card(call: Call, name: str, stamp: Stamp, state: State) -> StateCard:
    return StateCard(
        **dict(StateEntry.of(name, stamp)),
        model=_model_of(call, state),
        tokens=len(state.token_ids),
        messages=len(state.chat.messages) if state.chat else 0,
    )
