"""Makes a tool's JSON schema into one that llguidance compiles."""

import json
from typing import Any

from llguidance import LLMatcher

from kvrelay.internal.grammar import trial as grammar_trial
from kvrelay.internal.grammar.compiler import MAX_GRAMMAR_BYTES
from router.errors import InvalidRequest
from router.requests.tools import Tool

JsonSchema = dict[str, Any]

# Keywords by which an object may have keys that its `properties` do not list.
OTHER_KEYS = frozenset({"patternProperties", "allOf", "anyOf", "oneOf", "$ref"})
# No free whitespace, which a weak model can loop in. The separators are regexes.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_HARMLESS_BYTES = 4 * 1024  # too few for a chain of references that overflows llguidance's stack


def arguments_schema(tool: Tool) -> JsonSchema:
    schema = (tool.parameters or {"properties": {}}) | {"type": "object"}
    if "properties" in schema and OTHER_KEYS.isdisjoint(schema):
        # JSON Schema allows unlisted keys by default, but no tool wants them made up.
        closed, error = _try_to_compile({"additionalProperties": False} | schema, tool)
        if not error:
            return closed
    return compilable(schema, tool, fallback={"type": "object"})


def compilable(schema: JsonSchema, tool: Tool, *, fallback: JsonSchema) -> JsonSchema:
    """Returns the schema if it compiles. If not, a strict tool is refused, and others fall back."""
    schema, error = _try_to_compile(schema, tool)
    if not error:
        return schema
    if tool.strict:
        raise unenforceable(tool, error)
    return _with_options(fallback, tool)


def unenforceable(tool: Tool, reason: str) -> InvalidRequest:
    return InvalidRequest(
        f"The parameters of the tool {tool.name!r} cannot be enforced: {reason}",
        param="tools",
    )


def _try_to_compile(schema: JsonSchema, tool: Tool) -> tuple[JsonSchema, str]:
    """Returns the schema to use, and why it does not compile, which is "" if it does.

    A tool that is not strict is tried without its patterns too: one lookahead should not cost it
    all its checks.
    """
    schema = _with_options(schema, tool)
    error = _compile_error(schema, tool)
    if error and not tool.strict and (plainer := _without("pattern", schema)) != schema:
        return plainer, _compile_error(plainer, tool)
    return schema, error


def _with_options(schema: JsonSchema, tool: Tool) -> JsonSchema:
    leniency = {"lenient": not tool.strict, "coerce_one_of": not tool.strict}
    # Descriptions are most of an agent's schemas, and would count against a grammar's size.
    return {**_without("description", schema), "x-guidance": _LAYOUT | leniency}


def _without(keyword: str, part: Any, levels: int = 16) -> Any:
    """Removes a keyword whose value is a string, which tells it from a property of that name."""
    if levels and isinstance(part, list):
        return [_without(keyword, each, levels - 1) for each in part]
    if levels and isinstance(part, dict):
        return {
            key: value if key in ("const", "enum") else _without(keyword, value, levels - 1)
            for key, value in part.items()
            if not (key == keyword and isinstance(value, str))
        }
    return part


def _compile_error(schema: JsonSchema, tool: Tool) -> str:
    grammar = json.dumps({"grammars": [{"json_schema": schema}]})
    # Refused even if not strict, or each of a request's tools could use up a trial's time.
    if len(grammar) > MAX_GRAMMAR_BYTES or (
        len(grammar) > _HARMLESS_BYTES and not grammar_trial.survives(grammar.encode())
    ):
        raise unenforceable(tool, "its schema is too large, or nests too deeply.")
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    return messages[0] if failed else ""
