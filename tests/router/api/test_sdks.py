"""Each API through its own makers' SDK: reasoning, a tool round trip, and failures."""

import json

import anthropic
import openai
import pytest

from router.model.dialect import Dialect
from tests.router.conftest import ANSWER, EOS, HELLO, refusal
from tests.support.scripted import hangs, until

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Looks it up.", "parameters": CITY}
ARGUMENTS = [{"city": "Tromsø"}, {"city": "Lima 🦩"}]
CALLS = "\n".join(
    f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{each["city"]}"}}}}\n</tool_call>'
    for each in ARGUMENTS
)
WRITTEN = f"<think>Two cities.</think>Let me look.\n{CALLS}"
both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
async def node(rig):
    """It reasons, speaks and makes two calls."""
    model = rig.model
    rig.change_model(dialect=Dialect.detect(model.template.source, model.tokenizer, None, "qwen3"))
    node = await rig.add("decode")
    node.answer = [*model.encode(WRITTEN), EOS]
    await rig.start(api_key=("none",))
    return node


@pytest.fixture
async def claude(rig, node):
    async with anthropic.AsyncAnthropic(
        base_url=rig.endpoints.url, api_key="none", max_retries=0
    ) as client:
        yield client


def last_prompt(rig, node):
    return rig.model.tokenizer.decode(list(node.calls[-1].request.prompt_token_ids))


def check_round_trip(rig, node):
    prompt = last_prompt(rig, node)
    assert prompt.index("Looks it up.") < prompt.index("Let me look.") < prompt.index("Tromsø")
    assert prompt.index("Lima 🦩") < prompt.index("Snow") < prompt.index("Fog")


@both_ways
async def test_chat_completions(rig, node, stream):
    async def ask(messages):
        fields = {"model": "smol", "messages": messages}
        fields["tools"] = [{"type": "function", "function": WEATHER}]
        if not stream:
            return (await rig.sdk.chat.completions.create(**fields)).choices[0]
        async with rig.sdk.chat.completions.stream(
            **fields | {"tools": [{"type": "function", "function": WEATHER | {"strict": True}}]}
        ) as events:
            return (await events.get_final_completion()).choices[0]

    choice = await ask(HELLO)
    message = choice.message
    assert (choice.finish_reason, message.content) == ("tool_calls", "Let me look.")
    assert message.reasoning == message.reasoning_content == "Two cities."
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == ARGUMENTS
    assert len({call.id for call in message.tool_calls}) == 2

    node.answer = rig.answer
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(message.tool_calls, ["Snow", "Fog"], strict=True)
    ]
    choice = await ask([*HELLO, message.model_dump(), *results])
    assert (choice.finish_reason, choice.message.content.strip()) == ("stop", ANSWER.strip())
    check_round_trip(rig, node)


@both_ways
async def test_responses(rig, node, stream):
    async def ask(items, **fields):
        tools = [{"type": "function", **WEATHER}, {"type": "web_search"}]
        fields |= {"model": "smol", "input": items, "instructions": "Be brief.", "tools": tools}
        if not stream:
            return await rig.sdk.responses.create(**fields)
        async with rig.sdk.responses.stream(**fields) as events:
            seen = [event async for event in events]
        response = seen[-1].response
        assert [event.sequence_number for event in seen] == list(range(len(seen)))
        done = [event.item for event in seen if event.type == "response.output_item.done"]
        assert [item.id for item in done] == [item.id for item in response.output]
        texts = [event.delta for event in seen if event.type == "response.output_text.delta"]
        assert "".join(texts) == response.output_text
        return response

    response = await ask("Hello")
    thought, _, *calls = response.output
    assert (response.status, response.output_text) == ("completed", "Let me look.")
    assert thought.content[0].text == "Two cities."
    assert [json.loads(call.arguments) for call in calls] == ARGUMENTS
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < len(node.answer)
    assert response.usage.output_tokens == len(node.answer)

    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": text}
        for call, text in zip(calls, ["Snow", "Fog"], strict=True)
    ]
    history = [*HELLO, *(item.model_dump() for item in response.output), *results]
    response = await ask(history, max_output_tokens=2)
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    check_round_trip(rig, node)


@both_ways
async def test_messages(rig, node, claude, stream):
    tools = [{"name": "weather", "description": "Looks it up.", "input_schema": CITY}]
    usual = {"model": "smol", "system": "Be brief.", "tools": tools}

    async def ask(messages, **fields):
        fields |= usual | {"messages": messages, "max_tokens": 200}
        if not stream:
            return await claude.messages.create(**fields)
        async with claude.messages.stream(**fields) as events:
            return await events.get_final_message()

    message = await ask(HELLO)
    thought, text, *calls = message.content
    assert (message.stop_reason, thought.thinking, text.text) == (
        "tool_use",
        "Two cities.",
        "Let me look.",
    )
    assert [call.input for call in calls] == ARGUMENTS
    count = await claude.messages.count_tokens(**usual, messages=HELLO)
    assert count.input_tokens == message.usage.input_tokens
    assert count.input_tokens == len(node.calls[0].request.prompt_token_ids)

    node.answer, node.cached_tokens = rig.answer, 32
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": text}]}
        for call, text in zip(calls, ["Snow", "Fog"], strict=True)
    ]
    turns = [
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": results},
    ]
    message = await ask([*HELLO, *turns], stop_sequences=["two"])
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "two")
    assert message.usage.cache_read_input_tokens == 32
    assert message.usage.input_tokens == len(node.calls[1].request.prompt_token_ids) - 32
    check_round_trip(rig, node)


