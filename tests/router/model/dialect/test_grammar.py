import dataclasses
import functools
import json
import random

import jsonschema
import pytest
from llguidance import LLMatcher, LLTokenizer

from router.errors import InvalidRequest
from router.requests.tools import Tool, ToolUse
from tests.router.model.dialect.support import (
    AUTO,
    EOS,
    NOW,
    SLOW_FAMILIES,
    SPELLINGS,
    TEMPLATES,
    WEATHER,
    backend,
    dialect,
    parse,
)

STRICT = (dataclasses.replace(WEATHER, strict=True), dataclasses.replace(NOW, strict=True))
ANSWER = LLMatcher.grammar_from_json_schema(
    {"properties": {"name": {"const": "now"}}, "required": ["name"], "type": "object"}
    | {"additionalProperties": False},
    overrides={"whitespace_flexible": False},
)
every_family = pytest.mark.parametrize("family", TEMPLATES)
every_spelling = pytest.mark.parametrize("spelling", SPELLINGS)
# Walks take long. The quick tier has each family in one spelling, and one family in each spelling.
every_walk = pytest.mark.parametrize(
    ("family", "spelling"),
    [
        pytest.param(
            family,
            spelling,
            marks=()
            if family == "hermes" or (spelling == "special" and family not in SLOW_FAMILIES)
            else pytest.mark.slow,
        )
        for family in TEMPLATES
        for spelling in SPELLINGS
    ],
)


@functools.cache
def guide(spelling):
    return LLTokenizer(backend(spelling).to_str(), eos_token=EOS)


def allows(grammar, text, spelling="special"):
    matcher = LLMatcher(guide(spelling), grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(backend(spelling).encode(text).ids) and matcher.is_accepting()


def walk(grammar, spelling, seed):
    """A random sentence. Now and then it heads for a marker, or free text would never end."""
    rng, matcher, tokens = random.Random(seed), LLMatcher(guide(spelling), grammar), []
    ends = ["</think>", "\n</parameter>", '"', "<tool_call>", "[TOOL_CALLS]", "<|python_tag|>"]
    ends += ["<|assistant|>", "</arg_value>", "<tool_calls>"]
    ends += ["<|tool_call>", '<|"|>', "<|python_start|>", "<|end|>"]
    while len(tokens) < 5000:
        step = backend(spelling).encode(rng.choice(ends)).ids
        if rng.random() < 0.5 or matcher.validate_tokens(step) < len(step):
            allowed = [id_ for id_, bias in enumerate(matcher.compute_logit_bias()) if bias]
            assert not matcher.is_error(), matcher.get_error()
            step = [EOS if EOS in allowed and rng.random() < 0.2 else rng.choice(allowed)]
        if step == [EOS]:
            return backend(spelling).decode(tokens, skip_special_tokens=False)
        assert matcher.consume_tokens(step), matcher.get_error()
        tokens += step
    raise AssertionError("The walk did not end.")


def assert_valid(calls):
    for name, arguments in calls:
        if name == "now":
            assert arguments == {}
        else:
            assert name == "weather"
            jsonschema.validate(arguments, WEATHER.parameters)


@every_walk
@pytest.mark.parametrize("parallel", [False, True])
def test_every_sentence_of_required_is_valid_calls(family, spelling, parallel):
    of, counts = dialect(family, spelling), set()
    tools = ToolUse(STRICT, required=True, parallel=parallel)
    for seed, tail in enumerate(["", "<think>\n", "</think>"] * 4):
        text = walk(of.grammar(tail, None, tools), spelling, seed)
        got = parse(of, [text], dataclasses.replace(tools, parallel=True), tail=tail)
        assert got.text == "", text
        assert_valid(got.decoded)
        counts.add(min(len(got.calls), 2))
    assert counts == {1} if not parallel else counts - {1} == {2}


@every_walk
def test_tools_beside_a_response_format_give_one_or_the_other(family, spelling):
    of, tools, texts = dialect(family, spelling), ToolUse(STRICT, False, False), set()
    for seed in range(16):
        got = parse(
            of, [walk(of.grammar("", ANSWER, tools), spelling, seed)], tools, constrained=True
        )
        assert bool(got.text) != bool(got.calls)
        assert_valid(got.decoded)
        texts.add(got.text)
    assert texts == {"", '{"name":"now"}'}


@every_walk
def test_strict_tools_hold_when_the_model_chooses(family, spelling):
    of, tools, calls = dialect(family, spelling), ToolUse(STRICT, False, True), []
    grammar = of.grammar("</think>", None, tools)
    assert allows(grammar, "Just <b>text</b> [1] {x}.", spelling)
    assert not allows(grammar, f'So {of.tool_format.openers[0]}{{"name": "other"}}', spelling)
    has_bare_calls = bool(of.tool_format.bare)
    assert allows(grammar, '[{"name": "now", "arguments": 1}]', spelling) != has_bare_calls
    for seed in range(16):
        calls += parse(of, [walk(grammar, spelling, seed)], tools, tail="</think>").decoded
    assert calls
    assert_valid(calls)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", '<tool_call>\n{"name": "weather", "arguments": ARGS}\n</tool_call>'),
        ("llama", '{"name": "weather", "parameters": ARGS}'),
        ("mistral_list", '[TOOL_CALLS][{"name": "weather", "arguments": ARGS}]'),
        ("mistral", "[TOOL_CALLS]weather[ARGS]ARGS"),
        ("llama4", '<|python_start|><|python_end|>{"name": "weather", "parameters": ARGS}'),
        ("gemma4", '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2,hourly:true}<tool_call|>'),
        ("glm4", "weather\nARGS"),
        ("tagged_list", '<tool_calls>[{"name": "weather", "arguments": ARGS}]</tool_calls>'),
        (
            "glm45",
            "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n"
            "<arg_key>days</arg_key><arg_value>2</arg_value>\n</tool_call>",
        ),
        ("granite", '<|tool_call|>[{"name": "weather", "arguments": ARGS}]'),
        (
            "qwen_coder",
            "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>"
            "\n2\n</parameter>\n<parameter=unit>\nC\n</parameter>\n</function>\n</tool_call>",
        ),
    ],
)
@every_spelling
def test_a_call_may_be_written_just_as_the_template_writes_it(family, text, spelling):
    text = json.dumps({"city": "Oslo", "days": 2}).join(text.rsplit("ARGS", 1))
    grammar = dialect(family, spelling).grammar("", None, ToolUse((WEATHER,), True, False))
    assert allows(grammar, text, spelling)
    assert allows(grammar, f"<think>\nHm.\n</think>\n\n{text}", spelling)
    assert not allows(grammar, text.replace("2", "0"), spelling)
    assert not allows(grammar, text.replace("2", " " * 9 + "2"), spelling)


