"""The limits on a JSON schema that can be checked by reading it."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from ssmrt.runtime.errors import InputError

MAX_SCHEMA_BYTES = 1 << 20
MAX_PATTERN_LENGTH = 8192
MAX_REF_DEPTH = 128

# llguidance reads every number as a float64, which holds the integers only up to here.
_LARGEST_EXACT = 2**53
_LONG_NUMBER = re.compile(r"\d{16}")
_INWARDS = {
    **dict.fromkeys(("minimum", "exclusiveMinimum"), math.inf),
    **dict.fromkeys(("maximum", "exclusiveMaximum"), -math.inf),
}


def schema_text(schema: Mapping[str, object]) -> str:
    """The schema as compact JSON. Raises `InputError` if it is not JSON or is too large."""
    try:
        text = json.dumps(dict(schema), allow_nan=False, ensure_ascii=False, separators=(",", ":"))
        size = len(text.encode())
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"json_schema is not valid JSON: {error!s:.200}") from None
    if size > MAX_SCHEMA_BYTES:
        raise InputError(
            f"json_schema has {size} bytes and the limit is {MAX_SCHEMA_BYTES}; shorten it"
        )
    return _with_exact_numbers(text) if _LONG_NUMBER.search(text) else text


def _with_exact_numbers(text: str) -> str:
    """A bound that a float64 cannot hold moves inwards, and a value that must match is refused."""

    def is_inexact(value: object) -> bool:
        if isinstance(value, dict | list):
            return any(map(is_inexact, value.values() if isinstance(value, dict) else value))
        return type(value) is int and abs(value) > _LARGEST_EXACT

    def exact(node: dict[str, Any]) -> dict[str, Any]:
        for key, value in node.items():
            is_schema = key != "const" and isinstance(value, dict)  # of a property of this name
            if key in ("const", "enum", "multipleOf") and not is_schema and is_inexact(value):
                raise InputError(f"json_schema's {key} has an integer beyond 2^53; use a string")
            if key in _INWARDS and type(value) is int and is_inexact(value):
                node[key] = int(math.nextafter(value, _INWARDS[key]))
        return node

    try:
        return json.dumps(json.loads(text, object_hook=exact), ensure_ascii=False)
    except (OverflowError, RecursionError) as error:
        raise InputError(f"json_schema cannot be used: {error}") from None


def check_patterns_and_refs(schema: object) -> None:
    """Follows `$ref`s breadth first, so a recursive schema counts each definition once."""
    seen: set[int] = set()
    level = [schema]
    for _ in range(MAX_REF_DEPTH + 1):
        nodes = list(_objects_in(level, seen))
        for node in nodes:
            _check_patterns(node)
        targets = (resolve_ref(schema, node.get("$ref")) for node in nodes)
        level = [target for target in targets if target is not None and id(target) not in seen]
        if not level:
            return
    raise InputError(
        f"json_schema has a chain of more than {MAX_REF_DEPTH} $refs; nest it less deeply"
    )


def _objects_in(roots: list[object], seen: set[int]) -> Iterator[dict[str, object]]:
    """The objects under `roots` that are not yet seen. Definitions count only when referred to."""
    stack = roots[:]
    while stack:
        node = stack.pop()
        if not isinstance(node, dict | list) or id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, list):
            stack += node
        else:
            yield node
            stack += (value for key, value in node.items() if key not in ("$defs", "definitions"))


def _check_patterns(node: dict[str, object]) -> None:
    by_pattern = node.get("patternProperties")
    for pattern in (node.get("pattern"), *(by_pattern if isinstance(by_pattern, dict) else ())):
        if isinstance(pattern, str) and len(pattern) > MAX_PATTERN_LENGTH:
            raise InputError(
                f"json_schema has a pattern of {len(pattern)} characters and the limit is "
                f"{MAX_PATTERN_LENGTH}; shorten it"
            )


def resolve_ref(schema: object, reference: object) -> object:
    """What a reference such as `#/$defs/name` points to. Other forms are left to llguidance."""
    if not (isinstance(reference, str) and reference.startswith("#/")):
        return None
    for part in unquote(reference).split("/")[1:]:
        key = part.replace("~1", "/").replace("~0", "~")
        schema = schema.get(key) if isinstance(schema, dict) else None
    return schema
