import asyncio
import threading

import pytest

from router.api.http.transport import replies
from router.model.served_model import Model
from tests.router.conftest import ANSWER, EOS, HELLO, events, refusal, text_of
from tests.support.scripted import hangs, until


async def test_the_sdk_gets_one_answer_streamed_or_not(rig, node):
    plain = await rig.sdk.chat.completions.create(model="smol", messages=HELLO)
    options = {"include_usage": True}
    async with rig.sdk.chat.completions.stream(
        model="smol", messages=HELLO, stream_options=options
    ) as stream:
        joined = await stream.get_final_completion()
    for answer in (plain, joined):
        [choice] = answer.choices
        assert (choice.message.role, choice.message.content) == ("assistant", ANSWER)
        assert choice.finish_reason == "stop"
        assert answer.usage.prompt_tokens == len(node.calls[0].request.prompt_token_ids)
        assert answer.usage.completion_tokens == len(rig.answer)


async def test_each_message_is_one_chunk_even_without_text(rig, node):
    reply = await rig.chat(stream=True)
    assert reply.headers["content-type"] == "text/event-stream; charset=utf-8"
    *chunks, _ = events(reply)
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert len(deltas) == len(rig.answer)
    assert deltas[0] == {"role": "assistant", "content": " One"}
    assert {"content": ""} in deltas[:-1]
    assert not any("usage" in chunk for chunk in chunks)

    node.scripts = [lambda call: call.finish(per_message=4)]
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, _ = events(await rig.complete(stream=True, max_tokens=6, stream_options=options))
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [4, 6, 6]
    assert chunks[1]["choices"][0]["finish_reason"] == "length"
    assert chunks[2]["choices"] == []


async def test_options_reach_the_node(rig, node):
    await rig.complete([5, 6], temperature=0.5, top_p=0.25, seed=0, ignore_eos=True)
    await rig.complete([[5, 6]], temperature=1e-60, top_p=1e-60, seed=-2, logprobs=False)
    await rig.chat(max_tokens=9, max_completion_tokens=3)
    await rig.chat()
    explicit, extreme, limited, default = (call.request for call in node.calls)
    assert explicit.prompt_token_ids == extreme.prompt_token_ids == [5, 6]
    sampling = explicit.sampling
    assert (sampling.temperature, sampling.top_p, sampling.seed) == (0.5, 0.25, 0)
    assert (explicit.max_tokens, explicit.stop_token_ids) == (16, [])
    assert explicit.expected == node.status.identity
    assert (extreme.sampling.temperature, extreme.sampling.seed) == (0, 2**64 - 2)
    assert extreme.sampling.top_p > 0 and not extreme.HasField("top_logprobs")
    assert limited.max_tokens == 3
    assert default.max_tokens == 1000 - len(default.prompt_token_ids)
    assert default.stop_token_ids == [EOS]
    assert default.sampling.seed != limited.sampling.seed


async def test_spellings_of_one_chat_give_one_prompt(rig, node):
    def chat(role="system", user="a\ufffd\nb", assistant=""):
        turns = [(role, "Be brief."), ("assistant", assistant), ("user", user)]
        return [{"role": role, "content": content} for role, content in turns]

    parts = [{"type": "text", "text": "a\ufffd"}, {"type": "text", "text": "b"}]
    neutral = {"n": 1, "tools": [], "top_k": -1, "presence_penalty": 0.0, "novel": 1}
    nulls = dict.fromkeys(["stop", "seed", "logit_bias", "stream_options", "temperature", "model"])
    for messages in [
        chat(),
        chat("developer"),
        chat(user=parts),
        chat(user=["a\ufffd", {"type": "input_text", "text": "b"}]),
        chat(user="a\ud83d\nb"),
        chat(assistant=None),
    ]:
        assert (await rig.chat(messages, **neutral, **nulls)).status_code == 200
    assert len({tuple(call.request.prompt_token_ids) for call in node.calls}) == 1


