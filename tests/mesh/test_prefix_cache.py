"""No KV is computed or sent twice, and the answers are as if it had been."""

import functools

import pytest

from tests.mesh.tiny import POOL_TOKENS, assert_agrees, flags, prompt_of, spent
from tests.support.models.checkpoints import load_oracle
from tests.support.serve import serve


@pytest.fixture(scope="module")
def mesh(quick_model):
    with serve(quick_model, "--disaggregate=always", *flags(2 * POOL_TOKENS)) as mesh:
        yield mesh


@pytest.fixture(scope="module")
def check(quick_model):
    return functools.partial(assert_agrees, load_oracle(quick_model))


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
