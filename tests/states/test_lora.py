"""Adapters of recurrent layers, against peft."""

import pytest
import torch

from decode_node.settings import DecodeSettings
from engine.loading.loader import load_model
from engine.loading.opened_model import OpenedModel
from engine.settings import EngineSettings
from kvrelay.internal.errors import SetupError
from tests.lora.adapters import load_peft, lora_flags, train_adapter
from tests.states.harness import PROMPT, PROMPT_END, TOLERANCE, save_hybrid
from tests.states.nodes import ask, decoder, prefill_node
from tests.support.models.checkpoints import load_oracle, oracle_logprobs
from tests.support.models.gguf_files import converted, write_gguf

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = save_hybrid(tmp_path_factory.mktemp("hybrid"))
    (folder / "tokenizer.json").write_text("{}")
    return folder


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return train_adapter(base, folder, r=4, lora_alpha=16, target_modules="all-linear")


async def test_an_adapter_resumes_only_from_its_own_snapshots(base, adapter):
    flags = {"dtype": "float32", "device": "cpu", "cpus": (0,), "pin_threads": False}
    flags |= {"max_model_len": 1400, "kv_cache_memory_bytes": 32 << 20}
    settings = DecodeSettings(model=str(base), lora_modules=lora_flags({"a": adapter}), **flags)
    first, second = load_model(settings), load_model(settings)
    oracles = {"": load_oracle(base), first.adapters[0]: load_peft(base, adapter)}
    async with prefill_node(first) as prefill, decoder(second) as decode:
        for cached in (0, PROMPT_END):
            for digest, oracle in oracles.items():
                answer = await ask(decode, PROMPT, prefill, adapter=digest)
                assert answer.messages[0].cached_tokens == cached
                ours = torch.tensor([entry.chosen.logprob for entry in answer.logprobs])
                expected = oracle_logprobs(oracle, PROMPT, answer.tokens).amax(1)
                torch.testing.assert_close(ours, expected, rtol=0, atol=TOLERANCE)


def test_it_is_refused_where_a_gguf_file_has_reordered_the_heads(adapter, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", *converted(save_hybrid(tmp_path)))
    with pytest.raises(SetupError, match=r"linear_attn.* in another order"):
        OpenedModel.of(EngineSettings(model=str(path), lora_modules=lora_flags({"a": adapter})))
