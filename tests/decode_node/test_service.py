"""A real decode node, fed over gRPC by a real prefill node whose chunks are tampered with."""

import asyncio
from contextlib import asynccontextmanager

import grpc
import pytest
from opentelemetry.trace import INVALID_SPAN

from decode_node.rpc.service import DecodeNode
from decode_node.settings import DecodeSettings
from decode_node.step.stream import Mailbox, Stream
from engine.loading.loader import load_model
from engine.settings import EngineSettings
from kvrelay.internal.net.kv_wire import checksum
from kvrelay.internal.net.rpc import open_channel
from kvrelay.internal.net.sockets import listen
from kvrelay.v1.decode_pb2 import DecodeRequest, Interruption
from kvrelay.v1.decode_pb2_grpc import DecodeStub
from kvrelay.v1.prefill_pb2 import PrefillResponse
from prefill_node.service import PrefillNode
from prefill_node.settings import PrefillSettings
from tests.support.scripted import until

PROMPT = list(range(1000, 1070))


@pytest.fixture(scope="module")
def load(tiny_model, tmp_path_factory):
    fixed = {"model": str(tiny_model), "cache_dir": str(tmp_path_factory.mktemp("cache"))}
    return lambda **more: load_model(
        EngineSettings(**fixed, max_model_len=100, pin_threads=False, **more)
    )


@pytest.fixture(scope="module")
def engines(load):
    return load(dtype="float32"), load(dtype="float32")


@pytest.fixture
async def generate(engines):
    async with decode_node(engines[0], enable_prefix_caching=False) as generate:
        yield generate


@asynccontextmanager
async def decode_node(engine, **settings):
    limits = {"max_num_seqs": 4, "max_num_batched_tokens": 16}
    node = DecodeNode(engine, DecodeSettings(model="", **limits | settings))
    async with node.serving("127.0.0.1", 0) as address, open_channel(address) as channel:

        async def generate(**fields):
            usual = {"prompt_token_ids": PROMPT, "max_tokens": 8, "sampling": {"top_p": 1}}
            request = DecodeRequest(expected=node.identity, **usual | fields)
            return [response async for response in DecodeStub(channel).Generate(request)]

        generate.node, generate.load = node, node.load
        yield generate


@asynccontextmanager
async def prefill_node(engine, tamper=lambda messages: None, **settings):
    class Tampering(PrefillNode):
        async def _responses(self, *args):
            messages = [message async for message in super()._responses(*args)]
            tamper(messages)
            for message in messages:
                yield message

    node = Tampering(engine, PrefillSettings(model="", **settings))
    async with node.serving("127.0.0.1", 0) as address:
        yield {"address": address, "expected": node.identity}


def tokens_of(responses):
    return [token for response in responses for token in response.tokens.token_ids]


def changed(**fields):
    def tamper(messages):
        chunk = messages[1].chunk
        chunk.MergeFrom(type(chunk)(**fields))

    return tamper


async def test_the_answer_is_made_from_the_kv_that_was_sent(engines, generate):
    def blank_a_layer(messages):
        data = bytes(len(messages[1].chunk.data))
        changed(data=data, checksum=checksum(data))(messages)

    local = tokens_of(await generate())
    async with prefill_node(engines[1]) as target:
        assert tokens_of(await generate(prefill=target)) == local
    async with prefill_node(engines[1], blank_a_layer) as target:
        blanked = tokens_of(await generate(prefill=target))
    assert len(blanked) == len(local)
    assert blanked != local


async def test_kv_of_another_precision_or_from_the_reference_is_taken(load, generate):
    (local, *_) = await generate(top_logprobs=0)
    for engine in (load(dtype="float16"), load(dtype="float32", kernels="reference")):
        async with prefill_node(engine) as target:
            (remote, *_) = await generate(prefill=target, top_logprobs=0)
        expected = local.tokens.logprobs[0].chosen.logprob
        assert remote.tokens.logprobs[0].chosen.logprob == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize(
    ("tamper", "complaint"),
    [
        (changed(checksum=1), "checksum"),
        (changed(layer=3), "layer or head"),
        (changed(heads={"end": 3}), "layer or head"),
        (changed(positions={"end": 70}), "not asked for"),
        (changed(positions={"begin": 1}), "out of order"),
        (changed(positions={"end": 68}), "size"),
        (changed(dtype=99), "dtype"),
        (changed(scales=bytes(4)), "size"),
        (lambda messages: messages.insert(0, messages[0]), "out of order"),
        (lambda messages: messages.pop(1), "before all"),
        (lambda messages: messages.pop(), "without a commit"),
    ],
)
async def test_a_bad_transfer_gives_no_token(engines, generate, tamper, complaint):
    async with prefill_node(engines[1], tamper) as target:
        (response,) = await generate(prefill=target)
    assert response.interruption.cause == Interruption.CAUSE_PREFILL_FAILED
    assert complaint in response.interruption.detail


