"""Steps that skip the scheduler give the tokens of steps that do not."""

import asyncio

import pytest

from decode_node.step.model_runner import ModelRunner
from kvrelay.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from tests.decode_node.sampling.harness import PROMPT

WARM = {"temperature": 1.5, "seed": 7}


@pytest.fixture(autouse=True)
def further_steps(monkeypatch):
    """Lists each further step's number of streams. No message falls due to cut them short."""
    sizes = []
    execute_next = ModelRunner.execute_next

    def counting(self, samplings):
        sizes.append(len(samplings))
        return execute_next(self, samplings)

    monkeypatch.setattr(ModelRunner, "execute_next", counting)
    monkeypatch.setattr("decode_node.step.outbox._MESSAGE_SECONDS", 1000)
    return sizes


async def step_by_step(node, sampling, **fields):
    """Logprobs need every step's logits."""
    return await node.generate(sampling, top_logprobs=0, cache_salt=b"apart", **fields)


@pytest.mark.parametrize("sampling", [{}, WARM, WARM | {"top_p": 0.8}])
async def test_the_tokens_are_the_same_across_pages(node, further_steps, sampling):
    expected = await step_by_step(node, sampling, max_tokens=70)
    assert len(expected.logprobs) == 70
    assert not further_steps

    answer = await node.generate(sampling, max_tokens=70)
    assert answer.tokens == expected.tokens
    assert answer.finish == FINISH_REASON_LENGTH
    assert len(further_steps) > 60


async def test_no_step_runs_past_a_stop_token(node, further_steps):
    tokens = (await step_by_step(node, WARM)).tokens
    answer = await node.generate(WARM, stop_token_ids=[tokens[6]])
    assert answer.tokens == tokens[:7]
    assert answer.finish == FINISH_REASON_STOP
    assert len(further_steps) == 5  # after the prompt's step, and one that was scheduled


async def test_streams_of_different_lengths_share_further_steps(node, further_steps):
    asks = [
        (WARM | {"choice": i}, {"prompt_token_ids": PROMPT[: 9 + 11 * i], "max_tokens": 300 - i})
        for i in range(3)
    ]
    expected = await asyncio.gather(*(step_by_step(node, s, **fields) for s, fields in asks))
    answers = await asyncio.gather(*(node.generate(s, **fields) for s, fields in asks))
    assert [each.tokens for each in answers] == [each.tokens for each in expected]
    assert max(further_steps) > 1


async def test_their_kv_reaches_the_prefix_cache(node):
    whole = await step_by_step(node, WARM, max_tokens=80)
    await node.generate(WARM, max_tokens=70)
    rest = await node.generate(WARM, emitted_token_ids=whole.tokens[:70], max_tokens=80)
    assert rest.messages[0].cached_tokens == 128
    assert rest.tokens == whole.tokens[70:]


async def test_a_command_ends_them(node, further_steps, monkeypatch):
    execute_next = ModelRunner.execute_next
    steps_when_run = []

    def with_a_command(self, samplings):
        node.node.compute.submit(lambda: steps_when_run.append(len(further_steps)))
        return execute_next(self, samplings)

    monkeypatch.setattr(ModelRunner, "execute_next", with_a_command)
    await node.generate(max_tokens=12)
    assert steps_when_run[:3] == [1, 2, 3]
