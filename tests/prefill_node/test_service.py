import asyncio
import threading

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from engine.loader import load_engine
from engine.ops.cpu.backend import NativeWorkspace
from engine.settings import EngineSettings
from kvrelay.internal.rpc import open_channel
from kvrelay.v1.prefill_pb2 import KvChunk, PrefillRequest
from kvrelay.v1.prefill_pb2_grpc import PrefillStub
from prefill_node import service
from prefill_node.service import PrefillNode


@pytest.fixture(scope="module")
def engine(tiny_model, tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("cache"))
    return load_engine(
        EngineSettings(
            model=str(tiny_model), max_model_len=4000, cache_dir=cache, pin_threads=False
        )
    )


@pytest.fixture
async def node(engine):
    node = PrefillNode(engine)
    async with node.serving("127.0.0.1", 0) as address, open_channel(address) as channel:
        node.channel = channel
        yield node


def prefill(node, tokens, **fields):
    request = PrefillRequest(**{"expected": node.identity, "token_ids": tokens} | fields)
    return PrefillStub(node.channel).Prefill(request)


async def freed(node):
    while node.load().kv_tokens_held:  # noqa: ASYNC110 (nothing announces it)
        await asyncio.sleep(0.01)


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


async def test_a_cancelled_pass_stops_and_frees_its_slot(node, gate):
    call = prefill(node, range(4000))
    await call.read()
    assert node.load().kv_tokens_held == 4000
    call.cancel()
    await asyncio.sleep(0.3)
    gate.set()
    await freed(node)
    assert (node.load().running, node.load().counters.computed_tokens) == (0, 0)


async def test_a_reader_that_stalls_and_then_leaves_is_no_error(node, monkeypatch, caplog):
    chunks = [KvChunk(data=bytes(1 << 20))] * 100  # more than flow control lets through
    monkeypatch.setattr(service, "layer_chunks", lambda *_: chunks)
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