async def test_kv_enters_the_cache_only_after_its_commit(engines):
    async with decode_node(engines[0]) as generate:
        async with prefill_node(engines[1], lambda messages: messages.pop()) as target:
            await generate(prefill=target)
        first, second = await generate(), await generate()
    assert (first[0].tokens.cached_tokens, second[0].tokens.cached_tokens) == (0, 64)
    assert tokens_of(first) == tokens_of(second)


@pytest.mark.parametrize("side", ["prefill", "decode"])
async def test_either_end_can_ask_for_int8(engines, generate, side):
    (exact, *_) = await generate(top_logprobs=0)
    asks = {"prefill": {}, "decode": {}, side: {"kv_wire_dtype": "int8"}}
    async with (
        prefill_node(engines[1], **asks["prefill"]) as target,
        decode_node(engines[0], **asks["decode"]) as generate,
    ):
        (rounded, *_) = await generate(prefill=target, top_logprobs=0)
        runs = 3 * 2 * 2  # layers, heads, keys and values
        assert generate.load().counters.kv_bytes == runs * (69 * 16 + 4 * (69 + 16))
    error = rounded.tokens.logprobs[0].chosen.logprob - exact.tokens.logprobs[0].chosen.logprob
    assert 0 < abs(error) < 0.1


class StalledPrefill(PrefillNode):
    """Begins its reply, and never ends it."""

    def __init__(self, engine):
        super().__init__(engine, PrefillSettings(model=""))
        self.stalled, self.cancelled = asyncio.Event(), asyncio.Event()

    async def _responses(self, *args):
        try:
            yield PrefillResponse()  # of no known kind, which a reader skips
            self.stalled.set()
            await asyncio.Future()
        finally:
            self.cancelled.set()


async def test_a_cancellation_in_mid_transfer_reaches_the_prefill_node(engines, generate):
    node = StalledPrefill(engines[1])
    async with node.serving("127.0.0.1", 0) as address:
        call = asyncio.create_task(
            generate(prefill={"address": address, "expected": node.identity})
        )
        await node.stalled.wait()
        call.cancel()
        await asyncio.wait_for(node.cancelled.wait(), 30)


async def test_an_older_stream_takes_the_pages_of_a_younger_transfer(load, engines):
    five_pages = load(
        dtype="float32", kv_cache_memory_bytes=5 * 32 * engines[0].cache_spec.full_token_bytes
    )
    node = StalledPrefill(engines[1])
    async with node.serving("127.0.0.1", 0) as address, decode_node(five_pages) as generate:
        young = asyncio.create_task(
            generate(prefill={"address": address, "expected": node.identity})
        )
        await node.stalled.wait()
        old = await generate(prompt_token_ids=[1], max_tokens=99, age_seconds=60)
        assert len(tokens_of(old)) == 99
        assert [r.interruption.cause for r in await young] == [Interruption.CAUSE_PREEMPTED]
        await asyncio.wait_for(node.cancelled.wait(), 30)


@pytest.mark.parametrize(("options", "counted"), [({}, False), ({"cache_salt": b"other"}, True)])
async def test_a_wait_for_room_is_counted_and_one_for_a_prefix_is_not(engines, options, counted):
    node, seats = StalledPrefill(engines[1]), 1 if counted else 2
    async with (
        node.serving("127.0.0.1", 0) as address,
        decode_node(engines[0], max_num_seqs=seats) as ask,
    ):
        target = {"address": address, "expected": node.identity}
        first = asyncio.create_task(ask(prefill=target))
        await node.stalled.wait()
        second = asyncio.create_task(ask(**options))
        await until(lambda: ask.load().waiting)
        await asyncio.sleep(0.2)
        first.cancel()
        assert (await second)[0].tokens.waited_seconds >= 0.2
        assert (ask.load().counters.waited_seconds >= 0.2) == counted


