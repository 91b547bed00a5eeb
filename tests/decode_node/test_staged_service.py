"""A real decode node on the GPU's path, with the CPU standing in."""

import asyncio

import pytest
import torch

from decode_node.scheduling.scheduler import SchedulerConfig
from decode_node.settings import DecodeSettings
from decode_node.step.core import EngineCore
from decode_node.step.stream import Mailbox, Stream
from engine.backends.gpu import torch_ops
from engine.graph.backend import Capacity
from engine.loading.loader import load_gpu_model, load_model
from kvrelay.internal.errors import SetupError
from kvrelay.v1.decode_pb2 import DecodeRequest
from prefill_node.service import PrefillNode
from prefill_node.settings import PrefillSettings
from tests.decode_node.test_service import decode_node, prefill_node, tokens_of
from tests.support.gpu_stand_in.device import standing_in
from tests.support.scripted import until


@pytest.fixture(scope="module")
def settings(tiny_model):
    usual = {"model": str(tiny_model), "device": "cuda", "kernels": "torch", "pin_threads": False}
    return lambda **more: DecodeSettings(**usual | {"kv_cache_memory_bytes": 384 * 256} | more)


@pytest.fixture(scope="module")
def prefill_engine(settings):
    return load_model(settings(kernels="auto"))


def on_stand_in(settings):
    with standing_in():
        return load_gpu_model(settings, Capacity(16, 16, 4, 16))


async def test_a_slow_prefill_holds_no_page_and_stops_no_stream(settings, prefill_engine):
    may_commit = asyncio.Event()

    class Slow(PrefillNode):
        async def _responses(self, *args):
            async for message in super()._responses(*args):
                if message.HasField("commit"):
                    await may_commit.wait()
                yield message

    slow = Slow(prefill_engine, PrefillSettings(model=""))
    async with (
        decode_node(on_stand_in(settings())) as generate,
        slow.serving("127.0.0.1", 0) as address,
    ):
        waiting = asyncio.create_task(
            generate(prefill={"address": address, "expected": slow.identity})
        )
        await until(lambda: generate.load().counters.kv_bytes == 69 * 384)
        assert (generate.load().running, generate.load().kv_tokens_held) == (1, 0)
        assert len(tokens_of(await generate(prompt_token_ids=[1, 2, 3]))) == 8
        before = generate.load().counters.computed_tokens
        may_commit.set()
        assert len(tokens_of(await waiting)) == 8
        assert generate.load().counters.computed_tokens - before == 8


async def test_fp8_doubles_the_pool_and_takes_16_bit_kv(settings, prefill_engine):
    logprobs, tokens = [], []
    for dtype in ("auto", "fp8"):
        async with (
            decode_node(on_stand_in(settings(kv_cache_dtype=dtype))) as generate,
            prefill_node(prefill_engine) as target,
        ):
            (first, *_) = await generate(prefill=target, top_logprobs=0)
            logprobs.append(first.tokens.logprobs[0].chosen.logprob)
            tokens.append(generate.load().kv_tokens_total)
    assert tokens == [256, 512]
    assert 0 < abs(logprobs[1] - logprobs[0]) < 0.5


async def test_a_float16_card_takes_bfloat16_kv(settings):
    logprobs = []
    for dtype in ("bfloat16", "float16"):
        async with (
            decode_node(on_stand_in(settings(dtype=dtype))) as generate,
            prefill_node(load_model(settings(kernels="auto", dtype="bfloat16"))) as target,
        ):
            (first, *_) = await generate(prefill=target, top_logprobs=0)
            logprobs.append(first.tokens.logprobs[0].chosen.logprob)
    assert logprobs[1] == pytest.approx(logprobs[0], abs=0.1)


@pytest.fixture
def spoil(monkeypatch):
    """Makes the embedding of a token NaN, from now on."""
    spoilt, embed = [], torch_ops.embed

    def spoiling(step, table):
        tokens = step.inputs["tokens"][: step.shape.rows, None]
        return embed(step, table).masked_fill(torch.isin(tokens, torch.tensor(spoilt)), torch.nan)

    monkeypatch.setitem(torch_ops._REPLACED, "embed", spoiling)
    return spoilt.append


def test_a_card_whose_logits_are_not_finite_is_refused(settings, spoil):
    spoil(0)
    with pytest.raises(SetupError, match="logits that are not finite"):
        on_stand_in(settings())


async def test_a_request_whose_logits_are_not_finite_fails_alone(settings, spoil):
    spoil(77)
    async with decode_node(on_stand_in(settings())) as generate:
        bad, good = await asyncio.gather(
            generate(prompt_token_ids=[1, 77, 3]),
            generate(prompt_token_ids=[1, 2, 3], max_tokens=2),
            return_exceptions=True,
        )
    assert "not finite" in bad.details()
    assert len(tokens_of(good)) == 2


def test_a_card_that_breaks_while_serving_ends_its_node(settings, spoil):
    core = EngineCore(on_stand_in(settings()), SchedulerConfig(4, 4, 16))
    request = DecodeRequest(prompt_token_ids=[0, 1], max_tokens=1)

    async def stream():
        return Stream.of(request, Mailbox(), 256, caching=False)

    core.add(asyncio.run(stream()))
    spoil(0)
    with pytest.raises(SetupError, match="logits that are not finite"):
        core.step()


def test_a_cpu_build_is_not_run_in_place_of_a_gpu(settings):
    with pytest.raises(SetupError, match="avx2 cannot run on a GPU"):
        on_stand_in(settings(device="xpu", kernels="avx2"))