@every_spelling
def test_gemma_writes_lists_and_objects_in_its_own_syntax(spelling):
    edit = {"old": {"type": "string"}, "line": {"type": "integer"}}
    edit = {"type": "object", "properties": edit, "required": ["old"], "description": "One"}
    pair = {"type": "array", "items": {"enum": ["a"]}, "minItems": 2, "maxItems": 2}
    schema = {"properties": {"edits": {"type": "array", "items": edit}, "pair": pair}}
    tools = ToolUse((Tool("now", schema, strict=True),), required=True, parallel=False)
    of = dialect("gemma4", spelling)
    grammar = of.grammar("</think>", None, tools)

    def takes(arguments):
        return allows(grammar, f"<|tool_call>call:now{{{arguments}}}<tool_call|>", spelling)

    assert takes('edits:[{line:3,old:<|"|>a "b"<|"|>},{old:<|"|><|"|>}],pair:["a","a"]')
    assert not takes("edits:[{line:3}]")
    assert not takes('pair:["a"]')
    for seed in range(4):
        [(_, arguments)] = parse(
            of, [walk(grammar, spelling, seed)], tools, tail="</think>"
        ).decoded
        jsonschema.validate(arguments, schema)


@every_spelling
@pytest.mark.parametrize("answer", [LLMatcher.grammar_from_regex("a+"), 'start: "a"+'])
def test_a_response_format_starts_after_the_reasoning(spelling, answer):
    of = dialect("hermes", spelling)
    optional, opened = of.grammar("", answer, None), of.grammar("<think>\n", answer, None)
    assert allows(optional, "aa", spelling) and allows(optional, "<think>b</think>aa", spelling)
    assert allows(opened, "b\n</think>\n\naa", spelling)
    assert not allows(opened, "aa", spelling) and not allows(opened, "b</think>b", spelling)
    assert of.grammar("</think>\n\n", answer, None) == answer


def test_no_grammar_unless_something_is_promised():
    assert dialect("hermes").grammar("<think>", None, AUTO) is None
    assert dialect("hermes").grammar("<think>", None, None) is None


@every_family
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "items": {"type": "null"}, "maxItems": 1, "uniqueItems": True},
        {"type": "string", "pattern": "(?<=a)b"},
        {"$ref": "#/nowhere"},
        {"type": 7},
    ],
)
def test_only_a_strict_schema_has_to_compile(family, schema):
    tool = Tool("f", {"properties": {"a": schema}, "required": ["a"]}, strict=False)
    tools = ToolUse((tool,), required=True, parallel=False)
    grammar = dialect(family).grammar("</think>", None, tools)
    assert LLMatcher.validate_grammar(grammar, guide("special")) == ""
    strict = dataclasses.replace(tools, tools=(dataclasses.replace(tool, strict=True),))
    with pytest.raises(InvalidRequest, match="tool 'f'") as refusal:
        dialect(family).grammar("", None, strict)
    assert refusal.value.param == "tools"


def test_a_pattern_that_does_not_compile_costs_only_itself():
    properties = {"pattern": {"enum": ["C"]}, "mail": {"type": "string", "pattern": "^(?!a)"}}
    tool = Tool("f", {"properties": properties, "required": ["pattern"]}, strict=False)
    grammar = dialect("mistral").grammar("</think>", None, ToolUse((tool,), True, False))
    assert allows(grammar, '[TOOL_CALLS]f[ARGS]{"pattern": "C", "mail": "a"}')
    assert not allows(grammar, '[TOOL_CALLS]f[ARGS]{"pattern": "F"}')


def test_descriptions_stay_out_of_the_grammar_but_data_of_that_name_does_not():
    value = {"const": {"description": "kept"}, "description": "Many words."}
    tool = Tool("f", {"properties": {"description": value}, "required": ["description"]}, True)
    grammar = dialect("mistral").grammar("", None, ToolUse((tool,), True, False))
    assert "Many words" not in grammar
    assert allows(grammar, '[TOOL_CALLS]f[ARGS]{"description": {"description": "kept"}}')


@every_family
def test_a_required_parameter_need_not_be_listed(family):
    tools = ToolUse((Tool("f", {"properties": {}, "required": ["a"]}, False),), True, False)
    text = walk(dialect(family).grammar("</think>", None, tools), "special", seed=1)
    [(_, arguments)] = parse(dialect(family), [text], tools).decoded
    assert "a" in arguments


def test_a_chain_of_references_is_refused_before_it_can_end_the_process():
    chain = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(6000)} | {"d6000": {}}
    tool = Tool("f", {"properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": chain}, False)
    with pytest.raises(InvalidRequest, match="nests too deeply"):
        dialect("hermes").grammar("", None, ToolUse((tool,), True, False))
