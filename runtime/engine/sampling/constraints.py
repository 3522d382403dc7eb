"""A JSON schema, a regex, a choice or a grammar, in the form that llguidance compiles."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from ssmrt.runtime.engine.sampling.schema_limits import (
    MAX_PATTERN_LENGTH,
    MAX_SCHEMA_BYTES,
    check_patterns_and_refs,
    schema_text,
)
from ssmrt.runtime.errors import InputError, printable
from ssmrt.runtime.types.sampling import Sampling

MAX_GRAMMAR_LENGTH = 1 << 16  # GBNF is translated in this process, in Python

# Given free whitespace, a weak model writes nothing else.
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


@dataclass(frozen=True)
class Constraint:
    subject: str
    """What an error calls it."""
    grammars: tuple[Mapping[str, object], ...]
    """The first is the whole, and may refer to the others by name."""

    @classmethod
    def of(cls, sampling: Sampling) -> Self | None:
        """Raises `InputError` past the limits that can be checked without compiling."""
        if sampling.json_schema is not None:
            return cls.of_schema(sampling.json_schema)
        if sampling.regex is not None:
            _check_length("regex", sampling.regex, MAX_PATTERN_LENGTH)
            escaped = llguidance.regex_to_lark(sampling.regex, "dw")
            return cls.of_lark("regex", f"start: /{escaped}/")
        if sampling.choice is not None:
            choices = " | ".join(json.dumps(text, ensure_ascii=False) for text in sampling.choice)
            _check_length("choice", choices, MAX_SCHEMA_BYTES)
            return cls.of_lark("choice", f"start: CHOICE\nCHOICE: {choices}")
        if sampling.grammar is not None:
            _check_length("grammar", sampling.grammar, MAX_GRAMMAR_LENGTH)
            try:
                return cls.of_lark("grammar", any_to_lark(sampling.grammar))
            except Exception as error:  # noqa: BLE001 (the library raises plain Exception)
                reason = printable(str(error).partition("\n")[0])
                raise InputError(f"grammar is neither GBNF nor Lark: {reason}") from None
        return None

    @classmethod
    def of_schema(cls, schema: Mapping[str, object]) -> Self:
        checked = json.loads(schema_text(schema))
        check_patterns_and_refs(checked)
        own = checked.get("x-guidance")
        options = (own if isinstance(own, dict) else {}) | ONE_LINE
        return cls("json_schema", ({"json_schema": checked | {"x-guidance": options}},))

    @classmethod
    def of_lark(cls, subject: str, lark: str, content: "Constraint | None" = None) -> Self:
        """The grammar knows `content` as `@content`."""
        named = [{"name": "content", **content.grammars[0]}] if content else []
        return cls(subject, ({"lark_grammar": lark}, *named))

    def __str__(self) -> str:
        return json.dumps({"grammars": self.grammars})


def _check_length(name: str, text: str, limit: int) -> None:
    if len(text) > limit:
        raise InputError(f"{name} has {len(text)} characters and the limit is {limit}; shorten it")
