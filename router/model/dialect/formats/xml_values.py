"""In XML a value has no type of its own: `7` is a number or a string as its schema says."""

import json
import re
from dataclasses import dataclass
from typing import Any

from kvrelay.internal.grammar.loosening import JsonSchema
from router.model.dialect.json_text import INVALID, decode, encode
from router.model.dialect.lark import Lark, literal, one_of
from router.model.dialect.reader import Reader, Reading, Sink
from router.model.dialect.schemas import (
    OTHER_KEYS,
    arguments_schema,
    compilable,
    unenforceable,
)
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
_KEY = re.compile(r"[^<>\n]*")  # what a tag can hold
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

    def read(self, reader: Reader, ends: tuple[str, ...], sink: Sink) -> Reading[None]:
        """Passes a value on as JSON, up to one of `ends`. Only plain text streams."""
        if self.is_text:
            sink('"')
            if (yield from reader.until(ends, lambda text: sink(encode(text)[1:-1]))):
                sink('"')
        else:
            pieces: list[str] = []
            yield from reader.until(ends, pieces.append)
            sink(self.to_json("".join(pieces)))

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


@dataclass(frozen=True, kw_only=True)
class Tags:
    """How a format writes one parameter, as Lark expressions."""

    before_key: str
    after_key: str
    after_value: str
    text_and_end: str  # a value that is any text, with the tag after it


def parameters_rule(lark: Lark, tool: Tool, tags: Tags) -> str:
    """Returns the rule for all of a call's parameters."""
    schema = root(tool)
    keys = properties(tool)
    if tool.strict:
        arguments_schema(tool)  # refuses what it would in any other format
        if not OTHER_KEYS.isdisjoint(schema) or not all(map(_KEY.fullmatch, keys)):
            raise unenforceable(tool, "this model's format needs a plain list of properties.")
    if schema and "properties" not in schema and not tool.strict:
        return rf"({tags.before_key} /[\w.-]+/ {tags.after_key} {tags.text_and_end})*"
    required = required_keys(schema)
    rules = []
    for key in filter(_KEY.fullmatch, dict.fromkeys([*keys, *required])):
        head = f"{tags.before_key} {literal(key)} {tags.after_key}"
        value = _value_rule(lark, tool, key, tags)
        rules.append(f"({head} {value}){'' if key in required else '?'}")
    return " ".join(rules)


def _value_rule(lark: Lark, tool: Tool, key: str, tags: Tags) -> str:
    parameter = Parameter.of(tool, key)
    if parameter.raw and parameter.choices:
        spellings = (each if isinstance(each, str) else encode(each) for each in parameter.choices)
        return f"{one_of(map(literal, spellings))} {tags.after_value}"
    if parameter.raw or not (parameter.types or tool.strict):
        return tags.text_and_end
    schema = compilable(standalone(tool, key), tool, fallback={})
    return f"{lark.json(schema)} {tags.after_value}"


def root(tool: Tool) -> JsonSchema:
    """Returns the schema that lists the parameters, if there is just one."""
    parts = _alternatives(tool.parameters, tool.parameters)
    return parts[0] if len(parts) == 1 and "properties" not in tool.parameters else tool.parameters


def properties(tool: Tool) -> JsonSchema:
    listed = root(tool).get("properties")
    return listed if isinstance(listed, dict) else {}


def required_keys(schema: JsonSchema) -> list[str]:
    listed = schema.get("required")
    return [key for key in listed if isinstance(key, str)] if isinstance(listed, list) else []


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