async def test_a_billing_header_stays_out_of_the_prompt_and_a_last_answer_goes_on(
    rig, node, claude
):
    for number in range(2):
        texts = [f"x-anthropic-billing-header: cch={number};", "Be brief."]
        await claude.messages.create(
            model="smol",
            max_tokens=1,
            system=[{"type": "text", "text": text} for text in texts],
            messages=[*HELLO, {"role": "assistant", "content": "Well,"}],
        )
        assert last_prompt(rig, node) == (
            "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHello<|im_end|>\n"
            "<|im_start|>assistant\nWell,"
        )


async def test_every_api_enforces_a_named_tool_and_a_format_after_the_reasoning(rig, node):
    other = WEATHER | {"name": "other"}
    schema = {"type": "json_schema", "schema": CITY}
    chat, responses, messages = {"messages": HELLO}, {"input": "Hello"}, {"messages": HELLO}
    call = "<think>Hm.</think>" + CALLS.partition("\n<tool_call>")[0]
    for path, fields in {
        "/v1/chat/completions": chat
        | {
            "tools": [{"function": other}, {"function": WEATHER}],
            "tool_choice": {"type": "function", "function": {"name": "weather"}},
        },
        "/v1/responses": responses
        | {
            "tools": [{"type": "function"} | each for each in (other, WEATHER)],
            "tool_choice": {"type": "function", "name": "weather"},
        },
        "/v1/messages": messages
        | {
            "tools": [{"name": name, "input_schema": CITY} for name in ("other", "weather")],
            "tool_choice": {"type": "tool", "name": "weather"},
        },
    }.items():
        assert (await rig.post(path, **fields)).status_code == 200
        grammar = node.calls[-1].request.grammar
        assert rig.follows(grammar, call)
        assert not rig.follows(grammar, call.replace("weather", "other"))
    for path, fields in {
        "/v1/chat/completions": chat | {"response_format": schema | {"json_schema": schema}},
        "/v1/responses": responses | {"text": {"format": schema}},
        "/v1/messages": messages | {"output_config": {"format": schema}},
    }.items():
        assert (await rig.post(path, **fields)).status_code == 200
        grammar = node.calls[-1].request.grammar
        assert rig.follows(grammar, '<think>Any {text.</think>{"city": "Oslo"}')
        assert not rig.follows(grammar, "<think>Any {text.</think>{}")


async def test_a_call_that_was_cut_short_is_taken_back(rig, node):
    tools = [{"function": WEATHER}]
    reply = await rig.chat(tools=tools, max_tokens=len(node.answer) - 9)
    [choice] = reply.json()["choices"]
    cut = choice["message"]["tool_calls"][1]["function"]["arguments"]
    assert choice["finish_reason"] == "length" and not cut.endswith("}")
    assert (await rig.chat([*HELLO, choice["message"], *HELLO], tools=tools)).status_code == 200


async def test_a_failure_in_mid_stream_raises_in_every_sdk(rig, node, claude):
    async def fails(call):
        await call.emit(8)
        await call.refuse("It broke.")

    node.scripts = [fails] * 3
    for create, fields, error in [
        (rig.sdk.chat.completions.create, {"messages": HELLO}, openai.APIError),
        (rig.sdk.responses.create, {"input": "Hello"}, openai.APIError),
        (claude.messages.create, {"messages": HELLO, "max_tokens": 99}, anthropic.APIError),
    ]:
        events = await create(model="smol", stream=True, **fields)
        with pytest.raises(error, match="It broke"):
            _ = [event async for event in events]


async def test_leaving_a_messages_stream_frees_the_node(node, claude):
    node.scripts = [hangs(after=1)]
    async with claude.messages.stream(model="smol", messages=HELLO, max_tokens=9) as events:
        await anext(events)
    await until(lambda: node.calls[0].cancelled)


async def test_refusals_have_each_apis_shape(rig, node, claude):
    image = [{"role": "user", "content": [{"type": "image", "source": {}}]}]
    for client, fields, error, kind in [
        (claude.with_options(api_key="wrong"), {}, anthropic.AuthenticationError, "authentication"),
        (claude, {"model": "other"}, anthropic.NotFoundError, "not_found"),
        (claude, {"messages": image}, anthropic.BadRequestError, "invalid_request"),
    ]:
        with pytest.raises(error) as caught:
            await client.messages.create(
                **{"model": "smol", "messages": HELLO} | fields, max_tokens=1
            )
        assert caught.value.body["error"]["type"] == f"{kind}_error"
    for fields, cause in [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"n": 2}, "n is not supported"),
    ]:
        assert cause in refusal(await rig.post("/v1/responses", **{"input": "Hi"} | fields))
    assert node.calls == []
