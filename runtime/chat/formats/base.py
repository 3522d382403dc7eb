"""What every format of tool calls provides."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ssmrt.runtime.chat.lark import SPACE, Lark, quoted
from ssmrt.runtime.chat.reader import Reader, Reading
from ssmrt.runtime.chat.tools import Parameter, Tool, is_simple
from ssmrt.runtime.errors import InputError

NAME = r"""[^\s=,()<>\[\]'"]+"""
"""A pattern for the name of a tool or an argument, where it stands without quotes."""

_OTHER_NAME = "/[A-Za-z_][A-Za-z0-9_]{0,63}/"
_PYTHON_WORDS = {"boolean": (True, False), "null": (None,)}


class Call(NamedTuple):
    name: str
    arguments: Mapping[str, object]


class CallSink(Protocol):
    """Takes calls as they are read. Each method raises `Malformed` if the call cannot be used."""

    @property
    def is_streaming(self) -> bool:
        """Whether a grammar holds the open call, which can then be trusted as it comes."""

    def begin(self, name: str) -> Tool: ...

    def write(self, arguments: str) -> None:
        """The next piece of the arguments' JSON."""

    def end(self) -> None: ...


@dataclass(frozen=True)
class CallFormat(ABC):
    """One way to write tool calls. A block runs from `open` to `close`, and holds one or more."""

    open: str
    close: str = ""
    hint: str | None = None
    """Text by which to know the format in a template that offers tools but renders no calls."""

    @property
    def markers(self) -> tuple[str, ...]:
        """The strings that a tokenizer may have as special tokens."""
        return self.open, self.close

    @property
    def is_marked(self) -> bool:
        """Whether a block can be told from text, and so may follow some."""
        return True

    def begins(self, reader: Reader, names: Collection[str]) -> Reading[bool]:
        """Whether a block comes next. Takes nothing."""
        return (yield from reader.sees(self.open))

    @abstractmethod
    def read(self, reader: Reader, sink: CallSink) -> Reading[None]:
        """Reads what lies between `open` and `close`."""

    @abstractmethod
    def write(self, calls: Sequence[Call]) -> str:
        """The blocks for these calls."""

    @abstractmethod
    def grammar(self, lark: Lark, tools: Collection[Tool], parallel: bool) -> str:
        """All the calls of a reply, from just after the first `open`."""

    def opening(self, lark: Lark) -> str:
        return lark.marker(self.open)

    def _one_to_a_block(self, lark: Lark, call: str, parallel: bool) -> str:
        block = lark.rule(SPACE, call, *([SPACE, lark.marker(self.close)] if self.close else []))
        if not parallel:
            return block
        return lark.rule(block, f"({SPACE} {lark.marker(self.open)} {block})*", SPACE)


def bare_name(name: str) -> str:
    if not re.fullmatch(NAME, name):
        raise InputError(f"this model's tool calls cannot hold the name {name!r:.80}; rename it")
    return name


def named_arguments(
    lark: Lark, tool: Tool, argument: Callable[[str, Parameter], str], separator: str = ""
) -> str:
    """The arguments in the schema's order. `argument` is given the expression for a name."""
    tool.require_separable()
    # `first` matches the remaining arguments if none came before them, and `later` if one did.
    first = later = '""'
    if tool.takes_other_arguments and not tool.parameters:
        other = argument(_OTHER_NAME, tool.other_parameter)
        return lark.rule(f"({other} ({separator} {other})*)?")
    for name, parameter in reversed(tool.parameters.items()):
        if parameter.schema is False and not parameter.is_required:
            continue
        own = argument(quoted(bare_name(name)), parameter)
        if parameter.is_required:
            first, later = lark.rule(own, later), lark.rule(separator, own, later)
        else:
            first = lark.any_of([f"{own} {later}", first])
            later = lark.rule(f"({separator} {own})?", later)
    return first


def literal_values(lark: Lark, tool: Tool, parameter: Parameter) -> list[str]:
    """The argument as JSON, and as True, False or None where those fit."""
    words = [
        quoted(repr(value))
        for each in filter(is_simple, parameter.alternatives)
        for value in _PYTHON_WORDS.get(each["type"], ())
        if value in each.get("enum", [value])
    ]
    return [lark.json(tool.schema_of(parameter)), *words]
