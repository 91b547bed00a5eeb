import asyncio
import re
import threading

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from engine.backends.cpu.backend import NativeWorkspace
from engine.loading.loader import load_model
from engine.settings import EngineSettings
from kvrelay.internal.net.rpc import open_channel
from kvrelay.internal.scheduling.prefix_keys import block_keys
from kvrelay.v1.node_pb2 import WatchRequest
from kvrelay.v1.node_pb2_grpc import NodeStub
from kvrelay.v1.prefill_pb2 import PrefillRequest, PrefillResponse
from kvrelay.v1.prefill_pb2_grpc import PrefillStub
from prefill_node import service
from prefill_node.service import PrefillNode
from prefill_node.settings import PrefillSettings
from tests.support.scripted import until


@pytest.fixture(scope="module")
def engine(tiny_model, tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("cache"))
    return load_model(
        EngineSettings(
            model=str(tiny_model), max_model_len=4000, cache_dir=cache, pin_threads=False
        )
    )


@pytest.fixture
async def node(engine):
    node = PrefillNode(
        engine, PrefillSettings(model="", max_waiting_requests=3, advertise_address="me")
    )
    async with node.serving("127.0.0.1", 0) as address, open_channel(address) as channel:
        node.channel = channel
        yield node


def prefill(node, tokens, **fields):
    request = PrefillRequest(**{"expected": node.identity, "token_ids": tokens} | fields)
    return PrefillStub(node.channel).Prefill(request)


async def freed(node):
    await until(lambda: not node.load().kv_tokens_held)


@pytest.fixture
def gate(engine, monkeypatch):
    """Holds the compute thread before the first layer's attention, until it is set."""
    gate, run = threading.Event(), NativeWorkspace.run

    def gated(self, ops, rows, heads):
        if ops.start >= engine.backend.plan.stages[1].ops.start:
            assert gate.wait(30)
        run(self, ops, rows, heads)

    monkeypatch.setattr(NativeWorkspace, "run", gated)
    yield gate
    gate.set()


async def test_the_first_layer_arrives_before_any_later_one_is_computed(node, gate):
    call = prefill(node, range(100))
    first = await call.read()
    assert (first.chunk.layer, first.chunk.positions.end) == (0, 100)
    assert node.load().counters.computed_tokens == 0

    gate.set()
    rest = [await call.read() for _ in range(3)]
    assert [message.chunk.layer for message in rest[:2]] == [1, 2]
    assert rest[2].HasField("commit")


async def abandon(node, gate, tokens):
    call = prefill(node, tokens)
    await call.read()
    assert node.load().kv_tokens_held == len(tokens)
    call.cancel()
    await until(lambda: not node.open_calls())
    gate.set()
    await freed(node)
    assert (node.load().running, node.load().counters.computed_tokens) == (0, 0)


async def test_a_cancelled_pass_pauses_and_a_retry_takes_it_up(node, gate):
    await abandon(node, gate, range(4000))
    assert node.load().kv_tokens_cached == 4000
    *_, last = [message async for message in prefill(node, range(4000))]
    assert (last.commit.cached_tokens, node.load().counters.computed_tokens) == (4000, 4000)


async def test_a_paused_pass_is_dropped_in_time(node, gate, monkeypatch):
    monkeypatch.setattr("prefill_node.call.PAUSE_SECONDS", 0.1)
    await abandon(node, gate, range(4000))
    await until(lambda: not node.load().kv_tokens_cached)


async def test_a_full_queue_refuses(node, gate):
    calls = [prefill(node, range(100))]
    await calls[0].read()
    calls += [prefill(node, range(i, 100)) for i in range(1, 5)]
    reads = [asyncio.ensure_future(call.read()) for call in calls[1:]]
    (refused,), rest = await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)
    assert refused.exception().code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    gate.set()
    await asyncio.gather(*rest)


async def test_each_watcher_is_told_the_whole_cache_and_then_its_changes(node):
    async def keys_of(tokens):
        _ = [message async for message in prefill(node, tokens)]
        return set(block_keys(tokens, b""))

    old = await keys_of(list(range(100)))
    watch = NodeStub(node.channel).Watch(WatchRequest())
    status = await watch.read()
    assert set(status.prefixes.added) == old
    assert re.fullmatch(r"me:[1-9]\d+", status.advertised_address)
    new = await keys_of(list(range(200))) - old
    while not (status := await watch.read()).prefixes.added:
        pass
    assert set(status.prefixes.added) == new


async def test_a_reader_that_stalls_and_then_leaves_is_no_error(node, monkeypatch, caplog):
    chunks = [
        PrefillResponse(chunk={"data": bytes(1 << 20)})
    ] * 100  # more than flow control lets through
    monkeypatch.setattr(service, "layer_chunks", lambda *_, **__: chunks)
    call = prefill(node, range(10))
    await call.read()
    await asyncio.sleep(0.5)
    assert node.load().kv_tokens_held == 10
    call.cancel()
    await freed(node)
    assert "error" not in caplog.text.lower()


async def test_held_tokens_are_not_sent(node):
    chunks = [
        m.chunk async for m in prefill(node, range(50), held_tokens=32) if m.HasField("chunk")
    ]
    assert [(c.positions.begin, c.positions.end) for c in chunks] == [(32, 50)] * 3


@pytest.mark.parametrize(
    ("tokens", "fields", "code"),
    [
        ([1], {"expected": {"boot_id": "an earlier one"}}, "FAILED_PRECONDITION"),
        ([], {}, "INVALID_ARGUMENT"),
        ([49152], {}, "INVALID_ARGUMENT"),
        ([1], {"held_tokens": 2}, "INVALID_ARGUMENT"),
        ([1] * 4001, {}, "OUT_OF_RANGE"),
    ],
)
async def test_a_bad_call_is_refused(node, tokens, fields, code):
    with pytest.raises(grpc.aio.AioRpcError) as refusal:
        await prefill(node, tokens, **fields).read()
    assert refusal.value.code().name == code


async def test_health_and_reflection(node):
    health = await health_pb2_grpc.HealthStub(node.channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health_pb2.HealthCheckResponse.SERVING
    ask = [reflection_pb2.ServerReflectionRequest(list_services="")]
    reflection = reflection_pb2_grpc.ServerReflectionStub(node.channel)
    (reply,) = [reply async for reply in reflection.ServerReflectionInfo(iter(ask))]
    names = {service.name for service in reply.list_services_response.service}
    assert {"kvrelay.v1.Prefill", "kvrelay.v1.Node"} <= names
