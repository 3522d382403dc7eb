"""The tools of a chat, and what their schemas say about each argument."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ssmrt.runtime.engine.sampling.schema_limits import resolve_ref, schema_text
from ssmrt.runtime.errors import InputError

Schema = dict[str, Any]

_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
# Keywords that combine schemas, and those that bind one property of an object to another.
_COMBINING = frozenset(("$ref", "allOf", "anyOf", "oneOf", "not", "if"))
_RELATING = frozenset(
    ("const", "enum", "minProperties", "maxProperties", "patternProperties", "propertyNames")
) | {"dependencies", "dependentRequired", "dependentSchemas"}
_ANNOTATIONS = frozenset(
    ("title", "description", "default", "examples", "deprecated", "$comment", "$schema", "$id")
) | {"$defs", "definitions"}
_MAX_ALTERNATIVES = 64
_NO_ARGUMENTS: Schema = {"type": "object", "properties": {}}


@dataclass(frozen=True)
class Parameter:
    """One argument of a tool."""

    schema: Schema | bool
    is_required: bool
    alternatives: tuple[Schema, ...]
    """The same values, as schemas of one "type" each. Empty if they cannot be listed so."""

    @property
    def types(self) -> set[str]:
        return {alternative["type"] for alternative in self.alternatives}

    def admits_type_of(self, value: object) -> bool:
        kind, types = _JSON_TYPES[type(value)], self.types
        is_number = kind in ("integer", "number") and not types.isdisjoint(("integer", "number"))
        return not types or kind in types or is_number


class Tool:
    """A function that the model may call."""

    def __init__(self, definition: Mapping[str, object]) -> None:
        function = function_of(definition)
        name, given = function.get("name"), function.get("parameters") or _NO_ARGUMENTS
        if not (isinstance(name, str) and name and isinstance(given, Mapping)):
            raise InputError('a tool needs a "name", and its "parameters" must be a JSON schema')
        self.name, self.is_strict = name, bool(function.get("strict"))
        self._root: Schema = json.loads(json.dumps(given, default=str))
        self._expansions: dict[int, tuple[Schema, list[Schema], list[object]]] = {}
        self._object = self._root
        if self._root.keys() - _ANNOTATIONS - {"type"} == {"$ref"}:
            self._object = _as_dict(resolve_ref(self._root, self._root["$ref"])) or self._root
        required = _strings(self._object.get("required"))
        extra = self._object.get("additionalProperties", True)
        properties = _as_dict(self._object.get("properties"))
        properties = properties | {name: extra for name in required if name not in properties}
        self.parameters = {
            name: Parameter(schema, name in required, self._alternatives(schema))
            for name, schema in properties.items()
        }
        self.other_parameter = Parameter(extra, False, self._alternatives(extra))
        """Any argument that is not in `parameters`."""

    @property
    def takes_other_arguments(self) -> bool:
        """A constrained call keeps to the listed arguments, unless the schema asks for more."""
        extra = self._object.get("additionalProperties", "properties" not in self._object)
        return extra is not False

    def loosened(self) -> "Tool":
        """The tool with only its arguments' names and types, which any grammar can follow."""
        properties = {
            name: {"type": sorted(each.types)} if each.types else {}
            for name, each in self.parameters.items()
        }
        required = [name for name, each in self.parameters.items() if each.is_required]
        is_open = self.takes_other_arguments or not _is_plain_object(self._object)
        schema = {"properties": properties, "required": required, "additionalProperties": is_open}
        return Tool({"name": self.name, "parameters": schema})

    def arguments_schema(self) -> Schema:
        """For a format that writes all the arguments as one JSON object."""
        schema = self._exact(self._root)
        if "object" not in _strings(schema.get("type", "object")):
            raise InputError(f"the parameters of tool {self.name!r:.80} must be of type object")
        is_listed = self.parameters.keys() == _as_dict(schema.get("properties")).keys()
        if is_listed and not self.takes_other_arguments and _is_plain_object(schema):
            schema["additionalProperties"] = False
        return schema | {"type": "object"}

    def require_separable(self) -> None:
        """For a format that writes the arguments one by one, and so constrains each on its own."""
        self.arguments_schema()
        if not _is_plain_object(self._object):
            keyword = min(self._object.keys() & (_COMBINING | _RELATING))
            raise InputError(
                f"this model's tool calls cannot be held to {keyword} at the top of the "
                f"parameters of {self.name!r:.80}; move it into a property"
            )

    def schema_of(self, parameter: Parameter) -> Schema:
        """The argument's schema on its own, with whatever it refers to."""
        own = parameter.schema if isinstance(parameter.schema, dict) else {}
        if '"$ref"' not in json.dumps(own):
            return self._exact(own)
        root = {key: value for key, value in self._root.items() if key not in ("$id", "$schema")}
        text = json.dumps(own | {"$defs": {"root": root}})
        return self._exact(json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root')))

    def _exact(self, schema: Schema) -> Schema:
        try:
            return dict(json.loads(schema_text(schema)))
        except InputError as error:
            raise InputError(f"tool {self.name!r:.80}: {error}") from None

    def _alternatives(self, schema: object) -> tuple[Schema, ...]:
        found: list[Schema] = []
        pending = [schema]
        for _ in range(_MAX_ALTERNATIVES):
            if not pending:
                return tuple(found)
            node = _as_dict(pending.pop(0))
            if id(node) not in self._expansions:  # many arguments may refer to one large schema
                self._expansions[id(node)] = node, *self._expand(node)
            _, typed, others = self._expansions[id(node)]
            if not (typed or others):
                break
            found += typed
            pending += others
        return ()

    def _expand(self, schema: Schema) -> tuple[list[Schema], list[object]]:
        """Its alternatives of one type each, or else the schemas that it stands for."""
        node = {key: value for key, value in schema.items() if key not in _ANNOTATIONS}
        if node.keys() == {"$ref"}:
            return [], [resolve_ref(self._root, node["$ref"])]
        if node.keys() == {"anyOf"} and isinstance(node["anyOf"], list):
            return [], node["anyOf"][:_MAX_ALTERNATIVES]
        return _split_by_type(node), []


def function_of(entry: object) -> Mapping[str, Any]:
    """A tool or a call is its function, or holds it under "function" as in OpenAI's API."""
    function = entry.get("function", entry) if isinstance(entry, Mapping) else None
    if not isinstance(function, Mapping):
        raise InputError('each tool and tool call must be a dict with a "name" or a "function"')
    return function


def tools_by_name(definitions: Sequence[Mapping[str, object]]) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for tool in map(Tool, definitions):
        if tools.setdefault(tool.name, tool) is not tool:
            raise InputError(f"two tools are both named {tool.name!r:.80}; rename one")
    return tools


def is_simple(schema: Schema) -> bool:
    """Whether the schema is not combined with any other."""
    return _COMBINING.isdisjoint(schema)


def _is_plain_object(schema: Schema) -> bool:
    return is_simple(schema) and _RELATING.isdisjoint(schema)


def _split_by_type(node: Schema) -> list[Schema]:
    values = [node["const"]] if "const" in node else node.get("enum")
    if not isinstance(values, list):
        known = _strings(node.get("type")).keys() & _JSON_TYPES.values()
        return [] if "enum" in node else [node | {"type": kind} for kind in sorted(known)]
    kinds = dict.fromkeys(_JSON_TYPES[type(value)] for value in values)
    stated = _strings(node.get("type")) or kinds
    return [
        {key: value for key, value in node.items() if key != "const"}
        | {"type": kind, "enum": [value for value in values if _JSON_TYPES[type(value)] == kind]}
        for kind in kinds
        if kind in stated or (kind == "integer" and "number" in stated)
    ]


def _as_dict(value: object) -> Schema:
    return value if isinstance(value, dict) else {}


def _strings(value: object) -> dict[str, None]:
    """A string or a list of them, as an ordered set."""
    items = value if isinstance(value, list) else [value]
    return dict.fromkeys(item for item in items if isinstance(item, str))
