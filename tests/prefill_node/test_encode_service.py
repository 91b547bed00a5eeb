import asyncio
import threading

import grpc
import numpy as np
import pytest
from numpy.testing import assert_allclose

from engine.backends.cpu.backend import NativeWorkspace
from engine.loading.encoder import load_encoder
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.checkpoint.task import encoder_spec
from kvrelay.internal.net.rpc import open_channel
from kvrelay.v1.common_pb2 import NodeIdentity
from kvrelay.v1.prefill_pb2 import EncodeRequest, PrefillRequest
from kvrelay.v1.prefill_pb2_grpc import PrefillStub
from prefill_node.encode.service import EncodeNode
from prefill_node.settings import PrefillSettings
from tests.support.models.encoders import oracle_outputs, save_encoder
from tests.support.scripted import until

Code = grpc.StatusCode
BULK = [[5] * 250] * 8


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def model(folder):
    settings = PrefillSettings(
        model=str(folder), dtype="float32", pin_threads=False, cache_dir=str(folder / "cache")
    )
    return load_encoder(settings, encoder_spec(Checkpoint(folder)))


@pytest.fixture
async def node(model):
    node = EncodeNode(model, PrefillSettings(model="", max_waiting_requests=3))
    async with node.serving("127.0.0.1", 0) as address, open_channel(address) as channel:
        node.stub = PrefillStub(channel)
        yield node


@pytest.fixture
def pieces(monkeypatch):
    """Lets the compute thread run one piece for each release."""
    allowed = threading.Semaphore(0)
    run = NativeWorkspace.run

    def gated(self, *ranges):
        assert allowed.acquire(timeout=30)
        run(self, *ranges)

    monkeypatch.setattr(NativeWorkspace, "run", gated)
    yield allowed
    allowed.release(10_000)


def encode(node, inputs, **fields):
    usual = {
        "expected": node.identity,
        "token_ids": [token for each in inputs for token in each],
        "lengths": map(len, inputs),
    }
    return node.stub.Encode(EncodeRequest(**usual | fields))


def rows_of(reply):
    return np.frombuffer(reply.values, "<f4").reshape(-1, reply.width)


async def code_of(call):
    with pytest.raises(grpc.aio.AioRpcError) as failure:
        await call
    return failure.value.code()


async def test_calls_that_share_batches_get_their_own_rows(node, folder):
    calls = [[[9 + c, 7 + i] * (30 * i + 1) for i in range(7)] for c in range(3)]
    replies = await asyncio.gather(*(encode(node, inputs) for inputs in calls))
    for inputs, reply in zip(calls, replies, strict=True):
        expected = oracle_outputs(folder, [(tokens, ()) for tokens in inputs])
        assert_allclose(rows_of(reply), expected, atol=1e-4)
    status = node.load()
    assert status.counters.computed_tokens == sum(len(each) for call in calls for each in call)
    assert status.cost.per_token_seconds > 0
    assert not (status.request_ids or status.queue)


async def test_token_types_reach_the_model(node, folder):
    reply = await encode(node, [[4, 5], [6, 7, 8]], token_type_ids=[0, 1, 0, 0, 1])
    expected = oracle_outputs(folder, [([4, 5], [0, 1]), ([6, 7, 8], [0, 0, 1])])
    assert_allclose(rows_of(reply), expected, atol=1e-4)


async def test_a_query_is_answered_in_the_middle_of_an_old_ingest(node, pieces):
    ingest = encode(node, BULK, request_id="ingest", age_seconds=1000, remaining_tokens=10**6)
    await until(lambda: node.load().running)
    query = asyncio.ensure_future(encode(node, [[4, 5]], request_id="query"))
    await until(lambda: node.open_calls() == 2)
    pieces.release()
    await until(lambda: node.load().request_ids == ["query", "ingest"])
    while not query.done():
        pieces.release()
        await asyncio.wait([query], timeout=0.01)
    assert query.result().width == 64
    assert node.load().request_ids == ["ingest"]
    pieces.release(10_000)
    assert len(rows_of(await ingest)) == len(BULK)


async def test_a_cancelled_call_is_not_computed(node, pieces):
    call = encode(node, BULK)
    await until(lambda: node.load().running)
    call.cancel()
    await until(lambda: not node.open_calls())
    pieces.release(10_000)
    await encode(node, [[4, 5]])
    assert node.load().counters.computed_tokens == 2


async def test_a_full_queue_and_a_drain_refuse_new_calls_only(node, pieces):
    calls = [encode(node, [[4]]) for _ in range(3)]
    await until(lambda: node.open_calls() == 3)
    assert await code_of(encode(node, [[4]])) == Code.RESOURCE_EXHAUSTED
    await node.begin_drain()
    assert await code_of(encode(node, [[4]])) == Code.ABORTED
    pieces.release(10_000)
    assert [reply.width for reply in await asyncio.gather(*calls)] == [64] * 3


@pytest.mark.parametrize(
    ("inputs", "fields", "code"),
    [
        ([], {}, Code.INVALID_ARGUMENT),
        ([[4], []], {}, Code.INVALID_ARGUMENT),
        ([[4, 5]], {"lengths": [1]}, Code.INVALID_ARGUMENT),
        ([[100_000]], {}, Code.INVALID_ARGUMENT),
        ([[4, 5]], {"token_type_ids": [0]}, Code.INVALID_ARGUMENT),
        ([[4, 5]], {"token_type_ids": [0, 2]}, Code.INVALID_ARGUMENT),
        ([[4] * 1025], {}, Code.OUT_OF_RANGE),
        ([[4]], {"expected": NodeIdentity(boot_id="another")}, Code.FAILED_PRECONDITION),
    ],
)
async def test_a_bad_call_is_refused(node, inputs, fields, code):
    assert await code_of(encode(node, inputs, **fields)) == code


async def test_it_has_no_kv_to_give(node):
    call = node.stub.Prefill(PrefillRequest(expected=node.identity, token_ids=[4]))
    assert await code_of(call.read()) == Code.INVALID_ARGUMENT
