"""The router and both nodes must read the same limits from a config that is not Llama's."""

import json

import grpc
import pytest

from tests.engine.families import CASES
from tests.support.checkpoints import add_tokenizer, load_oracle, oracle_logprobs, save_tiny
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
