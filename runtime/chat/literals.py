"""Values as models write them in tool calls: JSON, or Python's spelling of the same."""

import json
import re

from ssmrt.runtime.chat.reader import Malformed

STRING = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'"""
"""A pattern for a string in either kind of quotes. It needs `re.DOTALL`."""

_WORDS = {"True": "true", "False": "false", "None": "null", "(": "[", ")": "]"}
_NOT_JSON = re.compile(rf"{STRING}|True|False|None|[()]|,(?=\s*[\])}}])|['\"].*", re.DOTALL)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|[ntrbf\\/'\"])")
_CONTROLS = dict(zip("ntrbf", "\n\t\r\b\f", strict=True))


def parse_literal(text: str) -> object:
    """Raises `Malformed` unless the text is a value that JSON can hold."""

    def as_json(match: re.Match[str]) -> str:
        if match[0][0] not in "'\"":
            return _WORDS.get(match[0], "")
        if not re.fullmatch(STRING, match[0], re.DOTALL):
            raise Malformed
        return json.dumps(unescape(match[0][1:-1]))

    try:
        value = json.loads(_NOT_JSON.sub(as_json, text))
    except (ValueError, RecursionError):
        raise Malformed from None
    to_json(value)
    return value


def to_json(value: object) -> str:
    """Raises `Malformed` for what a client could not read: NaN, infinity or half a character."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
    except (ValueError, RecursionError):
        raise Malformed from None


def unescape(text: str) -> str:
    """The inside of a string literal as text. As in Python, an unknown escape stays as it is."""

    def character(match: re.Match[str]) -> str:
        code = match[1]
        return chr(int(code[1:], 16)) if len(code) > 1 else _CONTROLS.get(code, code)

    halves = _ESCAPE.sub(character, text).encode("utf-16", "surrogatepass")
    return halves.decode("utf-16", "surrogatepass")
