"""Chats as agents send them, on templates that are as fussy as published ones."""

import pytest

from router.errors import InvalidRequest
from router.model.chat.template import ChatTemplate
from router.requests.chat import Chat

EACH = (
    "{% for m in messages %}CHECK[{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}{% endfor %}]{% endfor %}"
)
OFFERS = "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}"
REFUSE = "{{ raise_exception('No') }}"
CALL = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "now"}}]}


def render(source, messages, **fields):
    """A string stands for a message: its role, a colon and its content."""
    messages = [
        dict(zip(("role", "content"), each.split(":"), strict=True))
        if isinstance(each, str)
        else each
        for each in messages
    ]
    chat = Chat.parse({"messages": messages, **fields})
    continues = chat.continue_final_message
    return ChatTemplate(source, {}).render(
        chat.template_variables(), continue_final_message=continues
    )


def checking(condition, action=REFUSE):
    return OFFERS + EACH.replace("CHECK", f"{{% if {condition} %}}{action}{{% endif %}}")


def test_a_template_that_takes_the_chat_gets_it_as_it_is():
    messages = ["system:a", "system:b", "user:c", "user:d", "system:e"]
    assert render(checking("false"), messages) == "".join(f"[{each}]" for each in messages)


@pytest.mark.parametrize("action", [REFUSE, "{% continue %}"], ids=["refuses", "drops"])
def test_no_system_message_is_refused_or_lost(action):
    messages = ["system:a", "developer:b", "user:c", "assistant:d", "system:e"]
    only_first = checking("m.role == 'system' and not loop.first", action)
    assert render(only_first, messages) == "[system:a\n\nb][user:c][assistant:d][user:e]"
    never = checking("m.role == 'system'", action)
    assert render(never, messages) == "[user:a][user:b][user:c][assistant:d][user:e]"


def test_roles_alternate_where_they_must():
    source = checking("(m.role == 'user') != (loop.index0 is even)")
    messages = ["system:a", "user:b", "user:c", "assistant:d", "assistant:e"]
    text = render(source, messages, continue_final_message=True)
    assert text == "[user:a\n\nb\n\nc][assistant:d\n\ne"


def test_a_user_may_speak_straight_after_a_result():
    source = checking("m.role == 'user' and not loop.first and loop.previtem.role == 'tool'")
    text = render(source, ["user:a", CALL, "tool:b", "user:c"])
    assert text == "[user:a][assistant:now][tool:b][assistant:OK.][user:c]"


def test_a_tool_needs_only_a_name():
    source = "{% for t in tools or [] %}{{ t.function.name + t.function.description }}"
    source += "{{ t.function.parameters.properties | tojson }}{% endfor %}"
    tools = [{"function": {"name": "a"}}, {"function": {"name": "b", "parameters": {}}}]
    assert render(source, ["user:"], tools=tools) == "a{}b{}"


def test_a_type_may_be_a_list_or_missing():
    source = "{% for t in tools or [] %}{{ t.function.name }}"
    source += "{% for p in t.function.parameters.properties.values() %}{{ ' ' + p.type }}"
    source += "{% endfor %}{% endfor %}"
    properties = {"a": {"type": ["null", "integer"]}, "b": {"anyOf": [{"type": "boolean"}]}}
    tools = [{"function": {"name": "f", "parameters": {"properties": properties}}}]
    assert render(source, ["user:"], tools=tools) == "f integer boolean"


def test_the_assistant_may_open_a_chat_or_say_nothing():
    source = checking("m.role == 'assistant' and (loop.first or not m.content)")
    assert render(source, ["assistant:a", "user:b"]) == "[user:Hello.][assistant:a][user:b]"
    assert render(source, ["user:a", "assistant:", "user:b"]) == "[user:a\n\nb]"


def test_a_system_message_stays_when_a_result_comes_last():
    source = checking("m.role == 'system' and messages[-1].role != 'user'", "{% continue %}")
    text = render(source, ["system:a", "user:b", CALL, "tool:c"])
    assert text == "[user:a\n\nb][assistant:now][tool:c]"


def test_calls_and_results_that_a_template_drops_are_written_out():
    source = OFFERS + "{% for m in messages if m.role != 'tool' %}[{{ m.content }}]{% endfor %}"
    call = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    text = render(source, ["user:a", CALL, "tool:a"])
    assert text == f"[a][{call}][<tool_response>\na\n</tool_response>]"


def test_the_text_beside_a_call_is_kept():
    messages = ["user:a", CALL | {"content": "b"}, "tool:c"]
    source = checking("false").replace("m.content", "'' if m.tool_calls else m.content")
    assert render(source, messages) == "[user:a][assistant:b][assistant:now][tool:c]"
    source = source.replace("false", "m.role == 'assistant' and m.content and not m.tool_calls")
    expected = "[user:a][assistant:now][tool:[With this call, the assistant said: b]\nc]"
    assert render(source, messages) == expected


def test_text_that_no_form_keeps_is_refused():
    with pytest.raises(InvalidRequest, match="leave out a user's message"):
        render("{{ messages[-1].content }}", ["user:a", "assistant:", "tool:", "assistant:a"])
    documents = [{"title": "Tides", "text": "At six."}]
    source = "{% for d in documents or [] %}{{ d.text }}{% endfor %}"
    assert render(source, ["user:"], documents=documents) == "At six."
    with pytest.raises(InvalidRequest, match="documents"):
        render(source.replace("d.text", "d.title"), ["user:"], documents=documents)
