"""Prefill on the CPU and decode by the GPU's path, against transformers on the CPU.

KVRELAY_TEST_DEVICE names a card, as `make test-gpu` does. Without one the CPU stands in.
"""

import os
import random

import pytest
import tokenizers

from tests.support import gpu_stand_in
from tests.support.models.checkpoints import load_oracle, oracle_logprobs, save_tiny
from tests.support.serve import serve

DEVICE = os.environ.get("KVRELAY_TEST_DEVICE", "cpu")
WAYS = {"torch": ["--kernels=torch"]}
if DEVICE != "cpu":
    WAYS["eager"] = ["--kernels=triton", "--enforce-eager"]
    WAYS["graphs"] = ["--kernels=triton", "--no-enforce-eager"]
# A token's KV is 768 bytes. So there are 1,024 tokens of pages, and 320 of staging.
SMALL = ["--dtype=float32", "--kv-cache-memory-bytes=768KiB", "--kv-staging-bytes=256KiB"]
ASKED = "cuda" if DEVICE == "cpu" else DEVICE
FLAGS = [f"--device={ASKED}", "--disaggregate=always", "--max-num-seqs=8", *SMALL]
VOCABULARY = 1000


def prompt(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With a tokenizer of its own, so that a machine with a card needs no network."""
    folder = save_tiny(tmp_path_factory.mktemp("model"), "llama", vocab_size=VOCABULARY)
    words = tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="0")
    tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module", params=WAYS)
def mesh(request, model):
    variables = gpu_stand_in.environment() if DEVICE == "cpu" else {}
    with serve(model, *FLAGS, *WAYS[request.param], variables=variables) as mesh:
        yield mesh


@pytest.fixture(scope="module")
def agrees(model):
    oracle = load_oracle(model)

    def agrees(prompt, answer):
        expected = oracle_logprobs(oracle, prompt, answer.tokens)
        chosen = expected[range(len(expected)), answer.tokens]
        assert answer.prefill != "local"
        assert (expected.amax(1) - chosen).max() < 2e-3
        logprobs = [each.chosen.logprob for each in answer.logprobs]
        assert logprobs == pytest.approx(chosen.tolist(), abs=2e-3)

    return agrees


def test_the_status_names_the_device_and_its_kernels(mesh):
    nodes = mesh.settled()
    assert (nodes["decode"]["device"], nodes["decode"]["kv_tokens_total"]) == (DEVICE, 1024)
    assert nodes["decode"]["kernels"] in ("torch", "triton")
    assert nodes["prefill"]["device"] == "cpu"
    assert nodes["prefill"]["kernels"] not in ("torch", "triton")


@pytest.mark.parametrize("length", [2, 33, 65, 300, 500], ids="{} tokens".format)
def test_staged_kv_gives_the_oracles_answer(mesh, agrees, length):
    agrees(prompt(length), mesh.generate(prompt(length), max_tokens=6))


def test_a_transfer_builds_on_the_prefix_that_the_device_holds(mesh, agrees):
    mesh.generate(prompt(100), max_tokens=1, cache_salt="shared")
    longer = prompt(100) + prompt(90, seed=1)
    answer = mesh.generate(longer, max_tokens=6, cache_salt="shared")
    assert answer.cached >= 96
    agrees(longer, answer)


def test_a_burst_that_overfills_both_pools_is_served_and_leaves_nothing_held(mesh, agrees):
    prompts = [prompt(120 + 25 * seed, seed) for seed in range(8)]
    mesh.start(prompt(300, seed=9), max_tokens=500).cancel()
    for each, answer in zip(prompts, mesh.generate_together(prompts, max_tokens=40), strict=True):
        assert len(answer.tokens) == 40
        agrees(each, answer)
    mesh.settled()
