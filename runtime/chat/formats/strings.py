"""A string's schema as a terminal, for the formats that do not write strings as JSON does."""

import re

import llguidance

from ssmrt.runtime.chat.lark import quoted
from ssmrt.runtime.chat.tools import Schema, is_simple

_UNANCHORED = re.compile(r"(?:\\.|\[\^|[^\\^$])*", re.DOTALL)


def has_terminal(schema: Schema) -> bool:
    return is_simple(schema) and "format" not in schema and _pattern(schema) is not None


def string_terminal(schema: Schema) -> str:
    least, most = (schema.get(key) for key in ("minLength", "maxLength"))
    counts = f"{least if type(least) is int else 0},{most if type(most) is int else ''}"
    conditions = [f"/(?s:.{{{counts}}})/"]
    if "enum" in schema:
        conditions.append(f"({' | '.join(map(quoted, schema['enum']))})")
    if pattern := _pattern(schema):
        conditions.append(f"/{llguidance.regex_to_lark(pattern, 'dw')}/")
    return f"({' & '.join(conditions)})"


def _pattern(schema: Schema) -> str | None:
    """The schema's pattern as one for the whole string; None if it has anchors in its middle."""
    if "pattern" not in schema:
        return ""
    pattern = str(schema["pattern"])
    inner = pattern.removeprefix("^").removesuffix("$")
    if not _UNANCHORED.fullmatch(inner):
        return None
    before, after = ("" if at else "(?s:.*)" for at in (pattern[:1] == "^", pattern[-1:] == "$"))
    return f"{before}(?:{inner}){after}"
