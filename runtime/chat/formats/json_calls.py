"""Calls whose arguments are a JSON object."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ssmrt.runtime.chat.formats.base import Call, CallFormat, CallSink, bare_name
from ssmrt.runtime.chat.lark import SPACE, Lark, quoted
from ssmrt.runtime.chat.literals import parse_literal, to_json
from ssmrt.runtime.chat.reader import Malformed, Reader, Reading
from ssmrt.runtime.chat.tools import Tool

_ARGUMENT_KEYS = ("arguments", "parameters")
_INDENT = r"/[ \n]{1,16}/?"
_ID = "[A-Za-z0-9]{9}"


@dataclass(frozen=True)
class JsonCalls(CallFormat):
    """`<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>`, or a list in one block."""

    is_list: bool = False
    has_ids: bool = False
    """The model ends each call with an id of its own, which is not kept."""
    key: str = "arguments"

    def read(self, reader: Reader, sink: CallSink) -> Reading[None]:
        is_list = yield from reader.accept("[")
        yield from _read_call(reader, sink)
        while (yield from reader.accept(",")) or (yield from reader.sees("{")):
            yield from _read_call(reader, sink)
        if is_list:
            yield from reader.accept("]")

    def write(self, calls: Sequence[Call]) -> str:
        objects = [to_json({"name": name, self.key: arguments}) for name, arguments in calls]
        if self.is_list:
            return f"{self.open}[{', '.join(objects)}]{self.close}"
        return "\n".join(f"{self.open}\n{each}\n{self.close}" for each in objects)

    def grammar(self, lark: Lark, tools: Collection[Tool], parallel: bool) -> str:
        call = self._call(lark, tools)
        if not self.is_list:
            return self._one_to_a_block(lark, call, parallel)
        more = f'("," {_INDENT} {call})*' if parallel else ""
        listed = lark.rule('"["', _INDENT, call, more, _INDENT, '"]"')
        return self._one_to_a_block(lark, listed, parallel=False)

    def _call(self, lark: Lark, tools: Collection[Tool], before_name: str = "") -> str:
        named = lark.any_of(
            f'{quoted(to_json(tool.name))} "," {_INDENT} /"{self.key}": ?/ '
            + lark.json(tool.arguments_schema())
            for tool in tools
        )
        own_id = f'/, ?"id": ?"{_ID}"/?' if self.has_ids else ""
        return lark.rule('"{"', _INDENT, before_name, '/"name": ?/', named, own_id, SPACE, '"}"')


@dataclass(frozen=True)
class BareJsonCalls(JsonCalls):
    """A reply that is nothing but `{"name": "f", "parameters": {"a": 1}}`. `open` is optional."""

    @property
    def is_marked(self) -> bool:
        return False

    def begins(self, reader: Reader, names: Collection[str]) -> Reading[bool]:
        """Only a tool's name tells a call from an answer in JSON."""
        starts = ('{"name":', '{"type":"function","name":')
        heads = tuple(
            _without_space(opening + start + to_json(name))
            for opening in ("", self.open)
            for start in starts
            for name in names
        )
        while not (text := _without_space(reader.text)).startswith(heads):
            if reader.ended or not any(head.startswith(text) for head in heads):
                return False
            yield
        return True

    def read(self, reader: Reader, sink: CallSink) -> Reading[None]:
        yield from _read_call(reader, sink)
        yield from reader.accept(";")

    def write(self, calls: Sequence[Call]) -> str:
        return "; ".join(to_json({"name": name, self.key: arguments}) for name, arguments in calls)

    def grammar(self, lark: Lark, tools: Collection[Tool], parallel: bool) -> str:
        """These models were trained on one call to a turn."""
        return lark.rule(SPACE, self._call(lark, tools, r'/"type": ?"function",[ \n]{0,16}/?'))

    def opening(self, lark: Lark) -> str:
        return f"{lark.marker(self.open)}?"


@dataclass(frozen=True)
class NamedJsonCalls(CallFormat):
    """`[TOOL_CALLS]f[ARGS]{"a": 1}`, perhaps with `[CALL_ID]` and an id after the name."""

    @property
    def markers(self) -> tuple[str, ...]:
        return self.open, "[CALL_ID]", "[ARGS]"

    def read(self, reader: Reader, sink: CallSink) -> Reading[None]:
        sink.begin(re.sub(r"\[CALL_ID\].*", "", (yield from reader.field("[ARGS]"))))
        yield from reader.json_value(sink.write)
        sink.end()

    def write(self, calls: Sequence[Call]) -> str:
        return "".join(f"{self.open}{name}[ARGS]{to_json(arguments)}" for name, arguments in calls)

    def grammar(self, lark: Lark, tools: Collection[Tool], parallel: bool) -> str:
        middle = lark.rule(f"({lark.marker('[CALL_ID]')} /{_ID}/)?", lark.marker("[ARGS]"))
        call = lark.any_of(
            f"{quoted(bare_name(tool.name))} {middle} {lark.json(tool.arguments_schema())}"
            for tool in tools
        )
        return self._one_to_a_block(lark, call, parallel)


def _read_call(reader: Reader, sink: CallSink) -> Reading[None]:
    """The keys may come in any order. Arguments that precede the name wait for it."""
    yield from reader.expect("{")
    is_named = False
    early: list[str] = []
    while True:
        key = yield from _read_string(reader)
        yield from reader.expect(":")
        if key == "name" and not is_named:
            sink.begin((yield from _read_string(reader)))
            sink.write("".join(early))
            is_named = True
        elif key in _ARGUMENT_KEYS:
            yield from reader.json_value(sink.write if is_named else early.append)
        else:
            yield from reader.json_value(lambda _: None)
        if not (yield from reader.accept(",")):
            break
    yield from reader.expect("}")
    if not is_named:
        raise Malformed
    sink.end()


def _read_string(reader: Reader) -> Reading[str]:
    if not (yield from reader.sees('"')):
        raise Malformed
    pieces: list[str] = []
    yield from reader.json_value(pieces.append)
    return str(parse_literal("".join(pieces)))


def _without_space(text: str) -> str:
    return "".join(text.split())
