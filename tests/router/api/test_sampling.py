"""What a request's options become on the way to a node, and on the way back."""

import asyncio
import json

import pytest

from kvrelay.v1.common_pb2 import Logprob, TokenLogprobs
from kvrelay.v1.decode_pb2 import DecodeResponse, Interruption, Tokens
from router.requests.options import SamplingOptions
from tests.router.conftest import ANSWER, EOS, HELLO, events, refusal, text_of
from tests.support.scripted import hangs, interrupts, until


async def test_every_sampling_option_reaches_the_node(rig, node):
    shared = {
        "top_k": 40,
        "min_p": 0.25,
        "presence_penalty": 0.5,
        "frequency_penalty": -1,
        "repetition_penalty": 1.5,
    }
    await rig.complete(**shared, logit_bias={"7": 1e9, "8": -2}, min_tokens=3, stop_token_ids=[9])
    request = node.calls[0].request
    assert {name: getattr(request.sampling, name) for name in shared} == shared
    assert dict(request.sampling.logit_bias) == {7: 100, 8: -2}
    assert (request.min_tokens, request.stop_token_ids) == (3, [EOS, 9])


async def test_suppressed_tokens_are_ruled_out_unless_a_request_biases_them(rig):
    rig.change_model(suppressed_token_ids=frozenset({7, 8}))
    node = await rig.add("decode")
    await rig.start()
    await rig.complete(logit_bias={"8": 1, "9": 2})
    assert dict(node.calls[0].request.sampling.logit_bias) == {7: -100, 8: 1, 9: 2}


async def test_an_explicit_value_beats_the_models_default_and_null_does_not(rig):
    rig.change_model(sampling=SamplingOptions(temperature=0.5, top_k=20, repetition_penalty=1.25))
    node = await rig.add("decode")
    await rig.start()
    await rig.complete(temperature=None)
    await rig.complete(temperature=0, top_k=-1, repetition_penalty=1)
    found = [call.request.sampling for call in node.calls]
    assert [(s.temperature, s.top_k, s.repetition_penalty) for s in found] == [
        (0.5, 20, 1.25),
        (0, 0, 1),
    ]


async def test_a_seed_of_minus_one_is_a_new_one_each_time(rig, node):
    for seed in (-1, -1, -2, -2):
        await rig.complete(seed=seed)
    first, second, *fixed = (call.request.sampling.seed for call in node.calls)
    assert first != second and fixed == [2**64 - 2] * 2


async def test_how_an_answer_ends(rig, node):
    async def end(**fields):
        [choice] = (await rig.complete(**fields)).json()["choices"]
        return choice["text"], choice["stop_reason"]

    comma = rig.answer[1]
    assert await end() == (ANSWER, None)
    assert await end(stop=",") == (" One", ",")
    assert await end(stop=",", include_stop_str_in_output=True) == (" One,", ",")
    assert await end(stop=",", min_tokens=2) == (" One, two", ",")
    assert await end(stop_token_ids=[comma]) == (" One", comma)
    text, _ = await end(ignore_eos=True, skip_special_tokens=False, max_tokens=len(rig.answer))
    assert text == f"{ANSWER}<|im_end|>"


async def test_truncation_keeps_the_end_and_only_when_asked(rig, node):
    prompt = list(range(100, 1600))
    refusal(await rig.complete(prompt))
    await rig.complete(prompt, truncate_prompt_tokens=3)
    await rig.complete(prompt, truncate_prompt_tokens=-1, max_tokens=10)
    assert [call.request.prompt_token_ids for call in node.calls] == [prompt[-3:], prompt[-990:]]


