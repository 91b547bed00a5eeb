"""Each family through a router, prefill nodes and a decode node, against transformers."""

import pytest

from tests.pictures.harness import request_body, user
from tests.support.faults.cluster import cluster
from tests.support.serve import serve
from tests.towers.checkpoints import TEXT_IDS, VOCABULARY, noise_picture

pytestmark = pytest.mark.slow

WIDE = noise_picture(250, 130)
TALL = noise_picture(75, 190)
FAMILIES = ["qwen2_5_vl as published", "qwen3_vl_moe", "qwen3_5", "gemma3_pan_and_scan"]
FAMILIES += ["gemma4_small", "llama4", "phi4 as published"]


def ask(mesh, parts, **more):
    no_special_tokens = dict.fromkeys(range(TEXT_IDS, VOCABULARY), -100)
    fields = {"logit_bias": no_special_tokens, "return_token_ids": True, "cache_salt": "shared"}
    return mesh.http.post(
        "/v1/chat/completions", json=request_body([user(*parts)], **fields | more)
    )


def assert_equals_transformers(oracle, parts, response):
    """Returns how many of the prompt's tokens were cached."""
    assert response.status_code == 200, response.text
    answer = response.json()
    (choice,) = answer["choices"]
    assert answer["prompt_token_ids"] == oracle.inputs(parts)["input_ids"][0].tolist()
    logprobs, tokens = oracle.logprobs(parts, choice["token_ids"])[:, :TEXT_IDS].max(1)
    assert choice["token_ids"] == tokens.tolist()
    ours = [each["logprob"] for each in choice["logprobs"]["content"]]
    assert ours == pytest.approx(logprobs.tolist(), abs=1e-3)
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("name", FAMILIES)
def test_answers_equal_transformers(oracles, tmp_path, name):
    oracle = oracles(name)
    lead = "Some words that fill a block of the cache, and more.\n"
    first = [lead, WIDE, "What is it?"]
    others = [[lead, WIDE, "\nAnd this?", TALL], [lead, TALL, "What is it?"], [lead * 2]]
    with cluster(str(oracle.folder), tmp_path, 1, [], forked=True) as nodes:
        cached = [
            assert_equals_transformers(oracle, parts, ask(nodes.router, parts))
            for parts in (first, *others)
        ]
    assert cached[0] == 0
    assert cached[1] >= 64


def test_phi4_takes_no_second_adapter_beside_a_picture(oracles):
    oracle = oracles("phi4 with its adapter")
    flags = ("--dtype=float32", f"--lora-modules=own={oracle.folder / 'vision-lora'}")
    with serve(oracle.folder, *flags) as mesh:
        assert_equals_transformers(oracle, [TALL, "Well?"], ask(mesh, [TALL, "Well?"]))
        refused = ask(mesh, [TALL, "Well?"], model="own")
    assert refused.status_code == 400
    assert "adapter of its own" in refused.text
