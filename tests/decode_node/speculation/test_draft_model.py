"""In float32, a node with a draft model answers as one without."""

import asyncio
import contextlib
import json
import os

import numpy as np
import pytest

from decode_node.server import load_models
from decode_node.settings import DecodeSettings
from decode_node.speculation import draft_model
from decode_node.speculation.draft_runner import DraftRunner
from decode_node.speculation.policy import Prices
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.errors import SetupError
from kvrelay.internal.grammar.compiler import Grammars
from kvrelay.internal.scheduling.cost import Cost
from tests.decode_node.sampling.harness import EOS, PROMPT, SCHEMA, decode_node
from tests.decode_node.sampling.test_speculation import counted, logprobs
from tests.support.gpu_stand_in.device import standing_in
from tests.support.models.checkpoints import add_tokenizer, save_tiny
from tests.support.models.drafts import cheap_prices, save_draft

WARM = {"temperature": 0.8, "seed": 3, "top_p": 0.95}
EDITS = {"top_k": 20, "frequency_penalty": 0.5, "logit_bias": {500: 4, 2040: 4}}
REQUESTS = {
    "greedy": {},
    "seeded": {"sampling": WARM},
    "hot, second choice": {"sampling": {"temperature": 2, "seed": 5, "choice": 1}},
    "edited": {"sampling": WARM | EDITS},
    "stopped": {"sampling": WARM | EDITS, "stop_token_ids": [500], "min_tokens": 30},
    "regex": {"sampling": WARM, "grammar": "start: /(one two (three|four) ){9}/"},
    "schema": {"sampling": WARM, "grammar": SCHEMA, "stop_token_ids": [EOS]},
}


@pytest.fixture(autouse=True)
def eager_to_draft(monkeypatch):
    monkeypatch.setattr(draft_model, "Prices", cheap_prices)


def settings_for(model, draft=None, *, keys=None, **flags):
    config = json.dumps({"model": str(draft), "quantization": "none"} | (keys or {}))
    usual = {"device": "cpu", "max_model_len": 400, "max_num_seqs": 4, "pin_threads": False}
    return DecodeSettings(
        model=str(model),
        dtype="float32",
        max_num_batched_tokens=48,
        speculative_config=config if draft else None,
        **usual | flags,
    )


@pytest.fixture(scope="module")
def start(quick_model):
    """Starts a node. Each set of flags is loaded once."""
    grammars, loaded = Grammars(Checkpoint(quick_model)), {}

    def start(draft=None, model=quick_model, **flags):
        settings = settings_for(model, draft, **flags)
        if settings not in loaded:
            loaded[settings] = load_models(settings)
        config = settings.speculative_config
        return decode_node(loaded[settings], grammars, speculative_config=config)

    return start


@pytest.fixture(scope="module")
def rough_draft(quick_model, tmp_path_factory):
    """It is often right, and often wrong."""
    return save_draft(quick_model, tmp_path_factory.mktemp("draft"), noise=0.005)


@pytest.fixture
async def plain(start):
    async with start() as node:
        yield node


@pytest.fixture
def prefills(monkeypatch):
    """The tokens in each of the draft model's passes of catching up."""
    sizes, prefill = [], DraftRunner.prefill

    def noted(self, chunks):
        sizes.append(sum(count for _, count in chunks))
        prefill(self, chunks)

    monkeypatch.setattr(DraftRunner, "prefill", noted)
    return sizes


def drafter_of(client):
    return client.node._core.speculator.drafter


@pytest.mark.parametrize("name", REQUESTS)
async def test_output_and_logprobs_are_unchanged_even_if_resumed(plain, start, rough_draft, name):
    fields = REQUESTS[name] | {"max_tokens": 75, "top_logprobs": 2}
    expected = await plain.generate(**fields)
    async with start(rough_draft) as node:
        fast = await node.generate(**fields)
    assert (fast.tokens, fast.finish) == (expected.tokens, expected.finish)
    assert logprobs(fast) == pytest.approx(logprobs(expected), abs=1e-3)
    assert 0 < counted(fast, "accepted_tokens") <= counted(fast, "draft_tokens")
    async with start(rough_draft) as other:
        resumed = await other.generate(emitted_token_ids=expected.tokens[:11], **fields)
    assert resumed.tokens == expected.tokens[11:]


@pytest.mark.parametrize("name", REQUESTS)
async def test_a_model_that_drafts_for_itself_is_never_wrong(start, quick_model, name):
    """So the draft has the target's noise and edits, and its KV follows the stream."""
    async with start(quick_model, keys={"num_speculative_tokens": 10}) as node:
        answer = await node.generate(max_tokens=75, **REQUESTS[name])
    assert counted(answer, "accepted_tokens") == counted(answer, "draft_tokens")
    assert counted(answer, "accepted_tokens") > len(answer.tokens) / 2


async def test_streams_share_a_pool_that_is_too_small_and_leave_nothing_held(
    plain, start, rough_draft
):
    alone = [await plain.generate(max_tokens=60, **each) for each in REQUESTS.values()]
    async with start(rough_draft) as node:
        cache = drafter_of(node).cache
        cache.pool.num_pages = 7
        calls = (node.generate(max_tokens=60, **each) for each in REQUESTS.values())
        together = await asyncio.gather(*calls)
        assert cache.pool.num_held == 0
    assert [each.tokens for each in together] == [each.tokens for each in alone]
    accepted, drafted = (
        sum(counted(each, name) for each in together)
        for name in ("accepted_tokens", "draft_tokens")
    )
    assert 0 < accepted < drafted


