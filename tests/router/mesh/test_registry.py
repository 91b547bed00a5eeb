import asyncio

import pytest

from kvrelay.v1.node_pb2 import NODE_ROLE_PREFILL, NODE_STATE_DRAINING
from router.mesh.nodes.node import Node
from tests.router.conftest import ANSWER, refusal, text_of
from tests.support.scripted import hangs, until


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
        "release": "0.1.0",
        "device": "cpu",
        "kernels": "avx2",
        "cpus": "0-3",
        "running": 1,
        "waiting": 2,
        "kv_tokens_held": 3,
        "kv_tokens_cached": 4,
        "kv_tokens_total": 5,
        "backlog_seconds": 6.5,
        "max_model_len": 7,
        "cost": {"fixed_seconds": 1, "per_token_seconds": 2, "per_token_squared_seconds": 3},
    }
    counters = {
        "computed_tokens": 8,
        "kv_bytes": 9,
        "preemptions": 10,
        "exposed_transfer_seconds": 11,
        "busy_seconds": 12,
        "prompt_seconds": 13,
        "waited_seconds": 14,
        "memory_hit_tokens": 15,
        "disk_hit_tokens": 16,
        "peer_hit_tokens": 17,
    }
    links = {"link_token_seconds": {"a:1": 0.5}, "failed_links": {"b:1": "cut"}}
    running = {"request_id": "r", "begin": 1, "end": 9, "share": 0.5, "remaining_seconds": 2}
    passes = [running | {"state": "STATE_PAUSED"}]
    node = await rig.add(
        "prefill", counters=counters, prefill=links, chains=True, passes=passes, **shown
    )
    await rig.start()
    identity = {"address": node.address, "role": "prefill", "state": "ready", "reason": None}
    rest = {
        "model": "smol",
        "chains": True,
        "passes": [running | {"state": "paused"}],
        "store": None,
        "snapshots": None,
        "adapters": [],
        "takes_pictures": False,
        "picture_refusal": None,
        "encoded_pictures": 0,
        "recent": None,
        "routes": [],
    }
    assert await rig.mesh_entry(node) == identity | shown | counters | links | rest


async def test_headers_name_the_route_and_its_prediction(rig):
    prefill = await rig.add("prefill", backlog_seconds=20, advertised_address="prefill.example:1")
    decode = await rig.add("decode", cost={"per_token_seconds": 0.5})
    await rig.start()
    long, short = await rig.complete([5] * 500, stream=True), await rig.complete([5] * 3)
    for reply, call, source, seconds in [
        (long, decode.calls[0], prefill.address, 20 + 5 + 0.5),
        (short, decode.calls[1], "local", 1.5),
    ]:
        assert reply.headers["x-kvrelay-prefill"] == source
        assert reply.headers["x-kvrelay-decode"] == decode.address
        predicted = int(reply.headers["x-kvrelay-predicted-ttft-ms"]) / 1000
        assert predicted == pytest.approx(seconds, abs=0.4)
        assert reply.headers["x-request-id"] == call.request.request_id
    assert decode.calls[0].request.prefill.address == "prefill.example:1"
    assert decode.calls[0].request.prefill.expected == prefill.status.identity
    assert not decode.calls[1].request.HasField("prefill")


async def test_a_burst_spreads_by_speed_and_nothing_is_counted_twice(rig):
    fast = await rig.add("prefill", cost={"per_token_seconds": 1})
    slow = await rig.add("prefill", cost={"per_token_seconds": 3})
    decode = await rig.add("decode")
    decode.scripts = [hangs()] * 8
    await rig.start(disaggregate="always")
    burst = asyncio.gather(*(rig.complete([5] * 9) for _ in range(8)))
    await until(lambda: len(decode.calls) == 8)
    await rig.sees(fast, backlog_seconds=6 * 8)
    await rig.sees(slow, backlog_seconds=2 * 24)

    sent = [c.request.request_id for c in decode.calls if c.request.prefill.address == fast.address]
    fast.status.request_ids.extend(sent[:4])
    fast.set_backlog(30)
    await rig.sees(fast, backlog_seconds=30 + 2 * 8)
    burst.cancel()
    with pytest.raises(asyncio.CancelledError):
        await burst


@pytest.mark.parametrize(("advertised", "is_chained"), [("localhost:1", True), ("far:1", False)])
async def test_a_node_on_another_host_is_never_told_to_call_loopback(
    rig, monkeypatch, advertised, is_chained
):
    timed = []

    async def time_link_from(receiver, sender):
        timed.append(sender)

    monkeypatch.setattr(Node, "time_link_from", time_link_from)
    status = {"chains": True, "cost": {"per_token_seconds": 1}}
    near = await rig.add("prefill", **status)
    await rig.add("prefill", advertised_address=advertised, **status)
    decode = await rig.add("decode", chains=True)
    await rig.start(disaggregate="always")
    await until(lambda: advertised in timed)
    await asyncio.sleep(0.5)  # in which the link the other way has its turn
    assert (near.address in timed) == is_chained
    await rig.complete([5] * 200)
    assert bool(decode.calls[0].request.prefill.chain) == is_chained
