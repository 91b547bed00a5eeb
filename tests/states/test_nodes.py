"""Recurrent state between real nodes over gRPC, against transformers.

The tests also count the tokens that were computed, since a cache that is only reported is no use.
"""

import asyncio
import random

import pytest

from decode_node.step.model_runner import capacity_for
from engine.loading.loader import load_gpu_model, load_model
from kvrelay.internal.errors import SetupError
from kvrelay.v1.prefill_pb2 import ChainLink
from prefill_node.service import PrefillNode
from tests.decode_node.sampling.harness import Answer
from tests.engine.harness import slow_but
from tests.states.harness import (
    OTHER,
    PROMPT,
    PROMPT_END,
    VOCABULARY,
    tokens,
)
from tests.states.nodes import STEP_TOKENS, WARM, ask, computed, decoder, prefill_node, with_room
from tests.support.gpu_stand_in.device import standing_in

both_routes = pytest.mark.parametrize("route", ["remote", "local"])


@pytest.fixture
def resumes(decode, prefill, check):
    """Asserts that a prompt is answered rightly, and computed from just the position `cached`."""

    async def resumes(prompt, route, cached, **fields):
        before = await computed(decode, prefill)
        answer = await ask(decode, prompt, prefill if route == "remote" else None, **fields)
        check(answer, prompt)
        assert answer.messages[0].cached_tokens == cached
        new = len(prompt) + len(answer.tokens) - 1 - cached
        assert await computed(decode, prefill) - before == new
        return answer

    return resumes


@both_routes
async def test_a_prompt_is_exact_cold_extended_and_forked(resumes, route):
    await resumes(PROMPT, route, cached=0, fork_points=[205])
    await resumes(PROMPT[:-4] + OTHER, route, cached=PROMPT_END)
    await resumes(PROMPT[:205] + OTHER, route, cached=192)
    await resumes(PROMPT[:900] + OTHER, route, cached=512)
    # Where one prompt has parted, the next finds a snapshot.
    await resumes(PROMPT[:900] + tokens(90, 2), route, cached=896)


async def test_the_next_turn_resumes_from_the_end_of_the_answer_or_of_the_prompt(resumes):
    first = await resumes(PROMPT, "remote", cached=0, max_tokens=70)
    await resumes(PROMPT + first.tokens + OTHER, "local", cached=1216)
    await resumes(PROMPT + OTHER, "local", cached=PROMPT_END)


async def test_steps_that_skip_the_scheduler_leave_the_right_snapshot(decode, resumes):
    first = await ask(decode, OTHER, max_tokens=100, top_logprobs=None)
    await resumes(OTHER + first.tokens + OTHER, "local", cached=160)


@pytest.mark.slow
async def test_the_choices_of_one_request_share_one_pass(decode, prefill, check):
    samplings = [WARM | {"choice": choice} for choice in range(3)]
    answers = await asyncio.gather(*(ask(decode, PROMPT, prefill, each) for each in samplings))
    for answer in answers:
        check(answer, PROMPT)
    assert await computed(prefill) == PROMPT_END


@pytest.mark.parametrize("ends", slow_but([(320, 800), (45, 1119)], [(320, 800)]), ids=str)
async def test_a_chain_passes_the_state_on(engine, decode, prefill, resumes, check, ends):
    async with prefill_node(engine(2)) as first, prefill_node(engine(3)) as second:
        chain = [ChainLink(end=e, **n.target) for e, n in zip(ends, (first, second), strict=True)]
        target = prefill.target | {"chain": chain}
        answer = await decode.generate(
            prompt_token_ids=PROMPT, prefill=target, top_logprobs=VOCABULARY
        )
        check(answer, PROMPT)
        shares = [await computed(node) for node in (first, second, prefill)]
    assert shares == [ends[0], ends[1] - ends[0], PROMPT_END - ends[1]]
    await resumes(PROMPT + OTHER, "remote", cached=PROMPT_END)
    await resumes(PROMPT[:810] + OTHER, "remote", cached=800 if 800 in ends else 0)


async def test_a_stream_resumes_on_another_node(engine, decode, prefill, check):
    whole = await ask(decode, PROMPT, prefill, WARM, max_tokens=70)
    emitted = whole.tokens[:37]
    async with decoder(engine(2)) as other:
        rest = await ask(other, PROMPT, prefill, WARM, max_tokens=70, emitted_token_ids=emitted)
    assert rest.tokens == whole.tokens[37:]
    assert rest.messages[0].cached_tokens == PROMPT_END
    check(rest, PROMPT + emitted)


async def test_preempted_streams_go_on_as_they_would_have(engine, check):
    async def to_the_end(prompt):
        messages = []
        while not (messages and messages[-1].tokens.finish_reason):
            fields = {"max_tokens": 120, "top_logprobs": VOCABULARY}
            emitted = [token for each in messages for token in each.tokens.token_ids]
            call = decode.start(prompt_token_ids=prompt, emitted_token_ids=emitted, **fields)
            messages += [each async for each in call if not each.HasField("interruption")]
        return Answer(messages)

    prompts = [tokens(60, seed) for seed in range(4)]
    small = with_room(engine(0), tokens=416, max_model_len=200, state_slots=8)
    async with decoder(small) as decode:
        answers = await asyncio.gather(*map(to_the_end, prompts))
        assert decode.node.load().counters.preemptions
    for answer, prompt in zip(answers, prompts, strict=True):
        check(answer, prompt)


