"""A decode node with --kv-cache-dtype int8, beside one that rounds nothing, over real gRPC.

Five of the model's six layers have a window, and the prompt is three windows long.
"""

import random

import pytest
import torch

from decode_node.settings import DecodeSettings
from engine.loading.loader import load_model
from engine.loading.opened_model import OpenedModel
from engine.settings import DeviceSettings
from kvrelay.internal.errors import SetupError
from prefill_node.settings import PrefillSettings
from tests.decode_node.test_service import decode_node, prefill_node
from tests.support.models.checkpoints import save_tiny

VOCABULARY = 301
PROMPT = random.Random(0).choices(range(VOCABULARY), k=200)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    shape = {"num_hidden_layers": 6, "sliding_window": 64, "head_dim": 64}
    save_tiny(folder, "gemma3_text", vocab_size=VOCABULARY, **shape)
    (folder / "tokenizer.json").write_text("{}")
    usual = {"model": str(folder), "max_model_len": 256, "kv_cache_memory_bytes": 6 << 20}
    usual |= {"cpus": (0,), "pin_threads": False}
    return lambda kind=DecodeSettings, **more: load_model(kind(**usual | more))


@pytest.fixture(scope="module")
def plain(load):
    return load()


@pytest.fixture(scope="module")
def rounding(load):
    return load(kv_cache_dtype="int8")


@pytest.fixture(scope="module")
def prefilling(load):
    return load(PrefillSettings)


async def first_logprobs(generate, **fields):
    fields |= {"prompt_token_ids": PROMPT, "max_tokens": 1, "top_logprobs": VOCABULARY}
    responses = await generate(**fields)
    [entry] = [entry for response in responses for entry in response.tokens.logprobs]
    return torch.tensor([top.logprob for top in sorted(entry.top, key=lambda top: top.token_id)])


@pytest.fixture
async def check(plain):
    """Asserts that logprobs are near those of the node that rounds nothing, and are not those."""
    async with decode_node(plain) as generate:
        expected = await first_logprobs(generate)

    def check(logprobs):
        assert 0 < (logprobs - expected).norm() < 0.1 * (expected - expected.mean()).norm()

    return check


def test_nearly_twice_the_tokens_fit(plain, rounding):
    assert (plain.budget.tokens, rounding.budget.tokens) == (2048, 3968)


async def test_a_prompt_is_computed_and_then_found_in_the_cache(rounding, check):
    async with decode_node(rounding) as generate:
        for _ in range(2):
            check(await first_logprobs(generate))
        assert generate.load().counters.computed_tokens == 200 + 8


@pytest.mark.parametrize("wire", ["auto", "int8"])
async def test_kv_from_a_prefill_node_is_rounded_as_it_comes(rounding, prefilling, check, wire):
    async with (
        decode_node(rounding, kv_wire_dtype=wire) as generate,
        prefill_node(prefilling) as target,
    ):
        check(await first_logprobs(generate, prefill=target))
        assert generate.load().counters.computed_tokens == 1


async def test_the_reference_serves_it_too(load, check):
    async with decode_node(load(kv_cache_dtype="int8", kernels="reference")) as generate:
        check(await first_logprobs(generate))


def test_ipex_refuses_it_by_name(load):
    with pytest.raises(SetupError, match="ipex cannot read --kv-cache-dtype int8"):
        load(kv_cache_dtype="int8", kernels="ipex")


@pytest.mark.parametrize(("family", "warns"), [("qwen2", True), ("llama", False)])
def test_keys_with_a_bias_get_a_warning(tmp_path, caplog, family, warns):
    folder = save_tiny(tmp_path, family)
    OpenedModel.of(DeviceSettings(model=str(folder), kv_cache_dtype="int8"))
    assert ("keys have a bias" in caplog.text) == warns
