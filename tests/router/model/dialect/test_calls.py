import dataclasses

import pytest

from router.requests.tools import Tool, ToolUse
from tests.router.model.dialect.support import AUTO, SPELLINGS, Joined, dialect, parse

OSLO = '{"city": "Oslo", "days": 2}'
CALL = f'{{"name": "weather", "arguments": {OSLO}}}'
NOW = '{"name": "now", "arguments": {}}'
LLAMA_CALLS = f"{CALL}; {NOW}".replace("arguments", "parameters")
XML = (
    "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>"
)
PAIRS = (
    "<arg_key>city</arg_key>\n<arg_value>Oslo</arg_value>\n"
    "<arg_key>days</arg_key><arg_value>2</arg_value>"
)
BOTH = [("weather", {"city": "Oslo", "days": 2}), ("now", {})]
MARKED = [
    ("hermes", f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{NOW}\n</tool_call>"),
    ("hermes", f'<tool_call>{CALL[:-1]}</tool_call><tool_call>{{"name":"now"}}'),
    ("qwen_coder", f"<tool_call>\n{XML}\n</tool_call>\n<tool_call>\n<function=now>\n</function>"),
    ("qwen_coder", f"{XML}\n</tool_call>\n<function=now></function>"),
    ("llama", f"<|python_tag|>{LLAMA_CALLS}"),
    ("mistral_list", f'[TOOL_CALLS] [{CALL[:-1]}, "id": "abcdefghi"}}, {NOW}]'),
    ("mistral", f"[TOOL_CALLS]weather[ARGS]{OSLO}[TOOL_CALLS]now[ARGS]{{}}"),
    ("mistral", f"[TOOL_CALLS]weather[CALL_ID]abcdefghi[ARGS]{OSLO}[TOOL_CALLS]now{{}}"),
    ("granite", f"<|tool_call|>[{CALL}, {NOW}]"),
    ("granite", f"<tool_call>[\n  {CALL},\n  {NOW}\n]</tool_call>"),
    ("glm4", f"<|assistant|>weather\n{OSLO}<|assistant|>now \n{{}}"),
    ("glm45", f"<tool_call>weather\n{PAIRS}\n</tool_call>\n<tool_call>now</tool_call>"),
    ("tagged_list", f"<tool_calls>[{CALL}, {NOW}]</tool_calls>"),
    ("llama4", f"<|python_start|>{LLAMA_CALLS}<|python_end|>"),
    ("llama4", f"<|python_start|><|python_end|>{LLAMA_CALLS.replace('; ', '')}"),
    ("gemma4", f"<|tool_call>call:weather{OSLO}<tool_call|>\n<|tool_call>call:now{{}}"),
    (
        "gemma4",
        '<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>'
        "<|tool_call>call:now{}<tool_call|>",
    ),
]
BARE = [
    ("llama", LLAMA_CALLS),
    ("granite", f"[{CALL}, {NOW}]"),
    ("glm4", f"weather\n{OSLO}<|assistant|>now\n{{}}"),
]


@pytest.mark.parametrize(("family", "output"), MARKED + BARE)
def test_parallel_calls(family, output):
    for spelling in SPELLINGS:
        got = parse(dialect(family, spelling), f"\n{output}\n")
        assert (got.text, got.decoded) == ("", BOTH)


@pytest.mark.parametrize(("family", "output"), MARKED)
def test_reasoning_and_text_before_calls(family, output):
    got = parse(dialect(family), f"<think>\nHm.\n</think>\n\nLet me look.\n\n{output}")
    assert (got.reasoning, got.text, got.decoded) == ("Hm.", "Let me look.", BOTH)


@pytest.mark.parametrize(("family", "output"), MARKED + BARE)
def test_only_the_first_call_unless_parallel(family, output):
    got = parse(dialect(family), output, dataclasses.replace(AUTO, parallel=False))
    assert (got.text, got.decoded) == ("", BOTH[:1])


@pytest.mark.parametrize(("family", "output"), MARKED + BARE)
def test_arguments_stream_and_a_cut_leaves_them_open(family, output):
    for flush in (False, True):
        got = parse(dialect(family), output[: output.index("lo")], flush=flush)
        assert got == Joined(calls=[["weather", '{"city": "Os']])


@pytest.mark.parametrize(
    ("family", "output"),
    [
        ("hermes", "Write <tool_call> and then </tool_call>. "),
        ("hermes", '<tool_call>\n{"name": "wea'),
        ("hermes", '<tool_call>{"name": "weather", "city": "Oslo"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "now", "arguments": [1]}</tool_call>'),
        ("hermes", '<tool_call>{"name": 7, "arguments": {}}</tool_call>'),
        ("hermes", f"{CALL} <tool_"),
        ("qwen_coder", "Use <function=print> or <tool_call>\n<function=weather"),
        ("llama", '{"name": "Ada", "parameters": {}}'),
        ("llama", '{"name": "weather", "description": "Gets it", "parameters": {}}'),
        ("llama", f"You could send {CALL}"),
        ("mistral", "[TOOL_CALLS] is followed by {braces}"),
        ("granite", " [1, 2] and [a link](b)"),
        ("glm4", "weather is {fine}"),
        ("glm4", 'Plan\n{"steps": 1}'),
        ("glm45", "Write <tool_call> and a name, then </tool_call>."),
    ],
)
def test_what_only_looks_like_a_call_stays_text(family, output):
    assert parse(dialect(family, "text"), output) == Joined(text=output)


def test_an_answer_in_json_is_not_held_back():
    assert parse(dialect("llama"), '{"name": "Ada", "a', flush=False).text == '{"name": "Ada", "a'


def test_special_tokens_never_show():
    assert parse(dialect("llama"), "<|python_tag|>print(1)</think>").text == "print(1)"
    assert parse(dialect("mistral"), "a[TOOL_CALLS]b[ARGS]c").text == "abc"
    assert parse(dialect("mistral"), "a[TOOL_CALLS]b", tools=None).text == "ab"


@pytest.mark.parametrize("tools", [AUTO, None])
def test_text_may_spell_a_marker_that_belongs_inside_calls(tools):
    usage = "Usage: cli [OPTIONS] COMMAND [ARGS]..."
    assert parse(dialect("mistral"), usage, tools).text == usage


@pytest.mark.parametrize("end", ["\n</parameter>", ""])
def test_an_xml_value_may_hold_a_closing_tag(end):
    value = "a\n</function>\nb"
    call = f"<function=weather>\n<parameter=city>\n{value}{end}\n</function>"
    got = parse(dialect("qwen_coder"), f"<tool_call>\n{call}\n</tool_call>")
    assert (got.text, got.decoded) == ("", [("weather", {"city": value})])


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ('{"arguments": {"a": 1}, "name": "now"}', {"a": 1}),
        ('{"type": "function", "name": "now", "parameters": {"a": 1}}', {"a": 1}),
        (r'{"name": "now", "arguments": "{\"a\": 1}"}', {"a": 1}),
        ('{"name": "now", "arguments": null}', {}),
        ('{"name": "now", "arguments": {"a": "two\nlines"}}', {"a": "two\nlines"}),
        (r'{"name": "now", "arguments": {"a": "\"}</tool_call>\\"}}', {"a": '"}</tool_call>\\'}),
    ],
)
def test_ways_to_write_arguments(body, arguments):
    got = parse(dialect("hermes"), f"<tool_call>{body}</tool_call>")
    assert (got.text, got.decoded) == ("", [("now", arguments)])


