"""In XML a value has no type of its own: `7` is a number or a string as its schema says."""

import json
from dataclasses import dataclass
from typing import Any

from router.model.dialect.json_text import INVALID, decode, encode
from router.model.dialect.schemas import JsonSchema
from router.requests.tools import Tool

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as the template writes them
_STRING_LIMITS = frozenset({"pattern", "format", "minLength", "maxLength", "allOf", "not"})
_MAX_PARTS = 64  # of one schema, whose references may form a circle


@dataclass(frozen=True)
class Parameter:
    types: frozenset[str]  # empty if the schema does not say
    choices: tuple[Any, ...]  # empty unless the schema lists every value
    raw: bool  # a grammar has it written as plain text, not as JSON

    @classmethod
    def of(cls, tool: Tool | None, key: str) -> "Parameter":
        parts = _alternatives(properties(tool).get(key), tool.parameters) if tool else []
        types = frozenset(name for part in parts for name in _types(part))
        listed = [_choices(part) for part in parts]
        choices = tuple(value for values in listed for value in values) if all(listed) else ()
        raw = "string" in types
        if tool and tool.strict:
            # Only llguidance's JSON can hold a string to a pattern, a format or a length.
            limited = any(_STRING_LIMITS & part.keys() for part in parts)
            raw = raw and types <= {"string", "null"} and not limited
        return cls(types, choices, raw)

    @property
    def is_text(self) -> bool:
        return self.raw and self.types == {"string"}

    def to_json(self, text: str) -> str:
        """Converts a value. One of the wrong type stays a string, for the client to complain of."""
        source = _PYTHON_WORDS.get(text.strip(), text.strip())
        value = decode(source)
        if value is INVALID:
            return encode(text)
        kind = _TYPE_NAMES[type(value)]
        if kind == "string":
            return encode(text) if self.raw else source
        fits = kind in self.types or (kind == "integer" and "number" in self.types)
        return source if fits or "string" not in self.types else encode(text)


def root(tool: Tool) -> JsonSchema:
    """Returns the schema that lists the parameters, if there is just one."""
    parts = _alternatives(tool.parameters, tool.parameters)
    return parts[0] if len(parts) == 1 and "properties" not in tool.parameters else tool.parameters


def properties(tool: Tool) -> JsonSchema:
    listed = root(tool).get("properties")
    return listed if isinstance(listed, dict) else {}


def standalone(tool: Tool, key: str) -> JsonSchema:
    """Returns one parameter's schema, with whatever it refers to."""
    schema = properties(tool).get(key)
    if not isinstance(schema, dict):
        return {}
    if '"$ref"' not in json.dumps(schema):
        return schema
    nested = json.dumps(schema | {"$defs": {"tool": tool.parameters}})
    return dict(json.loads(nested.replace('"$ref": "#', '"$ref": "#/$defs/tool')))


def _alternatives(schema: Any, document: JsonSchema) -> list[JsonSchema]:
    """Returns the schemas of which a value must fit one, with references followed."""
    found = []
    waiting = [schema]
    for _ in range(_MAX_PARTS):
        if not waiting:
            break
        part = waiting.pop(0)
        match part:
            case {"$ref": str(pointer), **rest}:
                waiting.append(_resolve_ref(pointer, document) | rest)
            case {"allOf": [dict(only)], **rest}:
                waiting.append(only | rest)
            case {"anyOf": list(options), **rest} | {"oneOf": list(options), **rest}:
                waiting += [rest | each for each in options[:_MAX_PARTS] if isinstance(each, dict)]
            case dict():
                found.append(part)
    return found


def _resolve_ref(pointer: str, document: JsonSchema) -> JsonSchema:
    target: Any = document
    for step in pointer.split("/")[1:]:
        target = target.get(step) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else {}


def _types(schema: JsonSchema) -> list[str]:
    match schema.get("type"):
        case str(name):
            return [name]
        case list(names):
            return [name for name in names if isinstance(name, str)]
    return [_TYPE_NAMES[type(value)] for value in _choices(schema)]


def _choices(schema: JsonSchema) -> list[Any]:
    match schema:
        case {"const": value}:
            return [value]
        case {"enum": list(values)}:
            return values
        case {"type": "null"}:
            return [None]
    return []
