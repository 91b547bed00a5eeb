"""A tiny model, its nodes and its oracle. All build on `folder`."""

import functools

import pytest
import tokenizers

from decode_node.settings import DecodeSettings
from engine.loading.loader import load_model
from tests.engine.harness import slow_but
from tests.states.harness import (
    TOLERANCE,
    VOCABULARY,
    save_hybrid,
)
from tests.states.nodes import STEP_TOKENS, decoder, prefill_node
from tests.support.logprobs import assert_equals_oracle
from tests.support.models.checkpoints import load_oracle


# Granite's first and last layers are recurrent, and Qwen's last is not.
@pytest.fixture(
    scope="module",
    params=slow_but(["qwen3_5_text", "granite_hybrid"], ["qwen3_5_text"]),
)
def folder(request, tmp_path_factory):
    folder = save_hybrid(tmp_path_factory.mktemp("hybrid"), request.param)
    words = tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="0")
    tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def settings(folder):
    usual = {"model": str(folder), "dtype": "float32", "max_model_len": 1400, "device": "cpu"}
    usual |= {"cpus": (0,), "pin_threads": False, "max_num_batched_tokens": STEP_TOKENS}
    return lambda **more: DecodeSettings(**usual | {"kv_cache_memory_bytes": 32 << 20} | more)


@pytest.fixture(scope="module")
def engine(settings):
    """Nodes that run at once need a copy each."""
    return functools.cache(lambda copy: load_model(settings()))


@pytest.fixture(scope="module")
def check(folder):
    return functools.partial(assert_equals_oracle, load_oracle(folder), tolerance=TOLERANCE)


@pytest.fixture
async def prefill(engine):
    async with prefill_node(engine(1)) as node:
        yield node


@pytest.fixture
async def decode(engine):
    async with decoder(engine(0)) as client:
        yield client
