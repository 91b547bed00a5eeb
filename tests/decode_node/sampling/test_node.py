"""Sampling settings, grammars and prompt logprobs on a real decode node."""

import asyncio
import json
import math
import threading
from collections import Counter

import grpc
import pytest
import torch

from decode_node.step import prompt_logprobs
from kvrelay.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from tests.decode_node.sampling.harness import EOS, PROMPT, SCHEMA, decode_node
from tests.support.models.checkpoints import load_oracle, oracle_logprobs

EVERYTHING = {
    "temperature": 0.9,
    "top_p": 0.95,
    "seed": 7,
    "top_k": 20,
    "min_p": 0.01,
    "presence_penalty": -1,
    "frequency_penalty": 0.5,
    "repetition_penalty": 1.1,
    "logit_bias": {1001: 8, 500: 7},
}


@pytest.fixture(scope="module")
def oracle(tiny_model):
    return load_oracle(tiny_model)


def assert_logprobs(entries, tokens, expected, alternatives):
    assert [entry.chosen.token_id for entry in entries] == tokens
    for entry, row in zip(entries, expected, strict=True):
        assert entry.chosen.logprob == pytest.approx(float(row[entry.chosen.token_id]), abs=1e-3)
        best = row.topk(alternatives).values.tolist()
        assert [each.logprob for each in entry.top] == pytest.approx(best, abs=1e-3)
        assert [float(row[each.token_id]) for each in entry.top] == pytest.approx(best, abs=1e-3)


async def test_a_penalised_answer_is_that_of_transformers(node, oracle):
    expected = oracle.generate(
        torch.tensor([PROMPT]), do_sample=False, max_new_tokens=12, repetition_penalty=0.5
    )[0, len(PROMPT) :].tolist()
    assert (await node.generate({"repetition_penalty": 0.5})).tokens == expected
    assert (await node.generate()).tokens != expected


async def test_draws_follow_the_edited_distribution(node, oracle):
    prompt, draws = PROMPT[:3], 400
    logits = oracle_logprobs(oracle, prompt, [0])[0]
    logits[77] += (bias := float(logits.max() - logits[77]) + 0.5)
    values, ids = logits.topk(4)
    sampling = {"temperature": 0.7, "top_k": 4, "logit_bias": {77: bias}}
    counts = Counter()
    for seed in range(draws):
        answer = await node.generate(
            sampling | {"seed": seed}, prompt_token_ids=prompt, max_tokens=1
        )
        counts.update(answer.tokens)
    assert set(counts) == set(ids.tolist())
    for token, p in zip(ids.tolist(), (values / 0.7).softmax(0).tolist(), strict=True):
        assert abs(counts[token] - draws * p) < 4 * math.sqrt(draws * p * (1 - p))


async def test_logprobs_are_the_models_own(node, oracle):
    answer = await node.generate(EVERYTHING, grammar=SCHEMA, top_logprobs=3)
    expected = oracle_logprobs(oracle, PROMPT, answer.tokens)
    assert_logprobs(answer.logprobs, answer.tokens, expected, 3)


async def test_requests_in_one_batch_do_not_affect_each_other(node):
    requests = [
        {"sampling": EVERYTHING},
        {"sampling": EVERYTHING, "top_prompt_logprobs": 1},
        {},
        {"grammar": SCHEMA},
    ]
    alone = [(await node.generate(max_tokens=30, **each)).tokens for each in requests]
    together = await asyncio.gather(*(node.generate(max_tokens=30, **each) for each in requests))
    assert [answer.tokens for answer in together] == alone


@pytest.mark.parametrize("grammar", ["", SCHEMA], ids=["free", "schema"])
async def test_a_stream_resumes_from_any_token_on_another_node(node, engine, grammars, grammar):
    fields = {"grammar": grammar, "max_tokens": 30, "min_tokens": 9, "stop_token_ids": [EOS, 500]}
    whole = await node.generate(EVERYTHING, **fields)
    assert len(whole.tokens) > 9
    async with decode_node(engine, grammars) as other:
        for cut in range(1, len(whole.tokens)):
            rest = await other.generate(EVERYTHING, emitted_token_ids=whole.tokens[:cut], **fields)
            assert (rest.tokens, rest.finish) == (whole.tokens[cut:], whole.finish)


@pytest.mark.parametrize("temperature", [0, 1])
async def test_min_tokens_holds_off_the_requests_own_stop_tokens(node, temperature):
    sampling = {"temperature": temperature, "logit_bias": {500: 100}}
    answer = await node.generate(sampling, min_tokens=5, stop_token_ids=[500, 1 << 30])
    assert (answer.tokens.index(500), answer.finish) == (5, FINISH_REASON_STOP)


async def test_a_ban_holds_at_any_temperature(node):
    stops = range(10, 49152)
    answer = await node.generate({"temperature": 3e38}, min_tokens=12, stop_token_ids=stops)
    assert (max(answer.tokens) < 10, answer.finish) == (True, FINISH_REASON_LENGTH)


