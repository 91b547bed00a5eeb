"""No KV is computed or sent twice, and the answers are as if it had been."""

import random

import pytest

from tests.mesh.test_mesh import POOL_TOKENS, TOKEN_BYTES, flags, prompt_of
from tests.support.checkpoints import load_oracle, oracle_logprobs
from tests.support.serve import serve


@pytest.fixture(scope="module")
def mesh(tiny_model):
    with serve(tiny_model, "--disaggregate=always", *flags(2 * POOL_TOKENS)) as mesh:
        yield mesh


@pytest.fixture(scope="module")
def check(tiny_model):
    oracle = load_oracle(tiny_model)

    def check(prompt, answer):
        expected = oracle_logprobs(oracle, prompt, answer.tokens)
        assert answer.tokens == expected.argmax(1).tolist()
        logprobs = [entry.chosen.logprob for entry in answer.logprobs]
        assert logprobs == pytest.approx(expected.amax(1).tolist(), abs=0.005)

    return check


def spent(mesh):
    """Tokens computed by prefill nodes, and tokens whose KV they sent."""
    nodes = [node for node in mesh.idle_nodes() if node["role"] == "prefill"]
    return sum(n["computed_tokens"] for n in nodes), sum(n["kv_bytes"] for n in nodes) / TOKEN_BYTES


def test_a_second_question_costs_only_its_own_tokens(mesh, check):
    document = prompt_of(1000, seed=1)
    first = mesh.generate(document + prompt_of(20, 2), max_tokens=4, cache_salt="")
    computed, sent = spent(mesh)
    second = mesh.generate(prompt := document + prompt_of(20, 3), max_tokens=4, cache_salt="")
    assert (first.cached, second.cached) == (0, 992)
    assert spent(mesh) == (computed + 1019 - 992, sent + 1019 - 992)
    check(prompt, second)


def test_an_answer_is_cached_for_the_next_turn(mesh, check):
    prompt = prompt_of(40, seed=4)
    prompt += [*mesh.generate(prompt, max_tokens=100, cache_salt="").tokens, 7]
    check(prompt, answer := mesh.generate(prompt, max_tokens=4, cache_salt=""))
    assert answer.cached == 128


def test_clients_share_nothing_across_keys_or_salts(mesh):
    def cached(headers=None, **fields):
        body = {"prompt": prompt_of(70, seed=5), "max_tokens": 1} | fields
        reply = mesh.http.post("/v1/completions", json=body, headers=headers)
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    alice, bob = {"authorization": "Bearer a"}, {"authorization": "Bearer b"}
    assert [cached(), cached(alice), cached(bob), cached(alice, cache_salt="s")] == [0] * 4
    assert [cached(), cached({"x-api-key": "a"}), cached(alice, cache_salt="s")] == [64] * 3


def test_simultaneous_requests_compute_their_prefix_once(tiny_model, check):
    nodes = "--prefill-nodes=2", "--decode-nodes=2", "--disaggregate=always"
    prompts = [prompt_of(6400, seed=6) + prompt_of(9, seed) for seed in range(6)]
    with serve(tiny_model, *nodes, *flags(4 * POOL_TOKENS)) as mesh:
        computed, sent = spent(mesh)
        answers = mesh.generate_together(prompts, max_tokens=2, cache_salt="")
        after = spent(mesh)
    assert after[0] - computed == 6400 + 6 * 8
    assert after[1] - sent <= 2 * 6400 + 6 * 8  # at most once to each decode node
    assert sorted(answer.cached for answer in answers) == [0] + [6400] * 5
    check(prompts[-1], answers[-1])


@pytest.mark.parametrize("route", ["always", "never"])
def test_forks_and_evictions_in_a_small_cache_change_no_answer(tiny_model, check, route):
    rng, prompts = random.Random(0), [[]]
    for seed in range(48):
        stem = rng.choice(prompts)[: rng.choice([32, 64, 65, 150, 200])]
        prompts.append(stem + prompt_of(rng.choice([1, 2, 31, 32, 33, 90]), seed))
    with serve(tiny_model, f"--disaggregate={route}", *flags(640)) as mesh:
        batches = [prompts[start : start + 4] for start in range(1, 49, 4)]
        answers = [
            a for b in batches for a in mesh.generate_together(b, max_tokens=5, cache_salt="")
        ]
        assert 0 < mesh.settled()["decode"]["kv_tokens_cached"] <= 640
    assert sum(answer.cached > 0 for answer in answers) > 10
    for prompt, answer in zip(prompts[1:], answers, strict=True):
        check(prompt, answer)
