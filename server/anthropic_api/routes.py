"""/v1/messages and /v1/messages/count_tokens."""

import secrets
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Literal

import pydantic_core
from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from ssmrt.runtime import Chat, Sampling, Usage
from ssmrt.server.anthropic_api.requests import CountRequest, MessagesRequest
from ssmrt.server.blocks import Block, BlockReader
from ssmrt.server.generation import Generation
from ssmrt.server.http.bodies import body_schema, unsupported
from ssmrt.server.http.errors import AnthropicError
from ssmrt.server.http.events import MAY_STREAM, Event, EventStream, typed_event
from ssmrt.server.service import Call

# Clients send a thinking block back only if it has a signature. There is nothing here to verify.
_SIGNATURE = "ssmrt"
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}

router = APIRouter(
    prefix="/v1/messages", tags=["Anthropic"], responses={"4XX": {"model": AnthropicError}}
)


class MessageUsage(BaseModel):
    input_tokens: int
    """Without those that were read from the cache."""
    output_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int = 0

    @classmethod
    def of(cls, usage: Usage) -> "MessageUsage":
        return cls(
            input_tokens=usage.prompt_tokens - usage.cached_tokens,
            output_tokens=usage.completion_tokens,
            cache_read_input_tokens=usage.cached_tokens,
        )


class Message(BaseModel):
    id: str
    type: Literal["message"] = "message"
    role: Literal["assistant"] = "assistant"
    model: str
    content: list[dict[str, object]]
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"] | None = None
    stop_sequence: str | None = None
    usage: MessageUsage


class TokenCount(BaseModel):
    input_tokens: int


@router.post(
    "", response_model=Message, responses=MAY_STREAM, openapi_extra=body_schema(MessagesRequest)
)
async def create_message(request: Request) -> Response:
    asked = await Call(request).parse(MessagesRequest)
    generation = await Generation.start(request, asked.task())
    is_hidden = asked.thinking is not None and asked.thinking.display == "omitted"
    reader = BlockReader(generation, with_reasoning=not is_hidden)
    message = Message(
        id=f"msg_{secrets.token_hex(12)}",
        model=generation.model,
        content=[],
        usage=MessageUsage.of(Usage(generation.requests[0].prompt_length, 0)),
    )
    if asked.stream:
        return EventStream(
            _events(message, reader, generation), error_name="error", keep_alive=True
        )
    await reader.read_all()
    _finish(message, reader, generation)
    message.content = [_block(block, _SIGNATURE) for block in reader.blocks]
    return Response(message.model_dump_json(), media_type="application/json")


@router.post("/count_tokens", openapi_extra=body_schema(CountRequest))
async def count_tokens(request: Request) -> TokenCount:
    call = Call(request)
    asked = await call.parse(CountRequest)
    if asked.state or asked.save_state:
        raise unsupported("state" if asked.state else "save_state")
    generator, [chat] = call.generator(asked.model), asked.task().prompts
    assert isinstance(chat, Chat)

    def count() -> int:
        generator.check(replace(chat, tool_choice="none"), Sampling())  # which needs no grammar
        return len(generator.encode(chat))

    return TokenCount(input_tokens=await call.tokenize(count))


async def _events(
    message: Message, reader: BlockReader, generation: Generation
) -> AsyncIterator[Event]:
    yield typed_event("message_start", message=message)
    async for what, block in reader.changes():
        if what == "start":
            yield typed_event("content_block_start", index=block.index, content_block=_block(block))
        elif what == "delta":
            kind, key = _DELTAS[block.kind]
            yield _delta(block, {"type": kind, key: block.pieces[-1]})
        else:
            if block.kind == "reasoning":
                yield _delta(block, {"type": "signature_delta", "signature": _SIGNATURE})
            yield typed_event("content_block_stop", index=block.index)
    _finish(message, reader, generation)
    ending = {"stop_reason": message.stop_reason, "stop_sequence": message.stop_sequence}
    yield typed_event("message_delta", delta=ending, usage=message.usage)
    yield typed_event("message_stop")


def _delta(block: Block, delta: dict[str, str]) -> Event:
    return typed_event("content_block_delta", index=block.index, delta=delta)


def _block(block: Block, signature: str = "") -> dict[str, object]:
    if block.call is not None:
        arguments = pydantic_core.from_json(block.text or "{}", allow_partial=True)
        return {
            "type": "tool_use",
            "id": block.call.id,
            "name": block.call.name,
            "input": arguments,
        }
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    return {"type": "text", "text": block.text}


def _finish(message: Message, reader: BlockReader, generation: Generation) -> None:
    message.usage = MessageUsage.of(generation.usage)
    if reader.last.finish_reason == "length":
        message.stop_reason = "max_tokens"
    elif any(block.call for block in reader.blocks):
        message.stop_reason = "tool_use"
    elif reader.last.stop_string in generation.sampling.stop:
        message.stop_reason, message.stop_sequence = "stop_sequence", reader.last.stop_string
    else:
        message.stop_reason = "end_turn"
