"""How a request to embed is cut, spread over prefill nodes, and retried."""

import asyncio

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from router.mesh.dispatch.encode import MAX_PART_TOKENS, cut_into_parts
from tests.router.conftest import refusal
from tests.support.scripted import hangs, scripted_row, until

BULK = [[101, *[1000 + index] * 198, 102] for index in range(100)]  # ten parts


@pytest.fixture
def start(rig, embedder):
    async def start(count, **options):
        rig.model = embedder
        nodes = [await rig.add("prefill") for _ in range(count)]
        await rig.start(**options)
        return nodes

    return start


def fails(code):
    return lambda call: call.context.abort(code, "as scripted")


async def ingest(rig):
    reply = await rig.post("/v1/embeddings", input=BULK, normalize=False)
    assert reply.status_code == 200, reply.text
    assert [each["embedding"] for each in reply.json()["data"]] == list(map(scripted_row, BULK))


@given(st.lists(st.integers(1, 3000), min_size=1, max_size=40), st.integers(1, 9))
def test_parts_hold_every_input_once(lengths, num_nodes):
    parts = list(cut_into_parts(lengths, num_nodes))
    assert [length for part in parts for length in lengths[part.inputs]] == lengths
    for part in parts:
        own = lengths[part.inputs]
        begin = sum(lengths[: part.inputs.start])
        assert part.tokens == slice(begin, begin + sum(own))
        assert len(own) == 1 or 0 < sum(own) <= MAX_PART_TOKENS


async def test_a_request_spreads_over_the_nodes(rig, start):
    nodes = await start(2)
    await rig.post("/v1/embeddings", input=BULK[:4])
    assert [len(node.calls) for node in nodes] == [1, 1]
    await ingest(rig)
    assert min(len(node.calls) for node in nodes) >= 4


async def test_a_query_waits_for_no_part_of_an_ingest_and_leaving_cancels_them(rig, start):
    (node,) = await start(1)
    node.scripts = [hangs()] * 3
    bulk = asyncio.create_task(ingest(rig))
    await until(lambda: len(node.calls) == 3)
    assert (await rig.post("/v1/embeddings", input="hello")).status_code == 200
    assert [call.request.remaining_tokens for call in node.calls] == [20_000] * 3 + [3]

    bulk.cancel()
    await until(lambda: all(call.cancelled for call in node.calls[:3]))
    await rig.sees(node, backlog_seconds=0)
    assert len(node.calls) == 4


@pytest.mark.parametrize(
    ("code", "cause"),
    [("INTERNAL", "failed"), ("ABORTED", "draining"), ("RESOURCE_EXHAUSTED", "full")],
)
async def test_only_a_failed_part_is_sent_again(rig, start, code, cause):
    nodes = await start(2)
    nodes[0].scripts = [fails(grpc.StatusCode[code])]
    await ingest(rig)
    assert sum(len(node.calls) for node in nodes) == 11
    assert (await rig.scrape()).by("cause", "kvrelay_resumptions_total") == {cause: 1}


@pytest.mark.parametrize("fault", ["stops", "is stuck"])
async def test_a_lost_nodes_parts_move(rig, start, fault):
    lost, _ = await start(2)
    lost.scripts = [hangs()] * 10
    bulk = asyncio.create_task(ingest(rig))
    await until(lambda: lost.calls)
    if fault == "stops":
        await lost.stop()
    else:
        lost.status.state = "NODE_STATE_STUCK"
    await bulk


async def test_a_full_queue_refuses_only_a_request_that_has_not_begun(rig, start):
    (node,) = await start(1)
    full = fails(grpc.StatusCode.RESOURCE_EXHAUSTED)
    node.scripts = [full]
    assert "queues are full" in refusal(await rig.post("/v1/embeddings", input="a"), 429)
    node.scripts = [lambda _: until(lambda: not node.scripts)] + [full] * 4  # it has room for one
    await ingest(rig)


async def test_retries_end_and_a_mesh_without_nodes_says_so(rig, start):
    (node,) = await start(1)
    node.scripts = [fails(grpc.StatusCode.INTERNAL)] * 3
    assert "failed 3 times" in refusal(await rig.post("/v1/embeddings", input="a"), 503)
    await node.stop()
    await rig.sees(node, state="down")
    assert "No prefill node" in refusal(await rig.post("/v1/embeddings", input="a"), 503)
    assert (await rig.http.get("/health")).status_code == 503


async def test_a_node_that_pools_otherwise_is_refused(rig, embedder):
    rig.model = embedder
    node = await rig.add("prefill")
    node.status.identity.fingerprint.encoder = "embed/cls"
    await rig.start(wait=False)

    async def reason():
        return "embed/cls" in ((await rig.mesh_entry(node))["reason"] or "")

    await until(reason)
