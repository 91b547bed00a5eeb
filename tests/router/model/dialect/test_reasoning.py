import pytest

from router.model.dialect import Dialect
from router.model.tokenizer import Tokenizer
from tests.router.model.dialect.support import Joined, backend, dialect, parse


@pytest.mark.parametrize(
    ("tail", "output", "reasoning", "text"),
    [
        ("assistant\n", "\n<think>\nOne.\n\nTwo.\n</think>\n\nYes. ", "One.\n\nTwo.", "Yes. "),
        ("assistant\n", " No <think>thought</think>", "", " No <think>thought</think>"),
        ("assistant\n", "<think>Cut off </thi", "Cut off </thi", ""),
        ("assistant\n", "<thi", "", "<thi"),
        ("assistant\n<think>\n", "Hm.</think>Yes.", "Hm.", "Yes."),
        ("assistant\n<think>\n", "<think>Hm.</think>Yes.", "Hm.", "Yes."),
        ("<think>\n\n</think>\n\n", "<think>Yes.", "", "<think>Yes."),
        ("What is <think> for?\nassistant\n", "Yes.", "", "Yes."),
        ("", '<think><tool_call>{"name":"now"}</think>', '<tool_call>{"name":"now"}', ""),
    ],
)
def test_think_tags(tail, output, reasoning, text):
    assert parse(dialect("hermes", "added"), output, tail=tail) == Joined(reasoning, text)


@pytest.mark.parametrize(
    ("template", "name", "output"),
    [
        ("[THINK]", None, "[THINK]Hm.[/THINK]Yes."),
        ("content.split('</think>')", None, "<think>Hm.</think>Yes."),
        ("<response></response>", None, "<think>Hm.</think><response>Yes.</response>"),
        ("", "granite", "Here is my thought process:\nHm.\n\nHere's my response: Yes."),
        ("", "deepseek_r1", "<think>Hm.</think>Yes."),
    ],
)
def test_styles(template, name, output):
    found = Dialect.detect(template, Tokenizer(backend("special")), None, name)
    assert parse(found, output, tools=None) == Joined("Hm.", "Yes.")


@pytest.mark.parametrize("answer", ["Use <response><ok/></response> in XML", "</response> a"])
def test_only_the_answers_own_tags_are_dropped(answer):
    found = Dialect.detect("<response></response>", Tokenizer(backend("special")), None, None)
    output = f"<think>Hm.</think>\n<response>{answer}</response>"
    for pieces in (output, [output]):
        assert parse(found, pieces, tools=None) == Joined("Hm.", answer)


def test_a_formatted_answer_keeps_its_spaces():
    assert parse(dialect("hermes"), "<think></think>\n\n a ", constrained=True).text == " a "


def test_no_parser_when_there_is_nothing_to_parse():
    assert dialect("hermes", reasoning="none").parser("<think>", None, constrained=False) is None
    assert dialect("hermes", reasoning=None).parser("", None, constrained=False) is None
    assert dialect("hermes").parser("</think>\n\n", None, constrained=False) is None