def test_a_marked_call_of_an_unknown_tool_reaches_the_client():
    assert parse(dialect("mistral"), "[TOOL_CALLS]other[ARGS]{}").decoded == [("other", {})]


def test_a_broken_call_spoils_neither_the_next_nor_the_text():
    broken = '<tool_call>{"name": "now", "arguments": {"a": [1</tool_call>'
    got = parse(dialect("hermes"), f"One.\n{broken}\n<tool_call>{NOW}</tool_call>\nTwo.")
    assert got == Joined(text="One.\nTwo.", calls=[["now", '{"a": [1'], ["now", "{}"]])


def test_an_answer_with_a_format_is_never_searched_for_calls():
    quoting = '{"a": "<tool_call>{\\"name\\": \\"now\\"}"}'
    assert parse(dialect("hermes", "text"), quoting, constrained=True) == Joined(text=quoting)
    assert parse(dialect("llama"), NOW, constrained=True) == Joined(text=NOW)
    assert parse(dialect("llama"), f"<|python_tag|>{NOW}", constrained=True).decoded == BOTH[1:]


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "7", "7"),
        ({"type": "string"}, '  "a"\n\\<b>\n', '  "a"\n\\<b>\n'),
        ({"type": "string"}, "", ""),
        ({"type": "integer"}, "7", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "object"}, '{"a": [null]}', {"a": [None]}),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"anyOf": [{"type": "number"}, {"type": "string"}]}, "7", 7),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"allOf": [{"$ref": "#/$defs/word"}]}, "true", "true"),
        ({"$ref": "#/properties/key"}, "[1]", [1]),
        ({}, "plain", "plain"),
        (True, "1.5", 1.5),
    ],
)
def test_xml_values_take_their_schemas_type(schema, written, value):
    tool = Tool("f", {"properties": {"key": schema}, "$defs": {"word": {"type": "string"}}}, False)
    for end in ("\n</parameter>\n</function>", "\n</function>"):
        output = f"<tool_call>\n<function=f>\n<parameter=key>\n{written}{end}\n</tool_call>"
        got = parse(dialect("qwen_coder"), output, ToolUse((tool,), False, True))
        assert got.decoded == [("f", {"key": value})]
        assert type(got.decoded[0][1]["key"]) is type(value)


def test_gemmas_arguments_become_json():
    def quoted(text):
        return f'<|"|>{text}<|"|>'

    code = 'print("a\\n", {b: [1]})\n'
    written = f"{{code:{quoted(code)},at:[{{x y:-1.5e3,z:None}},true,{quoted('7')}],unit:C}}"
    got = parse(dialect("gemma4"), f"<|tool_call>call:now{written}<tool_call|>")
    expected = {"code": code, "at": [{"x y": -1500, "z": None}, True, "7"], "unit": "C"}
    assert (got.text, got.decoded) == ("", [("now", expected)])
    cut_off = parse(dialect("gemma4"), '<|tool_call>call:now{path:<|"|>/home')
    assert (cut_off.text, cut_off.calls) == ("", [["now", '{"path": "/home']])


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_gemma_thinks_in_a_channel_unless_the_prompt_has_closed_it(spelling):
    of = dialect("gemma4", spelling, reasoning=None)
    got = parse(of, "<|channel>thought\nHm.\n<channel|>Yes.")
    assert (got.reasoning, got.text) == ("Hm.", "Yes.")
    assert of.parser("<|channel>thought\n<channel|>", None, constrained=False) is None