async def test_a_full_queue_turns_away_its_most_junior(engines):
    node = StalledPrefill(engines[1])
    limits = {"max_num_seqs": 1, "max_waiting_requests": 1}
    async with node.serving("127.0.0.1", 0) as address, decode_node(engines[0], **limits) as ask:
        holder = asyncio.create_task(ask(prefill={"address": address, "expected": node.identity}))
        await node.stalled.wait()
        usual = asyncio.create_task(ask())
        await until(lambda: ask.load().waiting)
        urgent = asyncio.create_task(ask(priority=-1))
        assert [r.interruption.cause for r in await usual] == [Interruption.CAUSE_FULL]
        resumed = asyncio.create_task(ask(emitted_token_ids=[5]))
        await until(lambda: ask.load().waiting == 2)
        holder.cancel()
        assert (len(tokens_of(await urgent)), len(tokens_of(await resumed))) == (8, 7)


async def test_an_absent_prefill_node_is_named(generate):
    with listen("127.0.0.1", 0) as closed:
        address = f"127.0.0.1:{closed.getsockname()[1]}"
    (response,) = await generate(prefill={"address": address})
    assert response.interruption.cause == Interruption.CAUSE_PREFILL_UNREACHABLE
    assert address in response.interruption.detail


async def test_a_resumed_stream_goes_on_as_it_would_have(generate):
    sampling = {"temperature": 1, "top_p": 0.9, "seed": 5}
    whole = tokens_of(await generate(sampling=sampling))
    rest = await generate(sampling=sampling, emitted_token_ids=whole[:3])
    assert (rest[0].tokens.index, tokens_of(rest)) == (3, whole[3:])


async def test_a_stream_ends_at_a_stop_token_or_the_end_of_the_context(generate):
    whole = tokens_of(await generate(max_tokens=1000))
    assert len(PROMPT + whole) == 100
    assert tokens_of(await generate(stop_token_ids=[whole[2]])) == whole[:3]


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"prompt_token_ids": [1] * 100}, "OUT_OF_RANGE"),
        ({"emitted_token_ids": [49152]}, "INVALID_ARGUMENT"),
        ({"max_tokens": 0}, "INVALID_ARGUMENT"),
        ({"sampling": {"top_p": 1, "temperature": float("nan")}}, "INVALID_ARGUMENT"),
        ({"age_seconds": float("nan")}, "INVALID_ARGUMENT"),
        ({"max_stall_seconds": float("nan")}, "INVALID_ARGUMENT"),
    ],
)
async def test_a_bad_call_is_refused(generate, fields, code):
    with pytest.raises(grpc.aio.AioRpcError) as refusal:
        await generate(**fields)
    assert refusal.value.code().name == code


async def test_a_stream_that_is_not_read_gives_up_its_pages(engines, monkeypatch):
    monkeypatch.setattr("decode_node.step.core._UNREAD_MESSAGES", 3)
    monkeypatch.setattr("decode_node.step.outbox._MESSAGE_SECONDS", 0)
    node = DecodeNode(engines[0], DecodeSettings(model=""))
    request = DecodeRequest(prompt_token_ids=[1], max_tokens=99, sampling={"top_p": 1})
    async with node.serving("127.0.0.1", 0):
        stream = Stream.of(request, Mailbox(), 100, caching=False)
        responses = node._responses(request, stream, INVALID_SPAN)
        first = await anext(responses)
        await until(lambda: not node.load().kv_tokens_held)
        *unread, last = [response async for response in responses]
    assert last.interruption.cause == Interruption.CAUSE_PREEMPTED
    assert [r.tokens.index for r in (first, *unread)] == list(range(1 + len(unread)))


async def test_a_draining_node_moves_the_waiting_and_lets_the_running_go_on(engines):
    prefill = StalledPrefill(engines[1])
    async with (
        prefill.serving("127.0.0.1", 0) as address,
        decode_node(engines[0], max_num_seqs=1) as ask,
    ):
        running = asyncio.create_task(
            ask(prefill={"address": address, "expected": prefill.identity})
        )
        await prefill.stalled.wait()
        waiting = asyncio.create_task(ask())
        await until(lambda: ask.load().waiting)
        await ask.node.begin_drain()
        moved = [*await waiting, *await ask()]
        assert not running.done()
        ask.node.end_drain()
        moved += await running
    assert [r.interruption.cause for r in moved] == [Interruption.CAUSE_DRAINING] * 3
