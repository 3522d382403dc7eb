"""Calls that look like Python: `<|tool_call_start|>[f(a=1), g(b='x')]<|tool_call_end|>`.

Python's own parser will not do. Names may hold hyphens or be keywords, values may be JSON, and
templates put strings between quotes without escaping them.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ssmrt.runtime.chat.formats.base import (
    NAME,
    Call,
    CallFormat,
    CallSink,
    bare_name,
    literal_values,
    named_arguments,
)
from ssmrt.runtime.chat.formats.strings import has_terminal, string_terminal
from ssmrt.runtime.chat.lark import Lark, quoted
from ssmrt.runtime.chat.literals import STRING, parse_literal, to_json, unescape
from ssmrt.runtime.chat.reader import Malformed, Reader, Reading
from ssmrt.runtime.chat.tools import Parameter, Tool

_CALL = re.compile(rf"[\s,]*({NAME})\(")
_KEY = re.compile(rf"[\s,]*({NAME})\s*=\s*")
_CALL_END = re.compile(r"[\s,]*\)")
# A string ends at the first quote after which the calls can go on.
_AFTER_ARGUMENT = rf"\s*,\s*{NAME}\s*=|[\s,]*\)[\s,]*(?:\Z|{NAME}\()"
_QUOTED = re.compile(rf"""(['"])((?:[^\\]|\\.)*?)\1(?={_AFTER_ARGUMENT})""", re.DOTALL)
_STRUCTURE = re.compile(rf"""{STRING}|[\[\](){{}},'"]""", re.DOTALL)
_SINGLE_QUOTED = r"/'([^'\\]|\\[\\'nrt])*'/"
_UNESCAPED = r"/[^'\\]*/"
_MAX_TAGS_IN_STRINGS = 8


@dataclass(frozen=True)
class PythonCalls(CallFormat):
    is_list: bool = True
    """If not, each call has a line of its own."""

    def read(self, reader: Reader, sink: CallSink) -> Reading[None]:
        """Where a string ends shows only in what follows, so the block is read whole."""
        pieces: list[str] = []
        for _ in range(_MAX_TAGS_IN_STRINGS):
            is_closed = yield from reader.until(self.close, pieces.append)
            if calls := _parse("".join(pieces)):
                for name, arguments in calls:
                    sink.begin(name)
                    sink.write(to_json(arguments))
                    sink.end()
                return
            if not is_closed:
                break
            pieces += [(yield from reader.skip()), reader.take(len(self.close))]
        raise Malformed

    def write(self, calls: Sequence[Call]) -> str:
        def spell(value: object) -> str:
            return repr(value) if value is None or isinstance(value, bool) else to_json(value)

        written = [
            f"{name}({', '.join(f'{key}={spell(value)}' for key, value in arguments.items())})"
            for name, arguments in calls
        ]
        block = f"[{', '.join(written)}]" if self.is_list else "\n".join(written)
        return self.open + block + self.close

    def grammar(self, lark: Lark, tools: Collection[Tool], parallel: bool) -> str:
        def function(tool: Tool) -> str:
            def argument(name: str, parameter: Parameter) -> str:
                values = [*literal_values(lark, tool, parameter), *_single_quoted(lark, parameter)]
                return lark.rule(name, '"="', lark.any_of(values))

            arguments = named_arguments(lark, tool, argument, separator="/, ?/")
            return f'{quoted(bare_name(tool.name) + "(")} {arguments} ")"'

        call = lark.any_of(map(function, tools))
        separator = "/, ?/" if self.is_list else quoted("\n")
        calls = f"{call} ({separator} {call})*" if parallel else call
        block = lark.rule(f'"[" {calls} "]"' if self.is_list else calls)
        return self._one_to_a_block(lark, block, parallel=False)


def _single_quoted(lark: Lark, parameter: Parameter) -> list[str]:
    """Python's usual quotes. Escapes count as characters, so only a free string may have them."""
    found = []
    for each in parameter.alternatives:
        if each == {"type": "string"}:
            found.append(_SINGLE_QUOTED)
        elif each["type"] == "string" and has_terminal(each):
            found.append(lark.terminal(f""""'" ({string_terminal(each)} & {_UNESCAPED}) "'" """))
    return found


def _parse(block: str) -> list[Call]:
    """Empty if the block is malformed."""
    text, at, calls = block.strip(), 0, []
    if text.startswith("["):
        text = text[1:].removesuffix("]")
    try:
        while head := _CALL.match(text, at):
            arguments, at = {}, head.end()
            while key := _KEY.match(text, at):
                arguments[key[1]], at = _value(text, key.end())
            if not (end := _CALL_END.match(text, at)):
                return []
            calls.append(Call(head[1], arguments))
            at = end.end()
    except Malformed:
        return []
    return [] if text[at:].strip(", \n") else calls


def _value(text: str, start: int) -> tuple[object, int]:
    """The value that begins at `start`, and where it ends."""
    if string := _QUOTED.match(text, start):
        return unescape(string[2]), string.end()
    depth = 0
    for mark in _STRUCTURE.finditer(text, start):
        if mark[0] in ("'", '"'):
            break
        if depth == 0 and mark[0] in (",", ")"):
            return parse_literal(text[start : mark.start()]), mark.start()
        depth += (mark[0] in ("(", "[", "{")) - (mark[0] in (")", "]", "}"))
    raise Malformed
