"""Writing a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable, Mapping

from ssmrt.runtime.chat.tools import Schema
from ssmrt.runtime.engine.sampling.constraints import ONE_LINE
from ssmrt.runtime.engine.sampling.schema_limits import check_patterns_and_refs
from ssmrt.runtime.errors import InputError

SPACE = r"/[ \n]{1,2}/?"
"""Between the parts of a call. Given free whitespace, a weak model writes nothing else."""

_MAX_CHARACTERS = 8 << 20


class Lark:
    """Collects definitions. Each method returns an expression to use in later ones."""

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._added_tokens = added_tokens
        self._lines: list[str] = []
        self._size = 0

    def __str__(self) -> str:
        return "\n".join(self._lines)

    def marker(self, text: str) -> str:
        """A token of its own if the tokenizer has one, as text never matches such a token."""
        token = self._added_tokens.get(text)
        return quoted(text) if token is None else f"<[{token}]>"

    def rule(self, *parts: str) -> str:
        return self._define("rule", " ".join(parts))

    def any_of(self, alternatives: Iterable[str]) -> str:
        return self.rule(" | ".join(alternatives))

    def terminal(self, expression: str) -> str:
        return self._define("TERMINAL", expression)

    def json(self, schema: Schema) -> str:
        check_patterns_and_refs(schema)
        return self.rule("%json", json.dumps(schema | {"x-guidance": ONE_LINE}))

    def _define(self, kind: str, expression: str) -> str:
        self._size += len(expression)
        if self._size > _MAX_CHARACTERS:
            raise InputError("the tools' schemas are too large to constrain a call; offer fewer")
        name = f"{kind}_{len(self._lines)}"
        self._lines.append(f"{name}: {expression}")
        return name


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