@pytest.mark.slow
async def test_related_prompts_are_exact_among_cancels_and_evictions(engine, check, tmp_path):
    async def client(seed):
        rng = random.Random(seed)
        history = []
        for turn in range(8):
            shared = rng.choice([history, PROMPT[: rng.choice([100, 520, rng.randrange(700)])]])
            prompt = shared[:800] + tokens(rng.randrange(1, 70), rng.randrange(3))
            target = rng.choice([None, last.target])
            if target and len(prompt) > 100 and rng.random() < 0.5:
                end = rng.randrange(1, len(prompt) - 40)
                target = target | {"chain": [ChainLink(end=end, **first.target)]}
            call = decode.start(
                request_id=f"{seed}-{turn}",
                prompt_token_ids=prompt,
                prefill=target,
                fork_points=[100],
                max_tokens=rng.randrange(1, 40),
                top_logprobs=VOCABULARY,
            )
            if rng.random() < 0.2:
                await asyncio.sleep(rng.random() / 50)
                call.cancel()
                continue
            responses = [each async for each in call]
            if not responses[-1].HasField("interruption"):
                answers.append((Answer(responses), prompt))
                history = prompt + answers[-1][0].tokens

    answers = []
    small = [with_room(engine(copy), tokens=2560, state_slots=10) for copy in range(3)]
    async with (
        prefill_node(small[1]) as first,
        prefill_node(small[2], kv_store_dir=str(tmp_path)) as last,
        decoder(small[0], kv_store_dir=str(tmp_path)) as decode,
    ):
        await asyncio.gather(*map(client, range(6)))
    assert len(answers) > 25
    assert sum(answer.messages[0].cached_tokens > 0 for answer, _ in answers) > 5
    for answer, prompt in answers:
        check(answer, prompt)


@pytest.mark.slow
async def test_the_state_goes_along_with_int8_kv(settings, engine, check):
    async with (
        prefill_node(engine(1), kv_wire_dtype="int8") as prefill,
        decoder(load_model(settings(kv_cache_dtype="int8"))) as decode,
    ):
        check(await ask(decode, PROMPT, prefill), PROMPT, tolerance=0.1)
        following = await ask(decode, PROMPT + OTHER)
    assert following.messages[0].cached_tokens >= PROMPT_END
    check(following, PROMPT + OTHER, tolerance=0.1)


@pytest.mark.parametrize("staging_bytes", slow_but([None, 128 << 10], [None]))
async def test_a_state_is_staged_for_a_gpu(settings, prefill, check, staging_bytes):
    """The small staging takes only the first part, and the rest is computed on the card."""
    staged = settings(device="cuda", kernels="torch", kv_staging_bytes=staging_bytes)
    with standing_in():
        engine = load_gpu_model(staged, capacity_for(4, STEP_TOKENS))
    async with decoder(engine) as decode:
        check(await ask(decode, PROMPT, prefill), PROMPT)
        assert (await computed(prefill) == PROMPT_END) == (staging_bytes is None)
        following = await ask(decode, PROMPT + OTHER)
    assert following.messages[0].cached_tokens >= PROMPT_END
    check(following, PROMPT + OTHER)


@pytest.mark.slow
async def test_without_a_prefix_cache_nothing_is_kept(engine, check):
    off = {"enable_prefix_caching": False}
    async with prefill_node(engine(1), **off) as prefill, decoder(engine(0), **off) as decode:
        for node in (prefill, prefill, None):
            answer = await ask(decode, OTHER, node, max_tokens=40)
            assert answer.messages[0].cached_tokens == 0
            check(answer, OTHER)


@pytest.mark.parametrize(
    ("tamper", "complaint"),
    [
        (lambda r: setattr(r.state, "position", 32), "not asked for"),
        (lambda r: setattr(r.state, "layer", 1), "not asked for"),
        (lambda r: setattr(r.state.floats, "begin", 16), "out of order"),
        (lambda r: setattr(r.state, "data", r.state.data[4:]), "size"),
        (lambda r: setattr(r.state, "checksum", 1), "checksum"),
        (lambda r: r.ClearField("state"), "before all"),
    ],
)
async def test_a_wrong_state_gives_no_token(engine, decode, tamper, complaint):
    class Tampering(PrefillNode):
        async def _responses(self, *arguments):
            async for response in super()._responses(*arguments):
                if response.HasField("state"):
                    tamper(response)
                yield response

    async with prefill_node(engine(1), Tampering) as node:
        (response,) = [r async for r in decode.start(prompt_token_ids=OTHER, prefill=node.target)]
    assert complaint in response.interruption.detail


def test_a_cache_too_small_for_the_states_says_so(settings):
    with pytest.raises(SetupError, match="of recurrent states"):
        load_model(settings(kv_cache_memory_bytes=64 << 10))
