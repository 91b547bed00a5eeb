"""Chats as agents send them, on templates that are as fussy as published ones."""

import pytest

from router.model.template import ChatTemplate
from router.requests.chat import Chat

EACH = "{% for m in messages %}CHECK[{{ m.role }}:{{ m.content }}]{% endfor %}"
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
    assert text == "[user:a][assistant:][tool:b][assistant:OK.][user:c]"


def test_a_tool_needs_only_a_name():
    source = "{% for t in tools or [] %}{{ t.function.name + t.function.description }}"
    source += "{{ t.function.parameters.properties | tojson }}{% endfor %}"
    tools = [{"function": {"name": "a"}}, {"function": {"name": "b", "parameters": {}}}]
    assert render(source, ["user:"], tools=tools) == "a{}b{}"