async def test_a_short_draft_sees_the_latest_tokens_with_the_noise_of_their_true_positions(
    plain, start, quick_model, tmp_path, prefills
):
    short = save_draft(quick_model, tmp_path, max_position_embeddings=64)
    sampling = {"temperature": 1e4, "seed": 1}  # the noise alone decides
    async with start(short) as node:
        answer = await node.generate(sampling, max_tokens=120)
    assert answer.tokens == (await plain.generate(sampling, max_tokens=120)).tokens
    assert counted(answer, "accepted_tokens") == counted(answer, "draft_tokens") > 60
    assert len(prefills) > 2
    assert max(prefills) < 32


@pytest.mark.parametrize("extra_tokens", [-64, 64])
async def test_embeddings_may_be_padded_differently(
    plain, start, quick_model, tmp_path, extra_tokens
):
    async with start(save_draft(quick_model, tmp_path, extra_tokens=extra_tokens)) as node:
        for name in ("hot, second choice", "edited", "regex"):
            fields = REQUESTS[name] | {"prompt_token_ids": [2047, *PROMPT], "max_tokens": 50}
            answer = await node.generate(**fields)
            assert answer.tokens == (await plain.generate(**fields)).tokens
            assert counted(answer, "accepted_tokens")


async def test_catching_up_follows_the_first_token_within_the_stall_limit_and_is_cached(
    start, quick_model, prefills, monkeypatch
):
    fields = {"prompt_token_ids": PROMPT * 2, "max_stall_seconds": 0.0305}
    async with start(quick_model) as node:
        speed = node.node._engine.draft.speed
        monkeypatch.setattr(speed, "cost", lambda: Cost(fixed=0.01, linear=0.001, squared=1e-12))
        await node.generate(max_tokens=1, **fields)
        assert not prefills
        answer = await node.generate(max_tokens=30, **fields)
        assert not answer.messages[0].HasField("speculation")
        assert counted(answer, "accepted_tokens")
        assert max(prefills) == 20
        prefills.clear()
        await node.generate(max_tokens=30, **fields)
        assert sum(prefills) == 140 - 128
        prefills.clear()
        await node.generate(max_tokens=30, cache_salt=b"other", **fields)
        assert sum(prefills) >= 140


async def test_the_draft_model_does_not_run_while_rows_are_dear(
    start, quick_model, prefills, monkeypatch
):
    def bound_by_arithmetic(target, draft):
        return Prices(np.arange(len(target)) + 0.1, np.full(len(draft), 0.1))

    monkeypatch.setattr(draft_model, "Prices", bound_by_arithmetic)
    async with start(quick_model) as node:
        assert not counted(await node.generate(max_tokens=30), "drafts")
    assert not prefills


@pytest.mark.slow
async def test_a_draft_serves_a_model_with_sliding_windows(start, tmp_path):
    config = {"num_hidden_layers": 6, "sliding_window": 40, "head_dim": 16}
    gemma = add_tokenizer(save_tiny(tmp_path, "gemma3_text", **config))
    async with start(model=gemma) as plain, start(gemma, model=gemma) as node:
        expected, answer = [await each.generate(WARM, max_tokens=70) for each in (plain, node)]
    assert answer.tokens == expected.tokens
    assert counted(answer, "accepted_tokens") == counted(answer, "draft_tokens") > 35


async def test_a_gpu_node_drafts_on_its_card(plain, start, rough_draft):
    """On the card that KVRELAY_TEST_DEVICE names. Without one the CPU stands in."""
    device = os.environ.get("KVRELAY_TEST_DEVICE", "cpu")
    flags = {"device": "cuda", "kernels": "torch"} if device == "cpu" else {"device": device}
    with standing_in() if device == "cpu" else contextlib.nullcontext():
        started = start(rough_draft, kv_cache_memory_bytes=1 << 20, **flags)
    async with started as node:
        for name in ("greedy", "edited"):
            answer = await node.generate(max_tokens=30, **REQUESTS[name])
            assert answer.tokens == (await plain.generate(max_tokens=30, **REQUESTS[name])).tokens
            assert counted(answer, "accepted_tokens")


def test_the_targets_cache_leaves_room_for_the_draft(quick_model):
    def tokens(draft, free):
        settings = settings_for(quick_model, draft, free_memory_bytes=free)
        return load_models(settings).budget.tokens

    # The draft's cache has 8,192 tokens, and the target's takes half of what is free.
    assert tokens(None, 32 << 20) - tokens(quick_model, 32 << 20) > 4096
    with pytest.raises(SetupError, match="The weights and the draft model take"):
        tokens(quick_model, 4 << 20)


def test_another_vocabulary_is_refused_by_name_before_any_weights_are_read(quick_model, tmp_path):
    draft = save_draft(quick_model, tmp_path)
    (draft / "model.safetensors").unlink()
    spec = json.loads((draft / "tokenizer.json").read_text())

    def refusal(**flags):
        (draft / "tokenizer.json").write_text(json.dumps(spec))
        with pytest.raises(SetupError) as raised:
            load_models(settings_for(quick_model, draft, **flags))
        return str(raised.value)

    vocab = spec["model"]["vocab"]
    vocab["<|renamed|>"] = vocab.pop("<|im_end|>")  # an added token may differ
    assert "safetensors" in refusal()
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    assert refusal().startswith(
        f"Cannot use the draft model {draft}. It has another vocabulary than {quick_model}: "
        f"token {vocab['b']} is 'b' in the draft, and 'a' in the target."
    )
    assert "--tensor-parallel-size" in refusal(tensor_parallel_size=2)


def test_a_draft_that_the_targets_kernels_cannot_run_is_refused(quick_model, tmp_path):
    draft = save_draft(quick_model, tmp_path, head_dim=24)
    with pytest.raises(SetupError, match=r"must run on the main model's kernels.*head size.*24"):
        load_models(settings_for(quick_model, draft, load_format="dummy"))
