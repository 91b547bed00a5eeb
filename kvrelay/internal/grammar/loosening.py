"""Takes out of a JSON schema the keywords that llguidance cannot compile, and no others.

A large schema is loosened in a process of its own, for the reasons that trial.py gives.
"""

import functools
import json
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from llguidance import LLMatcher

from kvrelay.internal.grammar import trial

JsonSchema = dict[str, Any]
_Site = tuple[JsonSchema, str]  # a subschema, and one of its keywords

_MAX_SEARCHES = 64  # each finds one keyword

_HOLD_SCHEMAS = (
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
)
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
# Whether one of these compiles does not depend on the rest of the schema.
_SELF_CONTAINED = {
    "pattern": "string",
    **dict.fromkeys(("minLength", "maxLength"), "string"),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), "integer"),
    "multipleOf": "number",
    "required": "object",
}
# A schema that is left with none of these would allow any value, so it is not loosened.
_SHAPING = (
    *("type", "properties", "items", "prefixItems", "required", "enum", "const", "$ref"),
    *("anyOf", "oneOf", "allOf"),
)
# Where keywords compile only apart, the later one here is dropped.
_BY_IMPORTANCE = (
    *_SHAPING,
    *("additionalProperties", "additionalItems", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength"),
    *("patternProperties", "pattern", "format", "multipleOf", "minProperties", "maxProperties"),
    *("$schema", "$id", "id"),
)
# These errors are the schema's own, in any engine.
_AUTHORS_ERRORS = ("unclosed group", "unopened group", "Unsatisfiable schema")


def loosened(schema: JsonSchema) -> JsonSchema:
    """Returns the schema without the keywords that do not compile. It blocks, for seconds at worst.

    Its "x-guidance" should be lenient, which passes over the keywords that llguidance lacks. If
    loosening does not help, the schema comes back as it is, so that compiling it gives the reason.
    """
    text = json.dumps(schema)
    small = len(text) <= trial.HARMLESS_BYTES
    return dict(json.loads(_loosen(text) if small else _loosen_apart(text)))


def subschemas(schema: JsonSchema) -> Iterator[JsonSchema]:
    """Yields the schema and every schema inside it. The caller may edit each as it comes."""
    waiting: list[Any] = [schema]
    while waiting:
        part = waiting.pop()
        if isinstance(part, list):
            waiting += reversed(part)
        elif isinstance(part, dict):
            yield part
            waiting += (part[keyword] for keyword in _HOLD_SCHEMAS if keyword in part)
            for keyword in _HOLD_NAMED_SCHEMAS:
                if isinstance(part.get(keyword), dict):
                    waiting += reversed(part[keyword].values())


def compile_error(schema: JsonSchema) -> str:
    """Returns why the schema does not compile, or "". A large one must have survived a trial."""
    grammar = json.dumps({"grammars": [{"json_schema": schema}]})
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    return messages[0] if failed else ""


@functools.lru_cache(maxsize=64)  # an agent sends the same tools at every turn
def _loosen_apart(text: str) -> str:
    command = [sys.executable, "-P", "-m", __name__]
    return subprocess.run(command, input=text, capture_output=True, text=True).stdout or text


def _loosen(text: str) -> str:
    schema = json.loads(text)
    for part in subschemas(schema):
        for keyword in part.keys() & _SELF_CONTAINED:
            error = compile_error({"type": _SELF_CONTAINED[keyword], keyword: part[keyword]})
            if error and not _is_authors(error):
                del part[keyword]
    for _ in range(_MAX_SEARCHES):
        error = compile_error(schema)
        if not error:
            return text if schema.keys().isdisjoint(_SHAPING) else json.dumps(schema)
        if _is_authors(error) or not _drop_culprit(schema):
            break
    return text


def _is_authors(error: str) -> bool:
    return any(words in error for words in _AUTHORS_ERRORS)


def _drop_culprit(schema: JsonSchema) -> bool:
    """Drops the first keyword with which the schema stops compiling. It costs log(n) compilations.

    Returns whether there is one.
    """
    parts = list(subschemas(schema))
    sites = [(part, keyword) for keyword in _BY_IMPORTANCE for part in parts if keyword in part]
    if not _compiles_without(schema, sites):
        return False
    good = 0  # the schema compiles with so many of the sites
    bad = len(sites)  # and not with so many
    while bad - good > 1:
        middle = (good + bad) // 2
        if _compiles_without(schema, sites[middle:]):
            good = middle
        else:
            bad = middle
    part, keyword = sites[good]
    _drop(part, keyword)
    return True


def _compiles_without(schema: JsonSchema, sites: list[_Site]) -> bool:
    originals = [(part, dict(part)) for part, _ in sites]
    for part, keyword in sites:
        if keyword in part:
            _drop(part, keyword)
    error = compile_error(schema)
    for part, original in originals:
        part.clear()
        part.update(original)
    return not error


def _drop(part: JsonSchema, keyword: str) -> None:
    del part[keyword]
    if keyword == "patternProperties":  # or the keys that it allowed would be forbidden
        part.pop("additionalProperties", None)


if __name__ == "__main__":
    trial.run_confined(lambda: print(_loosen(sys.stdin.read())))
