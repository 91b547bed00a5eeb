"""gpt-oss's messages: what each header makes of its body, the grammar, and past turns."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from router.model.dialect import Dialect
from router.model.tokenizer import Tokenizer
from router.requests.tools import ToolUse
from tests.fuzz.outputs import parse_every_way
from tests.router.model.dialect.support import AUTO, SPELLINGS, backend, parse
from tests.router.model.dialect.test_calls import OSLO
from tests.router.model.dialect.test_grammar import ANSWER, STRICT, allows, assert_valid, walk
from tests.router.model.dialect.test_properties import seeded

NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
FINAL = "<|channel|>final<|message|>"
CALL = f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{OSLO}"
WEATHER = [["weather", OSLO]]
# An output, and its reasoning, text and calls.
CASES = [
    (f"{THOUGHT}{FINAL}Yes.", "Hm.", "Yes.", []),
    (f"{FINAL}Yes.<|end|>", "", "Yes.", []),
    (f"{THOUGHT}<|channel|>final <|constrain|>json<|message|>{OSLO}", "Hm.", OSLO, []),
    (f"{THOUGHT}{THOUGHT}{FINAL}Yes.", "Hm.\n\nHm.", "Yes.", []),
    (f"{THOUGHT}{CALL}<|call|>", "Hm.", "", WEATHER),
    (f" to=functions.weather<|channel|>commentary json<|message|>{OSLO}", "", "", WEATHER),
    (f"<|channel|>analysis to=functions.weather code<|message|>{OSLO}", "", "", WEATHER),
    (f"{THOUGHT}<|channel|>commentary<|message|>Wait.{NEXT}{CALL}", "Hm.", "Wait.", WEATHER),
    (f"<|channel|>commentary<|message|>Wait.{NEXT}{FINAL}Yes.", "", "Wait.\n\nYes.", []),
    (f"{THOUGHT}<|channel|>analysis to=python<|message|>print(1)", "Hm.\n\nprint(1)", "", []),
    (f"{THOUGHT}<|channel|>fin", "Hm.", "", []),
    ("to=be, or not", "", "to=be, or not", []),  # as a continued message may begin
]


def harmony(spelling="special", reasoning=None):
    return Dialect.detect("<|channel|>", Tokenizer(backend(spelling)), None, reasoning)


@pytest.mark.parametrize(("output", "reasoning", "text", "calls"), CASES)
def test_a_header_says_what_its_message_is(output, reasoning, text, calls):
    for spelling in SPELLINGS:
        got = parse_every_way(harmony(spelling), output, AUTO)
        assert (got.reasoning, got.text, got.calls) == (reasoning, text, calls)
    if not calls:
        assert parse(harmony(), output, None) == got


def test_without_tools_a_call_is_text_and_without_a_reasoning_parser_a_thought_is():
    got = parse(harmony(), CALL, None)
    assert (got.text, got.calls) == (OSLO, [])
    got = parse(harmony(reasoning="none"), f"{THOUGHT}{FINAL}Yes.", None)
    assert (got.reasoning, got.text) == ("", "Hm.\n\nYes.")


def test_stop_strings_are_not_sought_in_the_answers_header():
    parser = harmony().parser("", None, constrained=False)
    assert "".join(map(parser.take_thought, f"{THOUGHT}{FINAL}Yes.")) == "Yes."


@seeded
@given(
    st.lists(st.sampled_from([NEXT, THOUGHT, FINAL, CALL, CALL[:30], "<|", "to=", " ", "a", "{"]))
)
def test_cuts_change_nothing(pieces):
    parse_every_way(harmony(), "".join(pieces), AUTO)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_grammar_leaves_the_thought_free_and_holds_the_rest(spelling):
    of = harmony(spelling)
    required = of.grammar("", None, ToolUse(STRICT, required=True, parallel=True))
    chosen = of.grammar("", None, ToolUse(STRICT, required=False, parallel=True))
    formatted = of.grammar("", ANSWER, None)
    for start in ("", THOUGHT):
        assert allows(required, start + CALL, spelling) and allows(chosen, start + CALL, spelling)
        assert not allows(chosen, start + CALL.replace("2", "0"), spelling)
        assert allows(chosen, f"{start}{FINAL}Yes.", spelling)
        assert not allows(required, f"{start}{FINAL}Yes.", spelling)
        assert not allows(formatted, f"{start}{FINAL}Yes.", spelling)
    for seed in range(4):
        got = parse(of, [walk(required, spelling, seed)])
        assert (got.text, len(got.calls)) == ("", 1)
        assert_valid(got.decoded)
        got = parse(of, [walk(formatted, spelling, seed)], None, constrained=True)
        assert got.text == '{"name":"now"}'


def test_each_past_call_gets_a_turn_before_its_own_result():
    a, b = ({"id": name, "function": {"name": name, "arguments": {}}} for name in "ab")
    result_a, result_b = ({"role": "tool", "tool_call_id": name, "content": ""} for name in "ab")
    calls = {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": [a, b]}
    assert harmony().history([calls, result_b, result_a]) == [
        {"role": "assistant", "content": "Wait."},
        {"role": "assistant", "content": "", "tool_calls": [b]},
        result_b,
        {"role": "assistant", "content": "", "tool_calls": [a], "thinking": "Hm."},
        result_a,
    ]


def test_past_text_may_hold_no_token_of_a_header():
    assert harmony().marker_ids and not harmony().markers
