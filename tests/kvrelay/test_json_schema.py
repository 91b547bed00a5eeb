"""A schema loses only what cannot be compiled, and whatever is begun can be finished."""

import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from kvrelay.internal.grammar.json_schema import prepared
from kvrelay.internal.grammar.loosening import compile_error

BYTES = LLTokenizer("byte")
STRING = {"type": "string"}
LOOKAHEAD = STRING | {"pattern": "^(?!b)"}


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


def begins(schema, text, *, strict=False):
    grammar = json.dumps({"grammars": [{"json_schema": prepared(schema, {}, strict=strict)}]})
    matcher = LLMatcher(BYTES, grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(list(text.encode()))


@pytest.mark.parametrize(
    ("odd", "fits", "misfits"),
    [
        (LOOKAHEAD | {"maxLength": 1}, '"a"', '"aa"'),
        ({"type": "array", "items": STRING, "uniqueItems": True}, '["a"]', "[1]"),
        (STRING | {"format": "path"}, '"/"', "1"),
        ({"type": "integer", "minimum": -(2**63), "maximum": 9}, "5", "55"),
        ({"oneOf": [{"properties": {"k": {"const": k}}} for k in "ab"]}, "{}", '{"k":"c"}'),
        (STRING | {"$ref": "#/nowhere"}, '"a"', "1"),
        ({"type": "object", "patternProperties": {"a": STRING, "b": STRING}}, '{"a":"a"}', "1"),
    ],
)
def test_only_the_keyword_that_does_not_compile_is_lost(odd, fits, misfits):
    schema = record(code=STRING | {"pattern": "^x$"}, odd=odd)
    assert begins(schema, f'{{"code":"x","odd":{fits}}}')
    assert not begins(schema, f'{{"code":"x","odd":{misfits}}}')
    assert not begins(schema, '{"code":"y"')
    assert compile_error(prepared(schema, {}, strict=True))


def test_a_large_schema_is_loosened_alike():
    schema = record(odd=LOOKAHEAD, **{f"field{n}": {"const": n} for n in range(200)})
    assert begins(schema, '{"odd":"b","field0":0')
    assert not begins(schema, '{"odd":"b","field0":1')


@pytest.mark.parametrize(
    "schema",
    [
        STRING | {"pattern": "("},
        {"type": "integer", "minimum": 2, "maximum": 1},
        record(next={"$ref": "#"}),
        {"type": "strnig"},
    ],
)
def test_a_schema_that_is_wrong_in_itself_is_not_loosened(schema):
    assert compile_error(prepared(schema, {}, strict=False))


@pytest.mark.parametrize("pattern", ["^depth$", "^(depth)$", "^(?:depth)$"])
def test_no_comma_is_allowed_that_no_key_can_follow(pattern):
    schema = record(depth={"minimum": 5}) | {"patternProperties": {pattern: {"type": "integer"}}}
    assert begins(schema, '{"depth":5}', strict=True)
    assert not begins(schema, '{"depth":5,', strict=True)
    assert not begins(schema, '{"depth":"', strict=True)


def test_a_branch_that_cannot_end_is_not_entered():
    endless = record(next={"$ref": "#/$defs/endless"})
    branches = {"loop": {"$ref": "#/$defs/endless"}, "tree": {"$ref": "#"}}
    schema = record(**branches) | {"required": [], "$defs": {"endless": endless}}
    assert begins(schema, '{"tree":{"tree":{}}}')
    assert not begins(schema, '{"loop":{')


def test_nested_patterns_do_not_multiply_a_schema():
    schema = STRING
    for _ in range(16):
        schema = record(a={}, b={}) | {"patternProperties": {"^(a|b)$": schema}}
    assert len(json.dumps(prepared(schema, {}, strict=True))) < 16 * 1024
