"""Random checkpoints through the static cache and then the paged one, against transformers."""

import itertools
import json
import random

import pytest
import torch

from engine import full_pass
from engine.batch import Batch, Draw, Entry
from engine.kv.paged import PagedKv
from engine.kv.static import StaticKv
from engine.loader import load_engine
from engine.ops.backend import Capacity, run_whole
from engine.settings import EngineSettings
from tests.checkpoints import load_oracle, save_tiny_llama
from tests.engine.harness import BUILDS

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "sharded": {"shard_size": "60KB"},
    "tied_with_biases": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "wide_heads_ungrouped": {"head_dim": 48, "num_key_value_heads": 4},
    "llama3_rope": {"rope_parameters": LLAMA3_ROPE},
    "linear_rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 3.0}},
}
TOKENS = random.Random(0).choices(range(301), k=450)


def last_logits(folder, count, cached=(), **settings):
    """Prefills all but `count` tokens, moves the KV into shuffled pages, and runs the rest."""
    settings |= {"model": str(folder), "cache_dir": str(folder / "cache"), "pin_threads": False}
    engine = load_engine(EngineSettings(dtype="float32", **settings))
    backend, split = engine.backend, len(TOKENS) - count
    static, paged = StaticKv(engine.kv_shape, 512, 2), PagedKv(engine.kv_shape, 15)
    for first, stop in itertools.pairwise([0, *cached, split]):
        *_, end = full_pass.full_pass(backend, TOKENS[first:stop], first, static.tensor, 1, 1)
        assert end == (engine.config.layers, 1)
    table = random.Random(1).sample(range(15), 15)
    for layer in range(engine.config.layers):
        for part in (range(45), range(45, split)):
            paged.write(table, layer, 0, part.start, static.read(1, layer, part))
    workspace = backend.workspace(Capacity(count, count, 1, count))
    run_whole(
        backend,
        workspace,
        Batch([Entry(TOKENS[split:], split, table, Draw(), count)]),
        paged.tensor,
    )
    return workspace.view(backend.program.output).clone()


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_equal_transformers(tmp_path, monkeypatch, variant):
    monkeypatch.setattr(full_pass, "_PAIRS_PER_THREAD", 50_000)  # so that attention is cut up
    save_tiny_llama(tmp_path, vocab_size=301, **VARIANTS[variant])
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == (variant == "sharded")
    expected = load_oracle(tmp_path)(torch.tensor([TOKENS])).logits[0]
    for kernels in (*BUILDS, "reference"):
        for count in (1, 9):
            actual = last_logits(tmp_path, count, kernels=kernels)
            torch.testing.assert_close(actual, expected[-count:], rtol=0, atol=5e-4)


@pytest.mark.parametrize("kernels", [*BUILDS, "reference"])
def test_a_pass_goes_on_from_a_cached_prefix(tmp_path, monkeypatch, kernels):
    monkeypatch.setattr(full_pass, "_PAIRS_PER_THREAD", 5_000)
    save_tiny_llama(tmp_path, vocab_size=301)
    expected = load_oracle(tmp_path)(torch.tensor([TOKENS])).logits[0, -1:]
    for cached in ([32], [96, 416], [448]):
        actual = last_logits(tmp_path, 1, cached, kernels=kernels)
        torch.testing.assert_close(actual, expected, rtol=0, atol=5e-4)


def test_the_older_spelling_of_rope_means_the_same(tmp_path):
    save_tiny_llama(tmp_path, vocab_size=301, rope_parameters=LLAMA3_ROPE)
    expected = last_logits(tmp_path, 1)
    config = json.loads((tmp_path / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert torch.equal(last_logits(tmp_path, 1), expected)


def test_a_head_size_without_kernels_falls_back_with_a_warning(tmp_path, caplog):
    save_tiny_llama(tmp_path, vocab_size=301, head_dim=20)
    expected = load_oracle(tmp_path)(torch.tensor([TOKENS])).logits[0, -1:]
    torch.testing.assert_close(last_logits(tmp_path, 1), expected, rtol=0, atol=5e-4)
    assert "Falling back to the slow PyTorch reference" in caplog.text
