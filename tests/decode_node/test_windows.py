"""Sliding windows between real nodes over gRPC, against transformers.

The model has Gemma 3's shape, with five windowed layers in six. The prompt is eight windows long.
"""

import asyncio
import functools
import random
from contextlib import asynccontextmanager

import grpc
import pytest
import torch

from decode_node.settings import DecodeSettings
from decode_node.speculation.ngram import NgramDrafter
from decode_node.step.model_runner import capacity_for
from engine.kv.block_pool import BlockPool
from engine.loading.loader import load_gpu_model, load_model
from kvrelay.internal.net.rpc import open_channel
from kvrelay.v1.prefill_pb2 import ChainLink, PrefillRequest
from kvrelay.v1.prefill_pb2_grpc import PrefillStub
from prefill_node.service import PrefillNode
from prefill_node.settings import PrefillSettings
from tests.decode_node.sampling.harness import decode_node
from tests.support.gpu_stand_in.device import standing_in
from tests.support.logprobs import assert_equals_oracle
from tests.support.models.checkpoints import load_oracle, save_tiny

WINDOW, VOCABULARY, STEP_TOKENS = 128, 301, 32
PROMPT = random.Random(0).choices(range(VOCABULARY), k=8 * WINDOW)
OTHER = random.Random(1).choices(range(VOCABULARY), k=60)
TOKEN_BYTES = 6 * 2 * 2 * 16 * 4  # layers, heads, keys and values, channels, float32
FULL_BYTES = len(PROMPT) * TOKEN_BYTES
GEMMA = {"num_hidden_layers": 6, "sliding_window": WINDOW, "head_dim": 16}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    save_tiny(folder, "gemma3_text", vocab_size=VOCABULARY, **GEMMA)
    (folder / "tokenizer.json").write_text("{}")
    return folder


@pytest.fixture(scope="module")
def settings(folder):
    usual = {"model": str(folder), "dtype": "float32", "max_model_len": 1120, "device": "cpu"}
    usual |= {"cpus": (0,), "pin_threads": False, "max_num_batched_tokens": STEP_TOKENS}
    return lambda **more: DecodeSettings(**usual | {"kv_cache_memory_bytes": 4 * FULL_BYTES} | more)


@pytest.fixture(scope="module")
def engines(settings):
    return [load_model(settings()) for _ in range(3)]


@pytest.fixture(scope="module")
def check(folder):
    return functools.partial(assert_equals_oracle, load_oracle(folder), tolerance=1e-3)


@pytest.fixture
def peaks(monkeypatch):
    """The pages that pools held after each allocation."""
    peaks, allocate = [], BlockPool.allocate

    def recording(self, table, spans):
        allocate(self, table, spans)
        peaks.append(self.num_held)

    monkeypatch.setattr(BlockPool, "allocate", recording)
    return peaks


@asynccontextmanager
async def prefill_node(engine, kind=PrefillNode):
    node = kind(engine, PrefillSettings(model=""))
    async with node.serving("127.0.0.1", 0) as address:
        yield {"address": address, "expected": node.identity}


@pytest.fixture
async def prefill(engines):
    async with prefill_node(engines[1]) as target:
        yield target


def decoder(engine, **settings):
    return decode_node(engine, None, max_num_batched_tokens=STEP_TOKENS, **settings)


@pytest.fixture
async def node(engines):
    async with decoder(engines[0]) as node:
        yield node


def ask(node, prompt=PROMPT, sampling=None, **fields):
    usual = {"max_tokens": 40, "top_logprobs": VOCABULARY}  # long enough to pass a block
    return node.generate(sampling, prompt_token_ids=prompt, **usual | fields)


def received(node):
    return node.node.load().counters.kv_bytes


def computed(node):
    return node.node.load().counters.computed_tokens


