"""Which nodes a router gives pictures to, and what it does when they fail. Nodes are scripted."""

from contextlib import AsyncExitStack

import pytest

from kvrelay.internal.scheduling.prefix_keys import block_keys
from kvrelay.v1.decode_pb2 import Interruption
from tests.pictures.harness import as_openai, noise, user
from tests.router.conftest import Rig
from tests.support.scripted import interrupts, until

QUESTION = as_openai([user(noise(200, 60), "What is it? " * 20)])
RELAYING = {"decode": {"room_tokens": 10_000, "room_requests": 100, "relays_pictures": True}}
ENCODING = {"prefill": {"picture_cost": {"per_token_seconds": 0.001}}}


@pytest.fixture
async def rig(model):
    async with AsyncExitStack() as stack:
        yield Rig(model, stack)


async def ask(rig):
    return await rig.chat(QUESTION, max_tokens=2)


async def test_nodes_that_know_no_pictures_get_none(rig):
    older = [await rig.add("prefill"), await rig.add("decode")]
    prefill = await rig.add("prefill", backlog_seconds=60, **ENCODING)
    decode = await rig.add("decode", backlog_seconds=60, **RELAYING)
    await rig.start()
    assert (await ask(rig)).status_code == 200
    [call] = decode.calls
    assert call.request.prefill.address == prefill.address and not older[1].calls


@pytest.mark.parametrize(
    ("prefill", "decode", "reason"),
    [
        (None, RELAYING, "encoded on prefill nodes, and it has none"),
        ({"prefill": {"picture_refusal": "Not on ranks."}}, RELAYING, "takes none. Not on ranks."),
        ({}, RELAYING, "Its release is too old"),
        (ENCODING, {}, "The decode node 127.0.0.1"),
    ],
)
async def test_a_mesh_that_cannot_take_pictures_says_why(rig, prefill, decode, reason):
    if prefill is not None:
        await rig.add("prefill", **prefill)
    await rig.add("decode", **decode)
    await rig.start()
    refusal = await ask(rig)
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (400, "pictures_not_served")
    assert reason in refusal.text
    assert (await rig.chat(max_tokens=2)).status_code == 200


async def test_a_lost_prefill_node_is_a_503(rig):
    prefill = await rig.add("prefill", **ENCODING)
    await rig.add("decode", **RELAYING)
    await rig.start()
    await prefill.stop()
    await rig.sees(prefill, state="down")
    refusal = await ask(rig)
    assert refusal.status_code == 503 and "No prefill node" in refusal.text


@pytest.mark.parametrize(("failures", "status"), [(3, 200), (4, 503)])
async def test_pictures_never_fall_back_to_the_decode_node(rig, failures, status):
    await rig.add("prefill", **ENCODING)
    decode = await rig.add("decode", **RELAYING)
    decode.scripts = [interrupts(Interruption.CAUSE_PREFILL_FAILED)] * failures
    await rig.start()
    assert (await ask(rig)).status_code == status
    assert [call.request.HasField("prefill") for call in decode.calls] == [True] * 4


async def test_cached_kv_needs_no_file_unless_it_has_been_evicted(rig):
    await rig.add("prefill", backlog_seconds=60, **ENCODING)
    decode = await rig.add("decode", caches_prefixes=True, **RELAYING)
    await rig.start()
    await ask(rig)
    first = decode.calls.pop().request
    keys = block_keys(first.prompt_token_ids, first.cache_salt, pictures=first.pictures)
    decode.status.prefixes.added.extend(keys)
    decode.status.running = 1
    await rig.sees(decode, running=1)
    decode.scripts = [interrupts(Interruption.CAUSE_NEEDS_PREFILL)]
    assert (await ask(rig)).status_code == 200
    await until(lambda: len(decode.calls) == 2)
    sent = [(c.request.HasField("prefill"), c.request.pictures[0].data) for c in decode.calls]
    assert sent == [(False, b""), (True, first.pictures[0].data)]
