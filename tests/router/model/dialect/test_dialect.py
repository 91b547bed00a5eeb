import re

import pytest

from kvrelay.internal.errors import SetupError
from router.model.chat.template import ChatTemplate
from router.model.dialect import Dialect, read_back
from router.model.dialect.formats import granite, hermes, mistral, qwen_coder
from router.model.tokenizer import Tokenizer
from tests.router.model.dialect.support import TEMPLATES, backend, dialect, parse

CALLS = [
    {"id": "call_1", "function": {"name": "weather", "arguments": {"city": "Tromsø"}}},
    {"id": "call_2", "function": {"name": "now", "arguments": "{}"}},
]
CHAT = [
    {"role": "assistant", "content": None, "tool_calls": CALLS},
    {"role": "tool", "content": "Cold", "tool_call_id": "call_1"},
]


@pytest.mark.parametrize(
    ("template", "name", "expected"),
    [
        (None, None, hermes.FORMAT),
        ("{{ messages }}", None, hermes.FORMAT),
        (TEMPLATES["granite"], None, granite.FORMAT),
        (TEMPLATES["granite"], "granite4", hermes.FORMAT),
        (TEMPLATES["hermes"], "qwen3_xml", qwen_coder.FORMAT),
        (TEMPLATES["mistral"], "mistral", mistral.NAME_FIRST),
        (TEMPLATES["mistral_list"], "mistral", mistral.LIST),
    ],
)
def test_a_name_wins_over_the_template(template, name, expected):
    assert Dialect.detect(template, Tokenizer(backend("text")), name, None).tool_format is expected


def test_an_unknown_name_is_refused_with_the_known_ones():
    tokenizer = Tokenizer(backend("text"))
    with pytest.raises(SetupError, match=r"--tool-call-parser pythonic .* llama3_json"):
        Dialect.detect("", tokenizer, "pythonic", None)
    with pytest.raises(SetupError, match=r"--reasoning-parser other .* qwen3"):
        Dialect.detect("", tokenizer, None, "other")


def test_only_special_markers_need_spelling_out():
    spelled = {backend("special").id_to_token(id_) for id_ in dialect("llama").marker_ids}
    assert spelled == {"<|python_tag|>", "<think>", "</think>"}
    assert not dialect("llama", "added").marker_ids


def test_mistral_gets_ids_of_nine_letters_and_digits():
    of = dialect("mistral")
    [made] = parse(of, "[TOOL_CALLS]now[ARGS]{}").ids
    turn, result = of.history(CHAT)
    first, second = (call["id"] for call in turn["tool_calls"])
    assert all(re.fullmatch("[A-Za-z0-9]{9}", each) for each in (made, first, second))
    assert result["tool_call_id"] == first != second
    assert of.history([{"tool_call_id": made}]) == [{"tool_call_id": made}]


@pytest.mark.parametrize("family", ["granite", "llama"])
def test_calls_that_the_template_cannot_render_go_into_the_content(family):
    turn, result = dialect(family).history(CHAT)
    assert "tool_calls" not in turn and result == CHAT[1]
    got = parse(dialect(family), turn["content"])
    assert got.decoded == [("weather", {"city": "Tromsø"}), ("now", {})]


def test_other_history_is_left_alone():
    assert dialect("hermes").history(CHAT) == CHAT
    one_call = [CHAT[0] | {"tool_calls": CALLS[:1]}]
    assert dialect("llama").history(one_call) == one_call


def test_glm_gets_a_turn_for_each_call_and_result():
    chat = [CHAT[0] | {"content": "Wait.", "tool_calls": CALLS[:1]}, CHAT[1]]
    assert dialect("glm4").history(chat) == [
        {"role": "assistant", "content": "Wait."},
        {"role": "assistant", "metadata": "weather", "content": '{"city": "Tromsø"}'},
        {"role": "observation", "content": "Cold"},
    ]


@pytest.mark.parametrize(
    ("written", "named", "expected", "warning"),
    [
        ("<tool_call>JSON</tool_call>", False, "hermes", None),
        ("<TOOLCALL>[JSON]</TOOLCALL>", False, "nemotron_json", None),
        ("<TOOLCALL>[JSON]</TOOLCALL>", True, "hermes", "parser nemotron_json does"),
        ("<odd><tool_call>JSON</tool_call>", False, "hermes", "No parser does"),
    ],
)
def test_the_parser_must_read_back_what_the_template_writes(
    written, named, expected, warning, caplog
):
    source = "{{ tools }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
    source += written.replace("JSON", "{{ c.function | tojson }}")
    template = ChatTemplate(source + "{% endfor %}<end>{% endfor %}", {})
    chosen = read_back.checked(
        dialect("hermes"), lambda _, chat: template.render(chat.template_variables()), named=named
    )
    assert chosen.tool_format.names[0] == expected
    assert warning in caplog.text if warning else not caplog.text


def test_mistrals_past_thoughts_go_into_the_content():
    said = {"role": "assistant", "content": "Yes.", "reasoning": "Hm."}
    [turn] = dialect("mistral", reasoning="mistral").history([said])
    assert turn["content"] == "[THINK]Hm.[/THINK]Yes."


def test_gemma_gets_the_text_beside_a_call_in_its_result():
    turn, result = dialect("gemma4").history([CHAT[0] | {"content": "Wait."}, CHAT[1]])
    assert (turn["content"], turn["tool_calls"]) == ("", CALLS)
    assert result["content"] == "[With this call, the assistant said: Wait.]\nCold"
