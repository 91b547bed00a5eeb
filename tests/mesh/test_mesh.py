"""What a mesh of real processes does with its KV, on a tiny model."""

import time

import pytest

from tests.mesh.tiny import POOL_TOKENS, TOKEN_BYTES, flags, prompt_of
from tests.support.models.checkpoints import load_oracle, oracle_logprobs
from tests.support.serve import serve


@pytest.fixture(scope="module")
def mesh(quick_model):
    with serve(quick_model, "--disaggregate=always", *flags(POOL_TOKENS)) as mesh:
        yield mesh


def test_the_kv_crosses_the_wire_and_is_not_computed_again(mesh, quick_model):
    prompt, before = prompt_of(500), mesh.settled()
    answer = mesh.generate(prompt, max_tokens=7)
    after = mesh.settled()

    def grown(role, counter):
        return after[role][counter] - before[role][counter]

    assert answer.prefill == after["prefill"]["address"]
    assert grown("prefill", "kv_bytes") == grown("decode", "kv_bytes") == 499 * TOKEN_BYTES
    assert grown("prefill", "computed_tokens") == 499
    assert grown("decode", "computed_tokens") == 7  # the prompt's last token, and six of its own
    expected = oracle_logprobs(load_oracle(quick_model), prompt, answer.tokens)
    assert answer.tokens == expected.argmax(1).tolist()


def test_a_seed_gives_the_same_answer_alone_and_batched(mesh):
    options = {"max_tokens": 20, "temperature": 1, "top_p": 0.9}
    prompts = [prompt_of(40)] * 2 + [prompt_of(7 * n, n) for n in range(1, 6)]
    alone = mesh.generate(prompts[0], seed=1, **options).tokens
    first, second, *_ = mesh.generate_together(prompts, seed=1, **options)
    assert first.tokens == second.tokens == alone
    assert mesh.generate(prompts[0], seed=2, **options).tokens != alone


def test_a_disconnect_frees_everything_at_any_stage(mesh):
    before = mesh.settled()
    decoding = mesh.start(prompt_of(100), max_tokens=8000)
    next(decoding)
    decoding.cancel()
    assert mesh.settled()["decode"]["computed_tokens"] - before["decode"]["computed_tokens"] < 8000

    # Only one fits in the pool at a time, so they are cut off queued, in prefill and after it.
    for seconds in (0, 0.01, 0.05, 0.2, 0.6):
        calls = [mesh.start(prompt_of(5000, seed), max_tokens=3000) for seed in range(3)]
        time.sleep(seconds)
        for call in calls:
            call.cancel()
    mesh.settled()
    assert len(mesh.generate(prompt_of(POOL_TOKENS - 2), max_tokens=2).tokens) == 2
