"""Makes a tool's JSON schema into one that llguidance compiles."""

from kvrelay.internal.grammar.json_schema import is_safe_to_compile, prepared
from kvrelay.internal.grammar.loosening import JsonSchema, compile_error
from router.errors import InvalidRequest
from router.requests.tools import Tool

# Keywords by which an object may have keys that its `properties` do not list.
OTHER_KEYS = frozenset({"patternProperties", "allOf", "anyOf", "oneOf", "$ref"})
# No free whitespace, which a weak model can loop in. The separators are regexes.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def arguments_schema(tool: Tool) -> JsonSchema:
    schema = (tool.parameters or {"properties": {}}) | {"type": "object"}
    if "properties" in schema and OTHER_KEYS.isdisjoint(schema):
        # JSON Schema allows unlisted keys by default, but no tool wants them made up.
        closed, error = _try_to_compile({"additionalProperties": False} | schema, tool)
        if not error:
            return closed
    return compilable(schema, tool, fallback={"type": "object"})


def compilable(schema: JsonSchema, tool: Tool, *, fallback: JsonSchema) -> JsonSchema:
    """Returns the schema, loosened unless the tool is strict.

    If even that does not compile, a strict tool is refused, and others fall back.
    """
    schema, error = _try_to_compile(schema, tool)
    if not error:
        return schema
    if tool.strict:
        raise unenforceable(tool, error)
    return prepared(fallback, _LAYOUT, strict=False)


def unenforceable(tool: Tool, reason: str) -> InvalidRequest:
    return InvalidRequest(
        f"The parameters of the tool {tool.name!r} cannot be enforced: {reason}",
        param="tools",
    )


def _try_to_compile(schema: JsonSchema, tool: Tool) -> tuple[JsonSchema, str]:
    """Returns the schema to use, and why it does not compile, which is "" if it does."""
    schema = prepared(schema, _LAYOUT, strict=tool.strict)
    # Refused even if not strict, or each of a request's tools could use up a trial's time.
    if not is_safe_to_compile(schema):
        raise unenforceable(tool, "its schema is too large, or nests too deeply.")
    return schema, compile_error(schema)
