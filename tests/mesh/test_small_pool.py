"""A pool of a few pages preempts and evicts, and changes no answer."""

import functools
import random
from contextlib import ExitStack

import pytest

from tests.mesh.tiny import assert_agrees, flags, prompt_of
from tests.support.models.checkpoints import load_oracle
from tests.support.serve import serve

POOL_TOKENS = 512

ROUTES = ["always", pytest.param("never", marks=pytest.mark.slow)]
every_route = pytest.mark.parametrize("route", ROUTES)


@pytest.fixture(scope="module")
def mesh_on(quick_model):
    """Gives the mesh whose --disaggregate is that route."""

    @functools.cache
    def start(route):
        more = ["--max-num-batched-tokens=24", *flags(POOL_TOKENS)]
        return stack.enter_context(serve(quick_model, f"--disaggregate={route}", *more))

    with ExitStack() as stack:
        yield start


@every_route
def test_preempted_streams_finish_as_if_undisturbed(mesh_on, route):
    mesh = mesh_on(route)
    options = {"max_tokens": 200, "temperature": 0.8, "seed": 3}
    prompts = [prompt_of(30 + 9 * n, n) for n in range(6)]
    preemptions = mesh.settled()["decode"]["preemptions"]
    alone = [mesh.generate(prompt, **options).tokens for prompt in prompts]
    assert mesh.settled()["decode"]["preemptions"] == preemptions
    crowded = [answer.tokens for answer in mesh.generate_together(prompts, **options)]
    decode = mesh.settled()["decode"]
    assert decode["preemptions"] > preemptions
    assert (decode["kv_bytes"] > 0) == (route == "always")
    assert crowded == alone


def test_a_crowd_far_larger_than_the_pool_all_finishes(mesh_on):
    mesh = mesh_on("always")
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


@every_route
def test_forks_and_evictions_change_no_answer(mesh_on, quick_model, route):
    mesh, oracle = mesh_on(route), load_oracle(quick_model)
    rng, prompts = random.Random(0), [[]]
    for seed in range(48):
        stem = rng.choice(prompts)[: rng.choice([32, 64, 65, 150, 200])]
        prompts.append(stem + prompt_of(rng.choice([1, 2, 31, 32, 33, 90]), seed))
    answers = []
    for start in range(1, 49, 4):
        answers += mesh.generate_together(prompts[start : start + 4], max_tokens=5, cache_salt="")
    assert 0 < mesh.settled()["decode"]["kv_tokens_cached"] <= POOL_TOKENS
    assert sum(answer.cached > 0 for answer in answers) > 10
    for prompt, answer in zip(prompts[1:], answers, strict=True):
        assert_agrees(oracle, prompt, answer)