@pytest.mark.parametrize("stream", [False, True])
async def test_a_stop_string_ends_the_text_and_frees_the_node(rig, node, stream):
    node.scripts = [hangs(after=4)]
    assert text_of(await rig.complete(stop=["", "e, tw"], stream=stream)) == " On"
    await until(lambda: node.calls[0].cancelled)


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word on /v1/completions
async def test_logprobs_have_the_shape_of_each_api(rig, node):
    chat = await rig.sdk.chat.completions.create(
        model="smol", messages=HELLO, logprobs=True, top_logprobs=2
    )
    content = chat.choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in content) == f"{ANSWER}<|im_end|>".encode()
    assert [entry.logprob for entry in content[0].top_logprobs] == [-0.5, -9999]
    assert any(entry.token.startswith("bytes:\\x") for entry in content)

    completion = await rig.sdk.completions.create(
        model="smol", prompt="Hi", logprobs=0, max_tokens=3
    )
    assert completion.choices[0].logprobs.model_dump() == {
        "tokens": [" One", ",", " two"],
        "token_logprobs": [-0.5] * 3,
        "top_logprobs": [{" One": -0.5}, {",": -0.5}, {" two": -0.5}],
        "text_offset": [0, 4, 5],
    }


BAD_FIELDS = [
    {"temperature": float("nan")},
    {"temperature": 10**400},
    {"temperature": -1},
    {"top_p": 7},
    {"top_p": "high"},
    {"max_tokens": -1},
    {"max_tokens": 10**30},
    {"seed": 2**64},
    {"stop": [1]},
    {"stop": ["a"] * 257},
    {"stream": "yes"},
    {"stream_options": []},
    {"logprobs": 21},
    {"n": 0},
    {"n": 129},
    {"top_k": -2},
    {"min_p": 2},
    {"frequency_penalty": 2.5},
    {"repetition_penalty": 0},
    {"logit_bias": {"two": 100}},
    {"logit_bias": {"49152": 1}},
    {"stop_token_ids": [49152]},
    {"min_tokens": 1000},
    {"truncate_prompt_tokens": -2},
    {"response_format": {"type": "xml"}},
    {"response_format": {"type": "json_schema"}},
    {"structured_outputs": {"regex": "a", "choice": ["b"]}},
    {"use_beam_search": True},
    {"best_of": 2},
    {"truncation_side": "right"},
    {"thinking_token_budget": 100},
]
BAD_PROMPTS = [
    ("", "empty"),
    ([], "empty"),
    (None, "prompt: Field required"),
    ([5, -1], "Token id -1"),
    ([49152], "Token id 49152"),
    ([1.5], "list of token ids"),
    ([True], "list of token ids"),
    (["a", 5], "or a batch"),
    (["a", ""], "empty"),
    (["a"] * 1025, "at most 1024"),
]
BAD_CHATS = [
    ({"messages": []}, "messages"),
    ({"messages": ["Hi"]}, "messages.0"),
    ({"messages": [{"role": "wizard"}]}, "messages.0.role"),
    ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
    ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "content part"),
    ({"tools": [{"type": "function"}]}, "tools"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"echo": True}, "echo"),
    ({"top_logprobs": 2}, "logprobs to be true"),
    ({"max_completion_tokens": -1}, "max_completion_tokens"),
]
BAD_BODIES = [
    (b'{"messages": [', "not valid JSON"),
    (b'{"a": "\xff"}', "not valid JSON"),
    (b"[]", "JSON object"),
    (b"[" * 100_000, "nested"),
]