@pytest.mark.parametrize("stops", [[], [EOS]])
async def test_output_follows_a_schema_and_ends_with_it(node, grammars, stops):
    for seed in range(4):
        sampling = {"temperature": 1, "seed": seed, "top_k": 5, "logit_bias": {EOS: 100}}
        answer = await node.generate(
            sampling, grammar=SCHEMA, max_tokens=200, min_tokens=200, stop_token_ids=stops
        )
        value = json.loads(grammars.tokenizer.decode_str(answer.tokens))
        assert set(value) == {"name", "sizes"}
        assert set(value["sizes"]) <= {1, 22}
        assert answer.finish == FINISH_REASON_STOP


async def test_where_a_grammar_may_end_it_allows_only_the_requests_stop_tokens(node, grammars):
    sampling, grammar = {"logit_bias": {EOS: 100, 500: 50}}, "start: /[0-9]{3,}/"
    answer = await node.generate(sampling, grammar=grammar, stop_token_ids=[500])
    assert answer.tokens[3:] == [500]  # a digit is a token
    answer = await node.generate(sampling, grammar=grammar)
    assert grammars.tokenizer.decode_str(answer.tokens).isdigit()
    assert answer.finish == FINISH_REASON_LENGTH


@pytest.mark.parametrize(("stops", "token"), [([], EOS), ([500], 500)])
async def test_a_grammar_of_no_text_stops_at_once(node, stops, token):
    answer = await node.generate(grammar='start: ""', min_tokens=5, stop_token_ids=stops)
    assert (answer.tokens, answer.finish) == ([token], FINISH_REASON_STOP)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"grammar": "start: ("}, "grammar"),
        ({"grammar": 'start: "a"', "emitted_token_ids": [1000]}, "grammar"),
        ({"sampling": {"min_p": math.nan}}, "min_p"),
        ({"sampling": {"repetition_penalty": -1}}, "repetition_penalty"),
        ({"sampling": {"frequency_penalty": math.inf}}, "Penalties"),
        ({"sampling": {"logit_bias": {1: math.nan}}}, "logit_bias"),
        ({"sampling": {"logit_bias": {49152: 1}}}, "logit_bias"),
        ({"top_prompt_logprobs": 101}, "top_prompt_logprobs"),
        ({"top_prompt_logprobs": 1, "emitted_token_ids": [1]}, "top_prompt_logprobs"),
    ],
)
async def test_a_bad_request_is_refused(node, fields, reason):
    with pytest.raises(grpc.aio.AioRpcError, match=reason) as error:
        await node.generate(**fields)
    assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT


async def test_a_grammar_that_fails_in_mid_stream_fails_alone(node):
    other, received = node.start(max_tokens=200), []
    with pytest.raises(grpc.aio.AioRpcError, match="No token can follow") as error:
        async for response in node.start(grammar='start: /[0-9]{5}/ "x" dead\ndead: dead'):
            received += response.tokens.token_ids
    assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert received
    assert sum([len(response.tokens.token_ids) async for response in other]) == 200
    assert node.node.load().kv_tokens_held == 0


async def test_a_slow_grammar_holds_up_no_other_request(node, grammars, monkeypatch):
    started, go, compile = threading.Event(), threading.Event(), grammars.compile

    def slowly(grammar):
        started.set()
        assert go.wait(30)
        return compile(grammar)

    monkeypatch.setattr(grammars, "compile", slowly)
    slow = asyncio.create_task(node.generate(grammar=SCHEMA))
    await asyncio.to_thread(started.wait)
    assert (await node.generate()).tokens
    go.set()
    assert (await slow).tokens


@pytest.mark.parametrize("length", [1, 2, 37, 150])
async def test_prompt_logprobs_bypass_the_prefix_cache(node, oracle, length):
    prompt = list(range(2000, 2000 + length))
    plain = await node.generate(EVERYTHING, prompt_token_ids=prompt)
    answer = await node.generate(EVERYTHING, prompt_token_ids=prompt, top_prompt_logprobs=2)
    assert answer.tokens == plain.tokens
    assert list(answer.messages[0].prompt_logprobs) == answer.prompt_logprobs
    expected = oracle(torch.tensor([prompt])).logits[0, :-1].log_softmax(1)
    assert_logprobs(answer.prompt_logprobs, prompt[1:], expected, 2)


async def test_a_long_prompts_logprobs_lead_in_several_messages(node, monkeypatch):
    whole = await node.generate(top_prompt_logprobs=5)
    monkeypatch.setattr(prompt_logprobs, "_LOGPROBS_IN_A_MESSAGE", 100)
    split = await node.generate(top_prompt_logprobs=5)
    assert (split.prompt_logprobs, split.tokens) == (whole.prompt_logprobs, whole.tokens)
    sizes = [(len(each.prompt_logprobs), len(each.token_ids)) for each in split.messages[:4]]
    assert sizes == [(20, 0), (20, 0), (20, 0), (9, 1)]
