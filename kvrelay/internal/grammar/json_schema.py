"""Prepares a JSON schema for llguidance, so that whatever a model begins can be finished."""

import json
import re
from collections import defaultdict
from typing import Any
from urllib.parse import unquote

from kvrelay.internal.grammar import trial
from kvrelay.internal.grammar.compiler import MAX_GRAMMAR_BYTES
from kvrelay.internal.grammar.loosening import JsonSchema, compile_error, loosened, subschemas

# They say nothing about the value, and are most of many schemas' size.
_ANNOTATIONS = ("description", "title", "examples", "default", "$comment")
_LENIENT = {"lenient": True, "coerce_one_of": True}
_MAX_COPIED_BYTES = 2048  # of a pattern's schema, which each of its keys gets
_PLAIN_KEY = r"(?:[\w :@/-]|\\[^\w])+"
# A pattern that only lists keys: ^a$, ^(a|b)$ or ^a$|^b$.
_KEY_LIST = re.compile(
    rf"\^\((?:\?:)?{_PLAIN_KEY}(?:\|{_PLAIN_KEY})*\)\$|\^{_PLAIN_KEY}\$(?:\|\^{_PLAIN_KEY}\$)*"
)


def prepared(schema: JsonSchema, layout: JsonSchema, *, strict: bool) -> JsonSchema:
    """Returns a copy to compile. Unless `strict`, it lacks the keywords that would not compile.

    `layout` has llguidance's options for white space. The schema's own "x-guidance" wins.
    """
    copy: JsonSchema = json.loads(json.dumps(schema))
    for part in subschemas(copy):
        for keyword in _ANNOTATIONS:
            part.pop(keyword, None)
    if len(json.dumps(copy)) > MAX_GRAMMAR_BYTES:
        return copy  # compiling refuses it
    for part in reversed(list(subschemas(copy))):  # inner ones first, so that copies are counted
        _list_pattern_keys(part)
    own = copy.get("x-guidance")
    options = layout | ({} if strict else _LENIENT)
    copy["x-guidance"] = options | own if isinstance(own, dict) else options
    if not strict and is_safe_to_compile(copy) and compile_error(copy):
        copy = loosened(copy)
    _forbid_endless_references(copy)
    return copy


def is_safe_to_compile(schema: JsonSchema) -> bool:
    """Whether the schema is within a grammar's limits of size, depth and time."""
    grammar = json.dumps({"grammars": [{"json_schema": schema}]}).encode()
    if len(grammar) > MAX_GRAMMAR_BYTES:
        return False
    return len(grammar) <= trial.HARMLESS_BYTES or trial.survives(grammar)


def _list_pattern_keys(part: JsonSchema) -> None:
    """Moves into `properties` a pattern that matches only a few keys.

    If all of them are listed there too, llguidance allows a comma that no key can follow.
    """
    patterns = part.get("patternProperties")
    listed = part.get("properties")
    if not (isinstance(patterns, dict) and isinstance(listed, dict)):
        return
    rules: dict[str, list[Any]] = defaultdict(list)
    for pattern in list(filter(_KEY_LIST.fullmatch, patterns)):
        escaped = re.findall(_PLAIN_KEY, pattern.removeprefix("^(?:"))
        keys = {re.sub(r"\\(.)", r"\1", key) for key in escaped}
        added_bytes = (len(keys) - 1) * len(json.dumps(patterns[pattern]))
        if keys <= listed.keys() and added_bytes <= _MAX_COPIED_BYTES:
            rule = patterns.pop(pattern)
            for key in keys:
                rules[key].append(rule)
    for key, more in rules.items():
        listed[key] = {"allOf": [listed[key], *more]}


def _forbid_endless_references(root: JsonSchema) -> None:
    """Makes unsatisfiable each reference to a schema that only an endless value would fit.

    An example is a node that requires a next node. The search spreads from the schemas that can
    end to those that wait for them, so its time is linear.
    """
    parts = {id(part): part for part in subschemas(root)}
    waiting: dict[int, list[tuple[int, int]]] = defaultdict(list)  # who needs it, and in what need
    unmet: dict[int, set[int]] = {}
    for key, part in parts.items():
        unmet[key] = set()
        for number, options in enumerate(_needs(part, root)):
            if options and all(id(option) in parts for option in options):
                unmet[key].add(number)
                for option in options:
                    waiting[id(option)].append((key, number))
    ending = [key for key, needs in unmet.items() if not needs]
    while ending:
        for key, number in waiting[ending.pop()]:
            if number in unmet[key]:
                unmet[key].remove(number)
                if not unmet[key]:
                    ending.append(key)
    for key, part in parts.items():
        if "$ref" in part and unmet[key]:
            del part["$ref"]
            part["allOf"] = [False]


def _needs(part: JsonSchema, root: JsonSchema) -> list[list[Any]]:
    """Returns groups of schemas. For a value of `part` to end, one of each group must."""
    needs = [part[name] for name in ("anyOf", "oneOf") if isinstance(part.get(name), list)]
    match part:
        case {"type": "object", "required": list(names), "properties": dict(listed)}:
            needs += [[listed.get(name)] for name in names if isinstance(name, str)]
        case {"type": "array", "minItems": int(least), "items": items} if least > 0:
            needs.append([items])
    if isinstance(part.get("allOf"), list):
        needs += [[each] for each in part["allOf"]]
    if isinstance(part.get("$ref"), str):
        needs.append([_target(part["$ref"], root)])
    return needs


def _target(pointer: str, root: JsonSchema) -> Any:
    first, *steps = pointer.split("/")
    target: Any = root if first == "#" else None
    for step in steps:
        target = target.get(unquote(step)) if isinstance(target, dict) else None
    return target
