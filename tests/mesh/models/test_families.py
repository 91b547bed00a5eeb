"""The router and both nodes must read the same limits from a config that is not Llama's."""

import json

import grpc
import pytest

from tests.engine.families import CASES
from tests.support import gpu_stand_in
from tests.support.models.checkpoints import (
    TINY,
    add_tokenizer,
    load_oracle,
    oracle_logprobs,
    save_tiny,
)
from tests.support.serve import serve


@pytest.mark.slow
def test_a_multimodal_checkpoint_is_served_within_its_text_models_limits(tmp_path):
    folder = add_tokenizer(save_tiny(tmp_path, "gemma3", **CASES["gemma3"][1]))
    overrides, prompt = json.dumps({"max_seq_len": 300}), list(range(1000, 1200))
    flags = ("--disaggregate=always", "--dtype=float32", f"--hf-overrides={overrides}")
    with serve(folder, *flags) as mesh:
        answer = mesh.generate(prompt, max_tokens=8)
        with pytest.raises(grpc.RpcError, match="300"):
            mesh.generate(prompt * 2, max_tokens=1)

    logprobs, tokens = oracle_logprobs(load_oracle(folder), prompt, answer.tokens).max(1)
    assert answer.prefill != "local"
    assert answer.tokens == tokens.tolist()
    ours = [entry.top[0].logprob for entry in answer.logprobs]
    assert ours == pytest.approx(logprobs.tolist(), abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "on_gpu"), [("gemma4_text", False), ("gpt_oss", True)])
def test_cold_extended_and_forked_prompts_equal_transformers(tmp_path, name, on_gpu):
    """Gemma 4 has heads of two shapes, and layers that a prefill node never runs."""
    model_type, config = CASES[name]
    config = config | {"vocab_size_per_layer_input": TINY["vocab_size"]}
    folder = add_tokenizer(save_tiny(tmp_path, model_type, **config))
    oracle, cold = load_oracle(folder), list(range(1000, 1300))
    flags = ["--disaggregate=always", "--dtype=float32"]
    flags += ["--device=cuda", "--kernels=torch", "--kv-cache-memory-bytes=4MiB"] * on_gpu
    with serve(folder, *flags, variables=gpu_stand_in.environment() if on_gpu else {}) as mesh:
        for prompt in (cold, [*cold, *range(100)], [*cold[:170], *range(100)]):
            answer = mesh.generate(prompt, max_tokens=8, cache_salt="shared")
            logprobs, tokens = oracle_logprobs(oracle, prompt, answer.tokens).max(1)
            assert (answer.cached > 0) == (prompt != cold)
            assert answer.tokens == tokens.tolist()
            ours = [entry.top[0].logprob for entry in answer.logprobs]
            assert ours == pytest.approx(logprobs.tolist(), abs=5e-4)
