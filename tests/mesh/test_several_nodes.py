"""Two prefill and two decode nodes: work spreads over them, and a shared prefix does not."""

import pytest

from tests.mesh.tiny import POOL_TOKENS, TOKEN_BYTES, assert_agrees, flags, prompt_of, spent
from tests.support.models.checkpoints import load_oracle
from tests.support.serve import serve

pytestmark = pytest.mark.slow  # the quick tier has both rules in its router and scheduler tests


@pytest.fixture(scope="module")
def mesh(quick_model):
    nodes = "--prefill-nodes=2", "--decode-nodes=2", "--disaggregate=always"
    with serve(quick_model, *nodes, *flags(4 * POOL_TOKENS)) as mesh:
        yield mesh


def test_a_burst_spreads_over_every_node(mesh):
    before = {node["address"]: node["kv_bytes"] for node in mesh.idle_nodes()}
    mesh.generate_together([prompt_of(2000, seed) for seed in range(12)], max_tokens=2)
    moved = [node["kv_bytes"] - before[node["address"]] for node in mesh.idle_nodes()]
    assert len(moved) == 4
    assert min(moved) >= 1999 * TOKEN_BYTES


def test_simultaneous_requests_compute_their_prefix_once(mesh, quick_model):
    prompts = [prompt_of(6400, seed=6) + prompt_of(9, seed) for seed in range(6)]
    computed, sent = spent(mesh)
    answers = mesh.generate_together(prompts, max_tokens=2, cache_salt="")
    after = spent(mesh)
    assert after[0] - computed == 6400 + 6 * 8
    assert after[1] - sent <= 2 * 6400 + 6 * 8  # at most once to each decode node
    assert sorted(answer.cached for answer in answers) == [0] + [6400] * 5
    assert_agrees(load_oracle(quick_model), prompts[-1], answers[-1])
