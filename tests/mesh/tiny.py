"""Prompts, sizes and the oracle for meshes that serve the `quick_model` fixture in float32."""

import random

import pytest

from tests.support.models.checkpoints import QUICK_VOCABULARY, oracle_logprobs

TOKEN_BYTES = 3 * 2 * 2 * 16 * 4  # layers, heads, keys and values, dim, float32
POOL_TOKENS = 8192


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(QUICK_VOCABULARY), k=length)


def flags(tokens):
    """Gives each node room for so many tokens."""
    return "--dtype=float32", f"--kv-cache-memory-bytes={tokens * TOKEN_BYTES}"


def assert_agrees(oracle, prompt, answer):
    expected = oracle_logprobs(oracle, prompt, answer.tokens)
    assert answer.tokens == expected.argmax(1).tolist()
    logprobs = [entry.chosen.logprob for entry in answer.logprobs]
    assert logprobs == pytest.approx(expected.amax(1).tolist(), abs=0.005)


def spent(mesh):
    """Returns the tokens that prefill nodes have computed, and those whose KV they have sent."""
    nodes = [node for node in mesh.idle_nodes() if node["role"] == "prefill"]
    return sum(n["computed_tokens"] for n in nodes), sum(n["kv_bytes"] for n in nodes) / TOKEN_BYTES