@pytest.mark.parametrize("route", ["remote", "local"])
async def test_a_cold_prompt_needs_at_most_35_percent_of_its_kv(
    settings, prefill, check, peaks, record_property, route
):
    small = load_model(settings(kv_cache_memory_bytes=int(0.35 * FULL_BYTES)))
    async with decoder(small) as node:
        assert node.node.load().kv_tokens_total <= 0.35 * len(PROMPT)
        check(await ask(node, prefill=prefill if route == "remote" else None), PROMPT)
        held, sent = max(peaks) * small.cache_spec.page_bytes, received(node)
    record_property("shares", (held / FULL_BYTES, sent / FULL_BYTES))
    assert held <= 0.35 * FULL_BYTES
    assert sent <= 0.35 * FULL_BYTES
    assert bool(sent) == (route == "remote")


@pytest.mark.parametrize("route", ["remote", "local"])
async def test_a_follow_up_resumes_from_the_cached_window(node, prefill, check, route):
    first = await ask(node, prefill=prefill)
    before = received(node)
    longer = PROMPT + first.tokens[:10] + OTHER[:40]
    answer = await ask(node, longer, prefill=prefill if route == "remote" else None)
    check(answer, longer)
    assert answer.messages[0].cached_tokens == len(PROMPT)
    assert received(node) - before == (49 * TOKEN_BYTES if route == "remote" else 0)


async def test_a_prompt_that_parts_where_the_window_is_gone_fetches_that_window(
    node, prefill, check
):
    await ask(node, prefill=prefill, max_tokens=1)
    before = received(node)
    parting = PROMPT[:512] + OTHER
    check(await ask(node, parting, prefill=prefill), parting)
    # The other layer's blocks before that window are still good.
    assert received(node) - before == (len(parting) - 1 - 416) * TOKEN_BYTES


async def test_without_a_prefill_node_such_a_prompt_is_computed_from_its_start(
    node, prefill, check
):
    await ask(node, prefill=prefill, max_tokens=1)
    parting = PROMPT[:512] + OTHER
    answer = await ask(node, parting)
    check(answer, parting)
    assert answer.messages[0].cached_tokens == 0


async def test_a_prompt_that_was_computed_here_can_be_resumed_in_its_middle(node, check):
    await ask(node, max_tokens=1)
    parting = PROMPT[:512] + OTHER
    answer = await ask(node, parting)
    check(answer, parting)
    assert answer.messages[0].cached_tokens == 512


async def test_a_stream_resumes_on_another_node(engines, node, prefill, check):
    warm = {"temperature": 1, "seed": 5}
    whole = await ask(node, sampling=warm, prefill=prefill, max_tokens=70)
    async with decoder(engines[2]) as other:
        emitted = whole.tokens[:37]
        rest = await ask(
            other, PROMPT, warm, prefill=prefill, max_tokens=70, emitted_token_ids=emitted
        )
        assert received(other) <= 0.35 * FULL_BYTES
    assert rest.tokens == whole.tokens[37:]
    check(rest, PROMPT + emitted)


async def test_the_choices_of_one_request_share_one_transfer(node, prefill, check):
    samplings = [{"temperature": 1, "choice": choice} for choice in range(3)]
    answers = await asyncio.gather(
        *(ask(node, PROMPT, each, prefill=prefill) for each in samplings)
    )
    for answer in answers:
        check(answer, PROMPT)
    assert len({tuple(answer.tokens) for answer in answers}) == 3
    assert received(node) <= 0.35 * FULL_BYTES + 2 * 31 * TOKEN_BYTES


async def test_rejected_drafts_need_no_freed_page(engines, prefill, check, monkeypatch):
    monkeypatch.setattr(NgramDrafter, "_break_even", lambda self, streams: 0)
    flags = {"speculative_config": '{"method": "ngram"}', "enable_prefix_caching": False}
    async with decoder(engines[0], **flags) as node:
        monkeypatch.setattr(
            "decode_node.speculation.lookup.NgramLookup.guess", lambda _, n: [9] * n
        )
        answer = await ask(node, prefill=prefill, max_tokens=70)
    check(answer, PROMPT)
    assert sum(message.speculation.draft_tokens for message in answer.messages) > 200


class WithoutWindows(PrefillNode):
    """Answers as a release that knows nothing of cache groups."""

    async def _responses(self, request, *args):
        request.ClearField("group_begins")
        async for response in super()._responses(request, *args):
            if response.HasField("chunk"):
                response.chunk.ClearField("group")
            yield response