async def test_bad_input_is_refused_with_its_cause(rig, node):
    for fields in BAD_FIELDS:
        [name] = fields
        assert name in refusal(await rig.complete(**fields))
        assert name in refusal(await rig.chat(**fields))
    for prompt, cause in BAD_PROMPTS:
        assert cause in refusal(await rig.complete(prompt))
    for fields, cause in BAD_CHATS:
        assert cause in refusal(await rig.chat(**fields))
    for body, cause in BAD_BODIES:
        assert cause in refusal(await rig.http.post("/v1/completions", content=body))
    assert "smol" in refusal(await rig.chat(model="other"), 404)
    assert "/v1/classify" in refusal(await rig.post("/v1/classify"), 404)
    assert "GET" in refusal(await rig.http.get("/v1/completions"), 405)
    assert node.calls == []


@pytest.mark.parametrize(("flag", "limit"), [(None, 60), (50, 50), (70, 60)])
async def test_the_context_limit_is_the_flag_or_the_largest_node(rig, flag, limit):
    await rig.add("decode", max_model_len=20)
    large = await rig.add("decode", max_model_len=60)
    await rig.start(max_model_len=flag)
    [entry] = (await rig.sdk.models.list()).data
    assert (entry.id, entry.max_model_len) == ("smol", limit)
    fits = await rig.complete([5] * 10, max_tokens=limit - 10)
    assert (fits.status_code, fits.headers["x-kvrelay-decode"]) == (200, large.address)
    for reply in (
        await rig.complete([5] * 10, max_tokens=limit - 9, stream=True),
        await rig.chat([{"role": "user", "content": "word " * 100}]),
    ):
        assert f"maximum context length is {limit} tokens" in refusal(reply)
        assert reply.headers["x-request-id"]


async def test_a_long_prefill_gets_headers_and_comments(rig, node, monkeypatch):
    monkeypatch.setattr(replies, "HEARTBEAT_SECONDS", 0.02)
    prefilled = asyncio.Event()

    async def slow(call):
        await prefilled.wait()
        await call.finish()

    node.scripts = [slow]
    body = {"prompt": "Hi", "stream": True}
    async with rig.http.stream("POST", "/v1/completions", json=body) as reply:
        assert reply.headers["x-kvrelay-decode"] == node.address
        lines = (line async for line in reply.aiter_lines() if line)
        assert [await anext(lines), await anext(lines)] == [": keep-alive"] * 2
        prefilled.set()
        assert [line async for line in lines][-1] == "data: [DONE]"


async def test_other_requests_are_served_while_one_is_tokenised(rig, node, monkeypatch):
    entered, released = threading.Event(), threading.Event()

    encode = Model.encode_with_pictures

    def slow_encode(*arguments):
        entered.set()
        assert released.wait(5)
        return encode(*arguments)

    monkeypatch.setattr(Model, "encode_with_pictures", slow_encode)
    slow = asyncio.create_task(rig.complete())
    await until(entered.is_set)
    assert (await rig.http.get("/live")).status_code == 200
    released.set()
    assert text_of(await slow) == ANSWER


async def test_tokenize_gives_what_a_request_would_send_and_detokenize_takes_it_back(rig, node):
    await rig.chat()
    chat = (await rig.post("/tokenize", messages=HELLO)).json()
    assert chat["tokens"] == node.calls[0].request.prompt_token_ids
    text = "Hi 🦩<|im_end|>" * 400  # longer than the context
    plain = (await rig.post("/tokenize", prompt=text, return_token_strs=True)).json()
    assert plain["count"] == len(plain["token_strs"]) > plain["max_model_len"] == 1000
    assert (await rig.post("/detokenize", tokens=plain["tokens"])).json() == {"prompt": text}
    assert "prompt" in refusal(await rig.post("/tokenize"))
    assert "vocabulary" in refusal(await rig.post("/detokenize", tokens=[49152]))


async def test_a_model_answers_to_each_of_its_names(rig):
    rig.change_model(names=("org/first", "second"))
    await rig.add("decode")
    await rig.start()
    assert [entry.id for entry in (await rig.sdk.models.list()).data] == ["org/first", "second"]
    assert (await rig.sdk.models.retrieve("org/first")).max_model_len == 1000
    assert (await rig.chat(model="second")).json()["model"] == "org/first"
