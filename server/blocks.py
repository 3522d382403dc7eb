"""A chat's reply as blocks, one after another: how the Responses and Messages APIs both see it."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ssmrt.runtime import Chunk, ToolCall
from ssmrt.server.generation import Generation

Kind = Literal["reasoning", "content", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call: ToolCall | None
    pieces: list[str] = field(default_factory=list)
    is_cut: bool = False
    """Whether the reply ran out of tokens in this block."""

    @property
    def text(self) -> str:
        """So far. For a call, its arguments."""
        return "".join(self.pieces)


class Change(NamedTuple):
    what: Literal["start", "delta", "stop"]
    block: Block


class BlockReader:
    """Reads a generation of one reply. A delta is the last of its block's `pieces`."""

    def __init__(self, generation: Generation, *, with_reasoning: bool = True) -> None:
        self.blocks: list[Block] = []
        self.last = Chunk()
        self._generation, self._with_reasoning = generation, with_reasoning

    async def changes(self) -> AsyncIterator[Change]:
        block: Block | None = None
        async for chunk in self._generation.chunks():
            self.last = chunk
            for kind, call, piece in self._pieces(chunk):
                is_same_call = call is None or (block and block.call and block.call.id == call.id)
                if block is None or block.kind != kind or not is_same_call:
                    if block is not None:
                        yield Change("stop", block)
                    self.blocks.append(block := Block(len(self.blocks), kind, call))
                    yield Change("start", block)
                if piece:
                    block.pieces.append(piece)
                    yield Change("delta", block)
        if block is not None:
            block.is_cut = self.last.finish_reason == "length"
            yield Change("stop", block)

    async def read_all(self) -> None:
        async for _ in self.changes():
            pass

    def _pieces(self, chunk: Chunk) -> list[tuple[Kind, ToolCall | None, str]]:
        pieces: list[tuple[Kind, ToolCall | None, str]] = []
        if chunk.reasoning and self._with_reasoning:
            pieces.append(("reasoning", None, chunk.reasoning))
        if chunk.content:
            pieces.append(("content", None, chunk.content))
        return [*pieces, *(("call", call, call.arguments) for call in chunk.tool_calls)]
