"""Calls in tags, where a string stands without quotes and only the schema tells 1 from "1".

<tool_call>
<function=f>
<parameter=a>
1
</parameter>
</function>
</tool_call>
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ssmrt.runtime.chat.formats.base import (
    Call,
    CallFormat,
    CallSink,
    bare_name,
    literal_values,
    named_arguments,
)
from ssmrt.runtime.chat.formats.strings import has_terminal, string_terminal
from ssmrt.runtime.chat.lark import Lark, quoted
from ssmrt.runtime.chat.literals import parse_literal, to_json
from ssmrt.runtime.chat.reader import Malformed, Reader, Reading, Write
from ssmrt.runtime.chat.tools import Parameter, Tool

_FUNCTION, _END_FUNCTION = "<function=", "</function>"
_PARAMETER, _END_PARAMETER = "<parameter=", "</parameter>"
_NULLS = ("null", "None")
_ANY_TEXT = "/(?s:.*)/"


@dataclass(frozen=True)
class XmlCalls(CallFormat):
    @property
    def markers(self) -> tuple[str, ...]:
        return self.open, self.close, _FUNCTION, _END_FUNCTION, _PARAMETER, _END_PARAMETER

    def read(self, reader: Reader, sink: CallSink) -> Reading[None]:
        yield from reader.expect(_FUNCTION)
        tool = sink.begin((yield from reader.field(">")))
        sink.write("{")
        separator = ""
        while (yield from reader.accept(_PARAMETER)):
            name = yield from reader.field(">")
            sink.write(f"{separator}{to_json(name)}: ")
            yield from _read_value(reader, sink, tool.parameters.get(name, tool.other_parameter))
            separator = ", "
        yield from reader.expect(_END_FUNCTION)
        sink.write("}")
        sink.end()

    def write(self, calls: Sequence[Call]) -> str:
        lines = []
        for name, arguments in calls:
            lines += [self.open, f"{_FUNCTION}{name}>"]
            for key, value in arguments.items():
                text = value if isinstance(value, str) else to_json(value)
                lines += [f"{_PARAMETER}{key}>", text, _END_PARAMETER]
            lines += [_END_FUNCTION, self.close]
        return "\n".join(lines)

    def grammar(self, lark: Lark, tools: Collection[Tool], parallel: bool) -> str:
        def function(tool: Tool) -> str:
            def argument(name: str, parameter: Parameter) -> str:
                value = _value_grammar(lark, tool, parameter)
                return lark.rule(lark.marker(_PARAMETER), name, quoted(">\n"), value, quoted("\n"))

            head = quoted(f"{bare_name(tool.name)}>\n")
            return f"{head} {named_arguments(lark, tool, argument)}"

        functions = lark.any_of(map(function, tools))
        call = lark.rule(lark.marker(_FUNCTION), functions, lark.marker(_END_FUNCTION))
        return self._one_to_a_block(lark, call, parallel)


def _read_value(reader: Reader, sink: CallSink, parameter: Parameter) -> Reading[None]:
    if parameter.types == {"string"} and _is_unquoted(parameter):  # perhaps a whole file
        sink.write('"')
        yield from _read_text(reader, lambda piece: sink.write(to_json(piece)[1:-1]))
        sink.write('"')
        return
    if sink.is_streaming and not _is_unquoted(parameter) and (yield from reader.sees(*'"[{')):
        yield from reader.json_value(sink.write)  # whatever tags its strings may hold
        yield from reader.expect(_END_PARAMETER)
        return
    pieces: list[str] = []
    yield from _read_text(reader, pieces.append)
    sink.write(to_json(_typed("".join(pieces), parameter)))


def _read_text(reader: Reader, write: Write) -> Reading[None]:
    """A value, without the line break on each side. It may mention its own closing tag."""
    if (yield from reader.has_more()) and reader.text[0] == "\n":
        reader.take(1)
    while (yield from reader.until(_END_PARAMETER, write)):
        gap = yield from reader.skip()
        yield from reader.expect(_END_PARAMETER)
        if (yield from reader.sees(_PARAMETER, _END_FUNCTION)) or reader.ended:
            write(gap.removesuffix("\n"))
            return
        write(gap + _END_PARAMETER)
    raise Malformed


def _typed(text: str, parameter: Parameter) -> object:
    if _is_unquoted(parameter):
        return None if text in _NULLS else text
    try:
        value = parse_literal(text)
    except Malformed:
        return text
    return value if parameter.admits_type_of(value) else text


def _is_unquoted(parameter: Parameter) -> bool:
    """Whether the argument is a string, or null, that a terminal can describe.

    A constrained call writes any other as JSON, quotes included, so no value has two readings.
    """
    return parameter.types - {"null"} == {"string"} and all(
        map(has_terminal, parameter.alternatives)
    )


def _value_grammar(lark: Lark, tool: Tool, parameter: Parameter) -> str:
    """A value and its closing tag. Unquoted text and its tag are one terminal, to end the text."""
    ending = quoted(f"\n{_END_PARAMETER}")
    if not _is_unquoted(parameter):
        return lark.rule(lark.any_of(literal_values(lark, tool, parameter)), ending)
    texts = [string_terminal(each) for each in parameter.alternatives if each["type"] == "string"]
    texts += map(quoted, _NULLS if "null" in parameter.types else ())
    without_tag = f"~({_ANY_TEXT} {quoted(_END_PARAMETER)} {_ANY_TEXT})"
    return lark.terminal(f"(({' | '.join(texts)}) & {without_tag}) {ending}")