async def test_a_sender_that_ignores_the_windows_is_accepted(engines, node, check, monkeypatch):
    monkeypatch.setattr("engine.kv.transfer.sender._CHUNK_BYTES", 40 << 10)  # one straddles them
    async with prefill_node(engines[1], WithoutWindows) as target:
        check(await ask(node, prefill=target), PROMPT)
    assert received(node) == FULL_BYTES - TOKEN_BYTES


@pytest.mark.parametrize(
    ("tamper", "complaint"),
    [
        (lambda chunk: setattr(chunk, "group", 0), "another cache group"),
        (lambda chunk: setattr(chunk.positions, "begin", 896), "out of order"),
    ],
)
async def test_a_wrong_window_gives_no_token(engines, node, tamper, complaint):
    class Tampering(PrefillNode):
        async def _responses(self, *args):
            async for response in super()._responses(*args):
                if response.chunk.layer == 1:
                    tamper(response.chunk)
                yield response

    async with prefill_node(engines[1], Tampering) as target:
        (response,) = [each async for each in node.start(prompt_token_ids=PROMPT, prefill=target)]
    assert complaint in response.interruption.detail


async def test_windows_travel_as_int8(engines, prefill, check):
    async with decoder(engines[0], kv_wire_dtype="int8") as node:
        check(await ask(node, prefill=prefill, max_tokens=4), PROMPT, tolerance=0.2)
        assert received(node) <= 0.35 * FULL_BYTES / 3


@pytest.mark.parametrize("staging_bytes", [None, 256 << 10])
async def test_windows_are_staged_for_a_gpu(settings, prefill, check, staging_bytes):
    """The small staging takes the first 192 tokens, and the rest is computed on the card."""
    staged = settings(device="cuda", kernels="torch", kv_staging_bytes=staging_bytes)
    with standing_in():
        engine = load_gpu_model(staged, capacity_for(4, STEP_TOKENS))
    async with decoder(engine) as node:
        check(await ask(node, prefill=prefill, max_tokens=4), PROMPT)
        assert 0 < received(node) <= (staging_bytes or 0.35 * FULL_BYTES)
        assert (computed(node) == 4) == (staging_bytes is None)


async def chunks_from(target, **fields):
    request = PrefillRequest(expected=target["expected"], token_ids=PROMPT, **fields)
    async with open_channel(target["address"]) as channel:
        *chunks, _ = [each.chunk async for each in PrefillStub(channel).Prefill(request)]
    return chunks


def kv_by_layer(chunks):
    parts = [[] for _ in range(6)]
    for chunk in chunks:
        parts[chunk.layer].append(torch.frombuffer(bytearray(chunk.data), dtype=torch.float32))
    return [torch.cat([part.view(2, 2, -1, 16) for part in layer], 2) for layer in parts]


async def test_a_caller_that_names_no_group_gets_everything_and_a_chain_sends_windows(
    engines, prefill
):
    whole = kv_by_layer(await chunks_from(prefill, cache_salt=b"apart"))
    assert [layer.shape[2] for layer in whole] == [len(PROMPT)] * 6
    async with prefill_node(engines[2]) as last:
        chain = [ChainLink(end=900, **prefill)]
        chunks = await chunks_from(last, chain=chain, group_begins=[0, 864])
    assert {(chunk.layer, chunk.group) for chunk in chunks} == {(n, n < 5) for n in range(6)}
    for ours, theirs, begin in zip(kv_by_layer(chunks), whole, [864] * 5 + [0], strict=True):
        torch.testing.assert_close(ours, theirs[:, :, begin:], rtol=0, atol=1e-3)


@pytest.mark.parametrize("begins", [[32], [32, 0], [32, 1025], [32, 32, 32]])
async def test_bad_group_begins_are_refused(prefill, begins):
    with pytest.raises(grpc.aio.AioRpcError) as refusal:
        await chunks_from(prefill, held_tokens=32, group_begins=begins)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
