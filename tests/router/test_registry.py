import asyncio

import pytest

from kvrelay.v1.node_pb2 import NODE_ROLE_PREFILL, NODE_STATE_DRAINING
from tests.router.conftest import ANSWER, refusal, text_of
from tests.router.scripted import hangs, until


async def test_a_node_may_start_late_restart_and_drain(rig):
    node = await rig.add("decode")
    await node.stop()
    await rig.start(wait=False)
    assert (await rig.http.get("/live")).status_code == 200
    refusal(await rig.http.get("/health"), 503)
    assert "No decode node" in refusal(await rig.complete(stream=True), 503)

    for _ in range(2):
        await node.start()
        await rig.sees(node, state="ready", reason=None)
        assert (await rig.http.get("/health")).status_code == 200
        assert text_of(await rig.complete()) == ANSWER
        assert node.calls[-1].request.expected == node.status.identity
        await node.stop()
        await rig.sees(node, state="down")
        assert "unreachable" in (await rig.mesh_entry(node))["reason"]

    node.status.state = NODE_STATE_DRAINING
    await node.start()
    await rig.sees(node, state="draining")
    refusal(await rig.complete(), 503)


async def test_a_node_that_does_not_match_is_refused_with_the_reason(rig, caplog):
    nodes = {
        "protocol version": await rig.add("decode", protocol_version=2),
        "role": await rig.add("decode"),
        "config digest": await rig.add("decode"),
        "tokenizer digest": await rig.add("decode"),
    }
    nodes["role"].status.role = NODE_ROLE_PREFILL
    nodes["config digest"].status.identity.fingerprint.config = "other"
    nodes["tokenizer digest"].status.identity.fingerprint.tokenizer = "other"
    await rig.start(wait=False)
    await until(lambda: caplog.text.count("refused") == len(nodes))
    for cause, node in nodes.items():
        entry = await rig.mesh_entry(node)
        assert entry["state"] == "down"
        assert cause in entry["reason"] and entry["reason"] in caplog.text
    refusal(await rig.complete(), 503)


async def test_mesh_shows_the_status(rig):
    shown = {
        "device": "cpu",
        "kernels": "avx2",
        "running": 1,
        "waiting": 2,
        "kv_tokens_held": 3,
        "kv_tokens_cached": 4,
        "kv_tokens_total": 5,
        "backlog_seconds": 6.5,
        "max_model_len": 7,
    }
    counters = {"computed_tokens": 8, "kv_bytes": 9, "preemptions": 10}
    node = await rig.add("prefill", counters=counters, **shown)
    await rig.start()
    identity = {"address": node.address, "role": "prefill", "state": "ready", "reason": None}
    assert await rig.mesh_entry(node) == identity | shown | counters


async def test_headers_name_the_route_and_its_prediction(rig):
    prefill = await rig.add("prefill", backlog_seconds=2)
    decode = await rig.add("decode", backlog_seconds=0.5, streaming=1)
    await rig.start()
    long, short = await rig.complete([5] * 50, stream=True), await rig.complete([5] * 3)
    for reply, call, route in [
        (long, decode.calls[0], (prefill.address, decode.address, "3020")),
        (short, decode.calls[1], ("local", decode.address, "530")),
    ]:
        names = ("prefill", "decode", "predicted-ttft-ms")
        assert tuple(reply.headers[f"x-kvrelay-{name}"] for name in names) == route
        assert reply.headers["x-request-id"] == call.request.request_id
    assert decode.calls[0].request.prefill.address == prefill.address
    assert decode.calls[0].request.prefill.expected == prefill.status.identity
    assert not decode.calls[1].request.HasField("prefill")


async def test_a_burst_spreads_by_speed_and_nothing_is_counted_twice(rig):
    fast = await rig.add("decode", cost={"per_token_seconds": 0.125})
    slow = await rig.add("decode", cost={"per_token_seconds": 0.375})
    fast.scripts, slow.scripts = [hangs()] * 8, [hangs()] * 8
    await rig.start()
    burst = asyncio.gather(*(rig.complete([5] * 8) for _ in range(8)))
    await until(lambda: len(fast.calls + slow.calls) == 8)
    assert (len(fast.calls), len(slow.calls)) == (6, 2)
    await rig.sees(fast, backlog_seconds=6)

    fast.status.request_ids.extend(call.request.request_id for call in fast.calls[:4])
    fast.status.backlog_seconds = 3.5
    await rig.sees(fast, backlog_seconds=3.5 + 2)
    burst.cancel()
    with pytest.raises(asyncio.CancelledError):
        await burst
