"""A model with Gemma 3's windows on real processes, against transformers."""

import random

import pytest

from tests.support.faults.cluster import cluster
from tests.support.models.checkpoints import add_tokenizer, load_oracle, oracle_logprobs, save_tiny
from tests.support.waiting import wait_for

WINDOW = 128
PROMPT = random.Random(0).choices(range(1000, 30000), k=8 * WINDOW)
OTHER = random.Random(1).choices(range(1000, 30000), k=40)
FULL_BYTES = len(PROMPT) * 6 * 2 * 2 * 16 * 4  # layers, heads, keys and values, channels, float32


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    shape = {"num_hidden_layers": 6, "sliding_window": WINDOW, "head_dim": 16}
    return add_tokenizer(save_tiny(folder, "gemma3_text", **shape))


@pytest.mark.slow
def test_35_percent_of_the_kv_gives_transformers_logprobs_cold_cached_and_after_a_kill(
    model, tmp_path
):
    def check(prompt, entries):
        expected = oracle_logprobs(oracle, prompt, [entry.chosen.token_id for entry in entries])
        for entry, row in zip(entries, expected, strict=True):
            ours = {each.token_id: each.logprob for each in (entry.chosen, *entry.top)}
            assert ours == pytest.approx({id_: float(row[id_]) for id_ in ours}, abs=1e-3)

    oracle = load_oracle(model)
    small = [f"--kv-cache-memory-bytes={int(0.35 * FULL_BYTES)}", "--max-num-batched-tokens=32"]
    with cluster(str(model), tmp_path, 1, ["--max-model-len=1120"], small) as nodes:
        mesh, [decode] = nodes.router, nodes.decodes
        cold = mesh.generate(PROMPT, max_tokens=8, cache_salt="shared")
        check(PROMPT, cold.logprobs)
        wait_for(lambda: nodes.entry(decode)["kv_bytes"])
        nodes.settle()
        assert nodes.entry(decode)["kv_bytes"] <= 0.35 * FULL_BYTES
        assert nodes.entry(decode)["kv_tokens_total"] <= 0.35 * len(PROMPT)

        for shared in (len(PROMPT), 512):  # a follow-up, and a prompt that parts in the middle
            prompt = PROMPT[:shared] + OTHER
            answer = mesh.generate(prompt, max_tokens=8, cache_salt="shared")
            assert answer.cached == shared
            check(prompt, answer.logprobs)

        decode.set_pace(0.2)
        call = mesh.start(PROMPT, max_tokens=60)
        entries = []
        while not entries:
            entries += next(call).logprobs
        decode.harm("kill")
        decode.mend()
        entries += [entry for message in call for entry in message.logprobs]
        assert len(entries) == 60
        check(PROMPT, entries)
        wait_for(lambda: 0 < nodes.entry(decode)["kv_bytes"] <= 0.35 * FULL_BYTES)
        assert nodes.entry(decode)["computed_tokens"] < 60
