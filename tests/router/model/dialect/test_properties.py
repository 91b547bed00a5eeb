"""Parsers under arbitrary text, cut in arbitrary places."""

import itertools
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.router.model.dialect.support import (
    AUTO,
    MARKERS,
    SLOW_FAMILIES,
    SPELLINGS,
    TEMPLATES,
    dialect,
    parse,
)
from tests.router.model.dialect.test_calls import BARE, MARKED

seeded = settings(max_examples=120, derandomize=True, deadline=None, database=None)
every_family = pytest.mark.parametrize(
    "family",
    [
        pytest.param(each, marks=pytest.mark.slow if each in SLOW_FAMILIES else ())
        for each in TEMPLATES
    ],
)

FRAGMENTS = [
    *MARKERS,
    *'{}[]",:;\\<> \n',
    *('{"name": "now"', '"name":', '"arguments":', '"weather"', "now", "null", "[TOOL", "</"),
    *("<function=weather>", "<parameter=city>", "<parameter=days>", "</parameter>", "</function>"),
]


@st.composite
def outputs(draw, family, noise):
    """A good output with stretches of it replaced, since pure noise seldom gets into a call."""
    text = draw(st.sampled_from([output for name, output in MARKED + BARE if name == family]))
    text = draw(st.sampled_from(["", " ", "<think>\n\n</think>\n"])) + text
    for _ in range(draw(st.integers(0, 4))):
        at = draw(st.integers(0, len(text)))
        inserted = "".join(draw(st.lists(st.sampled_from(FRAGMENTS) | noise, max_size=4)))
        text = text[:at] + inserted + text[at + draw(st.sampled_from([0, 0, 1, 9, 999])) :]
    return text


@every_family
@seeded
@given(data=st.data(), spelling=st.sampled_from(SPELLINGS), constrained=st.booleans())
def test_cuts_change_nothing(family, data, spelling, constrained):
    text = data.draw(outputs(family, st.text(max_size=3)))
    tail = data.draw(st.sampled_from(["", "", "<think>", "</think>"]))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    pieces = [text[a:b] for a, b in itertools.pairwise([0, *cuts, len(text)])]
    whole, *others = (
        parse(dialect(family, spelling), each, tail=tail, constrained=constrained)
        for each in ([text], pieces, text)
    )
    assert others == [whole, whole]


@every_family
@seeded
@given(data=st.data())
def test_nothing_is_lost(family, data):
    """Greek is no part of any markup, so every letter must come out, unless in a call's id."""
    text = data.draw(outputs(family, st.text("αβγδ", min_size=1, max_size=3)))
    got = parse(dialect(family, "text"), [text], tail="</think>")
    if not got.calls:
        assert got.text == text
    kept = got.text + "".join(name + arguments for name, arguments in got.calls)
    without_ids = re.sub(r'\[CALL_ID\]\w*|"id":[^}]*', "", text)
    assert all(kept.count(letter) >= without_ids.count(letter) for letter in "αβγδ")


@seeded
@given(st.dictionaries(st.sampled_from(["city", "x"]), st.text() | st.sampled_from(FRAGMENTS)))
def test_any_arguments_come_back_as_written(arguments):
    call = json.dumps({"name": "weather", "arguments": arguments}, ensure_ascii=False)
    got = parse(dialect("hermes"), f"<tool_call>{call}</tool_call>")
    assert (got.text, got.decoded) == ("", [("weather", arguments)])


def test_every_single_cut_of_escapes():
    text = r'<tool_call>{"name": "now", "arguments": {"a": "\"\\", "b": "\n"}}</tool_call>'
    for at in range(len(text)):
        got = parse(dialect("hermes"), [text[:at], text[at:]])
        assert (got.text, got.decoded) == ("", [("now", {"a": '"\\', "b": "\n"})])


@every_family
def test_long_runs_neither_overflow_the_stack_nor_pile_up(family):
    opener = dialect(family).tool_format.openers[0]
    for unit in (" ", "[", '{"name":', opener, "<"):
        parser = dialect(family).parser("", AUTO, constrained=False)
        for piece in [f'{opener}{{"arguments": ', *[unit * 50] * 40]:
            parser.push(piece)
            # What is searched again at the next push is at most the beginning of a marker.
            assert len(parser._reader._text) - parser._reader._at < 16
        assert not parser.flush().calls