@pytest.mark.parametrize("stream", [False, True])
async def test_batched_prompts_have_n_choices_each(rig, node, stream):
    options = {"n": 2, "seed": 3, "return_token_ids": True}
    reply = await rig.complete(
        [[5], [6, 7]], stream=stream, stream_options={"include_usage": True}, **options
    )
    chunks = events(reply)[:-1] if stream else [reply.json()]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    for index, prompt in enumerate([[5], [5], [6, 7], [6, 7]]):
        own = [choice for choice in choices if choice["index"] == index]
        assert "".join(choice["text"] for choice in own) == ANSWER
        assert [token for choice in own for token in choice["token_ids"]] == rig.answer
        assert own[0]["prompt_token_ids"] == prompt
    usage = chunks[-1]["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (3, 4 * len(rig.answer))
    sent = [call.request for call in node.calls]
    draws = sorted((r.prompt_token_ids[0], r.sampling.choice, r.sampling.seed) for r in sent)
    assert draws == [(5, 0, 3), (5, 1, 3), (6, 0, 3), (6, 1, 3)]
    assert len({request.request_id for request in sent}) == 4


async def test_later_choices_wait_for_the_prompt_and_go_where_it_is(rig):
    nodes = [await rig.add("decode", caches_prefixes=True) for _ in range(2)]
    await rig.add("prefill")
    await rig.start(disaggregate="always")
    prefilled = asyncio.Event()

    async def slow(call):
        await prefilled.wait()
        await call.finish()

    for node in nodes:
        node.scripts = [slow]
    reply = asyncio.create_task(rig.chat(n=4))
    [used] = await until(lambda: [node for node in nodes if node.calls])
    await asyncio.sleep(0.1)
    assert sum(len(node.calls) for node in nodes) == 1
    prefilled.set()
    assert [choice["index"] for choice in (await reply).json()["choices"]] == [0, 1, 2, 3]
    assert [call.request.HasField("prefill") for call in used.calls] == [True, False, False, False]


async def test_one_choice_that_fails_frees_the_others(rig, node):
    async def refuses(call):
        await until(lambda: len(node.calls) == 3)
        await call.refuse("No.")

    node.scripts = [hangs(after=1), hangs(), refuses]
    assert "No." in refusal(await rig.complete(n=3))
    await until(lambda: node.calls[0].cancelled and node.calls[1].cancelled)
    await until(lambda: not rig.endpoints.service.admission.open_requests)


async def test_choices_count_as_open_requests(rig):
    node = await rig.add("decode")
    await rig.start(max_concurrent_requests=4)
    assert "at most 4" in refusal(await rig.complete(n=5))
    node.scripts = [hangs()]
    waiting = asyncio.create_task(rig.complete(n=3))
    await until(lambda: node.calls)
    refusal(await rig.complete(n=2), 429)
    assert text_of(await rig.complete()) == ANSWER
    waiting.cancel()
    await until(lambda: not rig.endpoints.service.admission.open_requests)


def scores_prompt(then):
    async def script(call):
        for token_id in call.request.prompt_token_ids[1:]:  # a message each, as for a long prompt
            entry = TokenLogprobs(chosen=Logprob(token_id=token_id, logprob=-2))
            await call.context.write(DecodeResponse(tokens=Tokens(prompt_logprobs=[entry])))
        await then(call)

    return script


@pytest.mark.parametrize("max_tokens", [0, 2])
async def test_echo_scores_the_prompt_once_through_failures(rig, max_tokens):
    node = await rig.add("decode", caches_prefixes=True)
    await rig.add("prefill")
    await rig.start(disaggregate="always")
    preempted = Interruption.CAUSE_PREEMPTED
    node.scripts = [scores_prompt(interrupts(preempted, after)) for after in (0, 1)]
    reply = await rig.complete(
        "Hi there<|im_end|>", echo=True, logprobs=0, max_tokens=max_tokens, n=2
    )
    output = [" One", ","][:max_tokens]
    for choice in reply.json()["choices"]:
        assert choice["text"] == "Hi there<|im_end|>" + "".join(output)
        assert choice["logprobs"] == {
            "tokens": ["Hi", " there", "<|im_end|>", *output],
            "token_logprobs": [None, -2, -2] + [-0.5] * max_tokens,
            "top_logprobs": [None, {" there": -2}, {"<|im_end|>": -2}]
            + [{text: -0.5} for text in output],
            "text_offset": [0, 2, 8, 18, 22][: 3 + max_tokens],
        }
    assert reply.json()["usage"]["completion_tokens"] == 2 * max_tokens
    scoring = [call.request for call in node.calls if call.request.HasField("top_prompt_logprobs")]
    assert len(scoring) == 2 and not any(request.HasField("prefill") for request in scoring)


CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
FORMATS = [
    ({"response_format": {"type": "json_object"}}, '{"a": [1]}', "[1]"),
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}}, None, "{}"),
    ({"guided_json": json.dumps(CITY), "response_format": {"type": "json_object"}}, None, "{}"),
    ({"structured_outputs": {"json": CITY}}, None, "{" + " " * 100 + '"city": "Oslo"}'),
    ({"structured_outputs": {"choice": ["é🦩", 'a"']}}, "é🦩", "a"),
    ({"guided_choice": ["yes", "no"]}, "no", "yesno"),
    ({"guided_regex": r"\d+/\d"}, "12/3", "12/"),
    ({"guided_regex": r"^[\d.]\d$"}, ".1", "٣1"),
    ({"guided_grammar": '?start: "a" | "b"'}, "b", "c"),
    ({"guided_grammar": 'root ::= "a"+ "b"'}, "aab", "b"),
    ({"structured_outputs": {"grammar": 'start: "x" /[0-9]/'}}, "x1", "xx"),
]


async def test_each_spelling_of_a_format_becomes_its_grammar(rig, node):
    for fields, good, bad in FORMATS:
        for ask in (rig.chat, rig.complete):
            assert (await ask(**fields)).status_code == 200
            grammar = node.calls[-1].request.grammar
            assert rig.follows(grammar, good or '{"city": "Oslo"}'), fields
            assert not rig.follows(grammar, bad), fields


async def test_response_format_holds_on_every_endpoint(rig, node):
    fields = {"input": "Hi", "messages": HELLO, "response_format": {"type": "json_object"}}
    for path in ("/v1/responses", "/v1/messages"):
        assert (await rig.post(path, **fields, max_tokens=9)).status_code == 200
        grammar = node.calls[-1].request.grammar
        assert rig.follows(grammar, "{}") and not rig.follows(grammar, "[]")


async def test_a_format_that_does_not_compile_is_refused_before_any_node_hears(rig, node):
    for fields, cause in [
        ({"guided_json": {"type": "string", "pattern": "("}}, "does not compile"),
        ({"guided_json": {"$ref": "#/nowhere"}}, "does not compile"),
        ({"guided_json": "{"}, "not valid JSON"),
        ({"guided_json": {"const": "x" * 300_000}}, "limit"),
        ({"guided_regex": "["}, "does not compile"),
        ({"guided_grammar": "start: missing"}, "does not compile"),
        ({"guided_choice": []}, "choice"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "only one"),
        ({"guided_regex": "a", "structured_outputs": {"regex": "b"}}, "two values"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag"),
        ({"structured_outputs": {"disable_additional_properties": True}}, "disable_additional"),
    ]:
        assert cause in refusal(await rig.chat(**fields, stream=True)), fields
    assert node.calls == []


async def test_a_resumed_stream_keeps_its_grammar(rig, node):
    node.scripts = [interrupts(Interruption.CAUSE_PREEMPTED, after=2)]
    await rig.chat(guided_regex=".*")
    first, second = (call.request for call in node.calls)
    assert first.grammar == second.grammar != ""
    assert second.emitted_token_ids == rig.answer[:2]
