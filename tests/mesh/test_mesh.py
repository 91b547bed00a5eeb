"""What a mesh of real processes does with its KV, on a tiny model."""

import random
import time

import pytest

from tests.support.checkpoints import TINY, load_oracle, oracle_logprobs
from tests.support.serve import serve

TOKEN_BYTES = 3 * 2 * 2 * 16 * 4  # layers, heads, keys and values, dim, float32
POOL_TOKENS = 8192


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(TINY["vocab_size"]), k=length)


def flags(tokens):
    return "--dtype=float32", f"--kv-cache-memory-bytes={tokens * TOKEN_BYTES}"


@pytest.fixture(scope="module")
def mesh(tiny_model):
    with serve(tiny_model, "--disaggregate=always", *flags(POOL_TOKENS)) as mesh:
        yield mesh


def test_the_kv_crosses_the_wire_and_is_not_computed_again(mesh, tiny_model):
    prompt, before = prompt_of(500), mesh.settled()
    answer = mesh.generate(prompt, max_tokens=7)
    after = mesh.settled()

    def grown(role, counter):
        return after[role][counter] - before[role][counter]

    assert answer.prefill == after["prefill"]["address"]
    assert grown("prefill", "kv_bytes") == grown("decode", "kv_bytes") == 499 * TOKEN_BYTES
    assert grown("prefill", "computed_tokens") == 499
    assert grown("decode", "computed_tokens") == 7  # the prompt's last token, and six of its own
    expected = oracle_logprobs(load_oracle(tiny_model), prompt, answer.tokens)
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


@pytest.mark.parametrize("route", ["always", "never"])
def test_preempted_streams_finish_as_if_undisturbed(tiny_model, route):
    options = {"max_tokens": 200, "temperature": 0.8, "seed": 3}
    prompts = [prompt_of(30 + 9 * n, n) for n in range(6)]
    chunked = "--max-num-batched-tokens=24"
    with serve(tiny_model, f"--disaggregate={route}", chunked, *flags(512)) as mesh:
        alone = [mesh.generate(prompt, **options).tokens for prompt in prompts]
        assert mesh.settled()["decode"]["preemptions"] == 0
        crowded = [answer.tokens for answer in mesh.generate_together(prompts, **options)]
        nodes = mesh.settled()
    assert nodes["decode"]["preemptions"] > 0
    assert (nodes["decode"]["kv_bytes"] > 0) == (route == "always")
    assert crowded == alone


def test_a_burst_spreads_over_every_node(tiny_model):
    nodes = "--prefill-nodes=2", "--decode-nodes=2", "--disaggregate=always"
    with serve(tiny_model, *nodes, *flags(4 * POOL_TOKENS)) as mesh:
        before = {node["address"]: node["kv_bytes"] for node in mesh.nodes()}
        mesh.generate_together([prompt_of(2000, seed) for seed in range(12)], max_tokens=2)
        mesh.settled()
        moved = [node["kv_bytes"] - before[node["address"]] for node in mesh.nodes()]
    assert len(moved) == 4
    assert min(moved) >= 1999 * TOKEN_BYTES


def test_a_crowd_far_larger_than_the_pool_all_finishes(tiny_model):
    with serve(tiny_model, "--disaggregate=always", *flags(512)) as mesh:
        prompts = [prompt_of(90, seed) for seed in range(64)]  # the pool fits four
        crowded = mesh.generate_together(prompts, max_tokens=38)
        for prompt, answer in list(zip(prompts, crowded, strict=True))[::8]:
            assert answer.tokens == mesh.generate(prompt, max_tokens=38).tokens
        assert {len(answer.tokens) for answer in crowded} == {38}

        # Each prefix is half of the pool, so neither can grow while the other is held.
        documents = [prompt_of(256, seed) for seed in (100, 101)]
        for document in documents:
            mesh.generate(document[:-1], max_tokens=1, cache_salt="kept")
        questions = [document + prompt_of(100) for document in documents]
        together = mesh.generate_together(questions, max_tokens=100, cache_salt="kept")
        assert max(answer.cached for answer in together) >= 224
        for question, answer in zip(questions, together, strict=True):
            assert answer.tokens == mesh.generate(question, max_tokens=100).tokens
        mesh.settled()
