"""A reply's blocks as a response's items and events."""

import itertools
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, Literal

from pydantic import BaseModel

from ssmrt.runtime import SsmrtError, Usage
from ssmrt.server.blocks import Block, BlockReader
from ssmrt.server.generation import Generation
from ssmrt.server.http.errors import as_http
from ssmrt.server.http.events import Event, typed_event
from ssmrt.server.responses_api.requests import ResponseRequest

_ITEM_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_ECHOED = {
    *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls"),
    *("previous_response_id", "reasoning", "temperature", "text", "tool_choice", "tools", "top_p"),
}


class ResponseUsage(BaseModel):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int

    @classmethod
    def of(cls, usage: Usage) -> "ResponseUsage":
        return cls(
            input_tokens=usage.prompt_tokens,
            input_tokens_details={"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            output_tokens=usage.completion_tokens,
            output_tokens_details={"reasoning_tokens": usage.reasoning_tokens},
            total_tokens=usage.prompt_tokens + usage.completion_tokens,
        )


class ResponseObject(BaseModel):
    id: str
    object: Literal["response"] = "response"
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"] = "in_progress"
    error: dict[str, str] | None = None
    incomplete_details: dict[str, str] | None = None
    output: list[dict[str, Any]] = []
    usage: ResponseUsage | None = None
    store: bool

    # As the request gave them.
    instructions: str | None = None
    max_output_tokens: int | None = None
    metadata: dict[str, str] = {}
    parallel_tool_calls: bool = True
    previous_response_id: str | None = None
    reasoning: dict[str, str] | None = None
    temperature: float | None = None
    text: dict[str, Any] = {"format": {"type": "text"}}
    tool_choice: str | dict[str, Any] = "auto"
    tools: list[dict[str, Any]] = []
    top_p: float | None = None


class ResponseWriter:
    """Reasoning goes out as its item's content, or as its summary if the request asks for one."""

    def __init__(self, asked: ResponseRequest, generation: Generation, *, store: bool) -> None:
        self.response = ResponseObject(
            id=f"resp_{secrets.token_hex(16)}",
            created_at=int(time.time()),
            model=generation.model,
            store=store,
            **asked.model_dump(include=_ECHOED, by_alias=True, exclude_none=True),
        )
        self._generation, self._reader = generation, BlockReader(generation)
        self._summarises = asked.reasoning is not None and asked.reasoning.summary is not None
        self._numbers = itertools.count()

    async def read_all(self) -> None:
        await self._reader.read_all()
        self._finish()

    async def events(self, on_finish: Callable[[], Awaitable[None]]) -> AsyncIterator[Event]:
        """`on_finish` precedes the last event, after which a client may refer to the reply."""
        response = self.response
        yield self._event("response.created", response=response)
        yield self._event("response.in_progress", response=response)
        try:
            async for what, block in self._reader.changes():
                write = {"start": self._start, "delta": self._delta, "stop": self._stop}[what]
                for event in write(block):
                    yield event
            self._finish()
            await on_finish()
        except SsmrtError as error:
            response.status = "failed"
            code = "server_error" if as_http(error).status >= 500 else "invalid_prompt"
            response.error = {"code": code, "message": str(error)}
            yield self._event("response.failed", response=response)
            raise
        yield self._event(f"response.{response.status}", response=response)

    def _finish(self) -> None:
        response, is_cut = self.response, self._reader.last.finish_reason == "length"
        response.output = [self._item(block, is_done=True) for block in self._reader.blocks]
        response.usage = ResponseUsage.of(self._generation.usage)
        response.status = "incomplete" if is_cut else "completed"
        response.incomplete_details = {"reason": "max_output_tokens"} if is_cut else None

    def _start(self, block: Block) -> Iterator[Event]:
        item = self._item(block, is_done=False)
        yield self._event("response.output_item.added", output_index=block.index, item=item)
        if block.call is None:
            yield self._in_block(block, f"{self._part_name(block)}.added", part=self._part(block))

    def _delta(self, block: Block) -> Iterator[Event]:
        logprobs: dict[str, object] = {"logprobs": []} if block.kind == "content" else {}
        yield self._in_block(
            block, f"{self._text_name(block)}.delta", delta=block.pieces[-1], **logprobs
        )

    def _stop(self, block: Block) -> Iterator[Event]:
        done = f"{self._text_name(block)}.done"
        if block.call is not None:
            yield self._in_block(block, done, name=block.call.name, arguments=block.text)
        else:
            logprobs: dict[str, object] = {"logprobs": []} if block.kind == "content" else {}
            yield self._in_block(block, done, text=block.text, **logprobs)
            yield self._in_block(block, f"{self._part_name(block)}.done", part=self._part(block))
        item = self._item(block, is_done=True)
        yield self._event("response.output_item.done", output_index=block.index, item=item)

    def _item(self, block: Block, *, is_done: bool) -> dict[str, object]:
        status = "in_progress" if not is_done else "incomplete" if block.is_cut else "completed"
        item = {"id": self._item_id(block), "status": status}
        if (call := block.call) is not None:
            called = {"call_id": call.id, "name": call.name, "arguments": block.text}
            return {"type": "function_call", **item, **called}
        parts = [self._part(block)] if is_done else []
        if block.kind == "content":
            return {"type": "message", **item, "role": "assistant", "content": parts}
        if self._summarises:
            return {"type": "reasoning", **item, "summary": parts}
        return {"type": "reasoning", **item, "summary": [], "content": parts}

    def _part(self, block: Block) -> dict[str, object]:
        if block.kind == "content":
            return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
        return {
            "type": "summary_text" if self._summarises else "reasoning_text",
            "text": block.text,
        }

    def _is_summary(self, block: Block) -> bool:
        return block.kind == "reasoning" and self._summarises

    def _part_name(self, block: Block) -> str:
        return "reasoning_summary_part" if self._is_summary(block) else "content_part"

    def _text_name(self, block: Block) -> str:
        if block.kind == "reasoning":
            return "reasoning_summary_text" if self._summarises else "reasoning_text"
        return "output_text" if block.call is None else "function_call_arguments"

    def _item_id(self, block: Block) -> str:
        """It holds the response's id, so that a reference to it can be looked up."""
        return (
            f"{_ITEM_PREFIXES[block.kind]}_{self.response.id.removeprefix('resp_')}_{block.index}"
        )

    def _in_block(self, block: Block, name: str, /, **fields: object) -> Event:
        if block.call is None:
            fields["summary_index" if self._is_summary(block) else "content_index"] = 0
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return self._event(f"response.{name}", **place, **fields)

    def _event(self, kind: str, /, **fields: object) -> Event:
        return typed_event(kind, sequence_number=next(self._numbers), **fields)


def response_id_of(item_id: str) -> str:
    return f"resp_{item_id.partition('_')[2].partition('_')[0]}"
