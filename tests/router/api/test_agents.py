"""What coding agents send beyond plain functions, and what they read in a refusal."""

import json

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.router.conftest import EOS, HELLO, refusal

PATCH = '*** Begin Patch\n+print("é")\n'
TOOLS = [
    {
        "type": "custom",
        "name": "apply_patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: hunk+"},
    },
    {
        "type": "namespace",
        "name": "mcp__files__",
        "description": "Files.",
        "tools": [{"type": "function", "name": "list"}],
    },
    {"type": "web_search"},
]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def last_prompt(rig, node):
    return rig.model.tokenizer.decode(list(node.calls[-1].request.prompt_token_ids))


@pytest.mark.parametrize("stream", [False, True])
async def test_custom_and_namespaced_tools_make_a_round_trip(rig, node, stream):
    written = f"{call('apply_patch', input=PATCH)}\n{call('mcp__files__list')}"
    node.answer = [*rig.model.encode(written), EOS]
    reply = await rig.post("/v1/responses", input="Hello", tools=TOOLS, stream=stream)
    if stream:  # the SDK itself does not check that the fields it declares are there
        seen = TypeAdapter(list[ResponseStreamEvent]).validate_python(events_of(reply))
        pieces = [e.delta for e in seen if e.type == "response.custom_tool_call_input.delta"]
        assert "".join(pieces) == PATCH
    response = seen[-1].response if stream else Response.model_validate(reply.json())
    patch, listing = response.output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "apply_patch", PATCH)
    assert (listing.namespace, listing.name, listing.arguments) == ("mcp__files__", "list", "{}")
    assert "start: hunk+" in last_prompt(rig, node)

    history = [
        {"type": "additional_tools", "role": "developer", "tools": TOOLS},
        *HELLO,
        *(item.model_dump() for item in response.output),
        {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Patched"},
        {"type": "function_call_output", "call_id": listing.call_id, "output": "a.py"},
    ]
    assert (await rig.post("/v1/responses", input=history)).status_code == 200
    for text in ("start: hunk+", "Begin Patch", call("mcp__files__list"), "Patched", "a.py"):
        assert text in last_prompt(rig, node)


def events_of(reply):
    return [json.loads(line[6:]) for line in reply.text.split("\n") if line.startswith("data: ")]


async def test_a_choice_of_tools_narrows_the_grammar_and_not_the_prompt(rig, node):
    named = {"type": "function", "name": "list", "namespace": "mcp__files__"}
    functions = [{"function": {"name": name}} for name in ("apply_patch", "mcp__files__list")]
    allowed = {"type": "allowed_tools", "mode": "required"}
    for path, tools, choice in [
        ("/v1/responses", TOOLS, named),
        ("/v1/responses", TOOLS, allowed | {"tools": [named]}),
        ("/v1/responses", TOOLS, allowed | {"tools": [TOOLS[1]]}),
        ("/v1/responses", TOOLS, allowed | {"tools": [named], "mode": "auto"}),
        ("/v1/chat/completions", functions, {"allowed_tools": allowed | {"tools": functions[1:]}}),
        ("/v1/chat/completions", functions, {"allowed_tools": {"tools": functions[1:]}}),
    ]:
        reply = await rig.post(path, input="Hi", messages=HELLO, tools=tools, tool_choice=choice)
        assert reply.status_code == 200, reply.text
        grammar = node.calls[-1].request.grammar
        assert rig.follows(grammar, call("mcp__files__list"))
        assert not rig.follows(grammar, call("apply_patch", input=""))
        assert "apply_patch" in last_prompt(rig, node)
    assert rig.follows(grammar, "No call is needed.")  # the last one's mode is auto
    choice = {"allowed_tools": allowed | {"tools": []}}
    assert "tool_choice" in refusal(await rig.chat(tools=functions, tool_choice=choice))


async def test_every_block_that_is_text_reaches_the_prompt(rig, node):
    blocks = [
        {"type": "tool_reference", "tool_name": "Alpha"},
        {"type": "document", "source": {"type": "text", "data": "Bravo"}},
        {"type": "document", "source": {"type": "content", "content": "Charlie"}},
        {"type": "search_result", "content": [{"type": "text", "text": "Delta"}]},
    ]
    result = {"type": "tool_result", "tool_use_id": "1", "content": blocks}
    await rig.post("/v1/messages?beta=true", messages=[{"role": "user", "content": [result]}])
    assert "You can call Alpha.\nBravo\nCharlie\nDelta" in last_prompt(rig, node)


async def test_an_overflow_has_the_words_that_anthropics_clients_act_on(rig, node):
    async def ask(text, max_tokens):
        fields = {"messages": [{"role": "user", "content": text}], "max_tokens": max_tokens}
        count = (await rig.post("/v1/messages/count_tokens", **fields)).json()["input_tokens"]
        message = (await rig.post("/v1/messages", **fields)).json()["error"]["message"]
        assert "maximum context length is 1000 tokens" in message
        return count, message

    count, message = await ask("Hi", 32000)
    assert f"input length and `max_tokens` exceed context limit: {count} + 32000 > 1000" in message
    count, message = await ask("a " * 1000, 1)
    assert message.startswith(f"prompt is too long: {count} tokens > 999 maximum")
    assert (await ask("a " * 50_000, 1))[1].startswith("prompt is too long")


@pytest.mark.parametrize(("stop", "reason"), [("city", "stop"), ("Observe", "tool_calls")])
async def test_a_call_that_a_stop_string_cuts_is_not_announced(rig, node, stop, reason):
    node.answer = [*rig.model.encode(call("f", city="Oslo") + " Observe"), EOS]
    reply = await rig.chat(tools=[{"function": {"name": "f"}}], stop=stop)
    [choice] = reply.json()["choices"]
    assert (choice["finish_reason"], len(choice["message"]["tool_calls"])) == (reason, 1)
