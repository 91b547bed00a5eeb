"""What a router does about nodes that hang, go and return."""

import asyncio
import time

import openai
import pytest

from kvrelay.v1.decode_pb2 import DecodeResponse, Interruption
from kvrelay.v1.node_pb2 import NODE_STATE_READY, NODE_STATE_STUCK
from router.mesh.dispatch.failures import MAX_NODE_FAILURES, MAX_NODE_FAILURES_IN_ALL
from router.mesh.nodes import node as node_module
from tests.router.conftest import ANSWER, HELLO, events, refusal, text_of
from tests.router.mesh.test_dispatch import crashes, ends_early
from tests.support.scripted import hangs, interrupts, until


def get_stuck(node):
    node.status.state = NODE_STATE_STUCK


def fall_silent(node):
    node.silent = True


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize(("harm", "reason"), [(get_stuck, "stuck"), (fall_silent, "silent")])
async def test_a_request_leaves_a_node_that_hangs(rig, monkeypatch, role, harm, reason):
    monkeypatch.setattr(node_module, "SILENCE_SECONDS", 1)
    nodes = {"prefill": await rig.add("prefill"), "decode": await rig.add("decode")}
    await rig.add("decode", backlog_seconds=50, decode={"step_seconds": 9, "streaming": 1})
    nodes["decode"].scripts = [hangs()]
    await rig.start(disaggregate="always")
    reply = asyncio.create_task(rig.complete())
    await until(lambda: nodes["decode"].calls)
    harm(nodes[role])
    assert text_of(await reply) == ANSWER
    assert (await rig.mesh_entry(nodes[role]))["reason"].startswith(reason)
    await until(lambda: nodes["decode"].calls[0].cancelled)


async def test_a_router_that_was_held_up_does_not_blame_its_nodes(rig, monkeypatch, caplog):
    monkeypatch.setattr(node_module, "SILENCE_SECONDS", 2)
    await rig.add("decode")
    await rig.start()
    time.sleep(2.5)  # noqa: ASYNC251
    await asyncio.sleep(0.1)
    assert "silent" not in caplog.text


async def test_a_status_that_cannot_be_used_takes_its_node_down(rig, node, monkeypatch):
    monkeypatch.setattr(node_module.Ledger, "update", None)
    await rig.sees(node, state="down")


async def test_a_request_that_was_moved_waits_for_a_full_queue(rig):
    draining = await rig.add("decode")
    full = await rig.add("decode", backlog_seconds=50)
    draining.scripts = [interrupts(Interruption.CAUSE_DRAINING)]
    full.scripts = [interrupts(Interruption.CAUSE_FULL)] * 3
    await rig.start()
    assert text_of(await rig.complete()) == ANSWER
    assert (len(draining.calls), len(full.calls)) == (1, 4)


async def test_a_stream_waits_for_its_node_with_a_stop_string_half_seen(rig):
    async def two_relayed():
        return (await rig.scrape()).sum("vllm:generation_tokens_total") == 2

    node = await rig.add("decode")
    node.scripts = [hangs(after=2)]
    await rig.start(resume_timeout=60)
    usage = {"include_usage": True}
    reply = asyncio.create_task(rig.complete(stream=True, stop=", two", stream_options=usage))
    await until(two_relayed)
    await node.stop()
    await rig.sees(node, state="down")
    late = asyncio.create_task(rig.complete())
    refusal(await rig.http.get("/health"), 503)
    await node.start()
    assert (text_of(await reply), text_of(await late)) == (" One", ANSWER)
    assert events(await reply)[-2]["usage"]["completion_tokens"] == 3
    assert rig.answer[:2] in [call.request.emitted_token_ids for call in node.calls]


async def test_the_wait_for_a_node_has_an_end(rig):
    node = await rig.add("decode")
    node.scripts = [hangs(after=1), hangs()]
    await rig.start(resume_timeout=1)
    begun = asyncio.create_task(rig.complete(stream=True))
    await until(lambda: node.calls)
    waiting = asyncio.create_task(rig.complete(stream=True))
    await until(lambda: len(node.calls) == 2)
    await node.stop()
    assert "No decode node" in events(await begun)[-1]["error"]["message"]
    assert "No decode node" in refusal(await waiting, 503)


async def test_a_long_request_waits_for_the_only_node_that_holds_it(rig):
    await rig.add("decode", max_model_len=50)
    large = await rig.add("decode")
    await rig.start(resume_timeout=60)
    await large.stop()
    await rig.sees(large, state="down")
    reply = asyncio.create_task(rig.complete([5] * 100))
    assert text_of(await rig.complete()) == ANSWER
    await large.start()
    assert text_of(await reply) == ANSWER


async def test_a_poisonous_request_reaches_few_nodes_and_the_sdk_does_not_repeat_it(rig):
    nodes = [await rig.add("decode") for _ in range(MAX_NODE_FAILURES + 2)]
    for node in nodes:
        node.scripts = [crashes] * 9
    await rig.start()
    with pytest.raises(openai.InternalServerError, match="failed 3 times"):
        await rig.sdk.with_options(max_retries=2).chat.completions.create(model="", messages=HELLO)
    assert sum(len(node.calls) for node in nodes) == MAX_NODE_FAILURES


@pytest.mark.parametrize("recovers", [True, False])
async def test_a_hang_counts_against_a_request_unless_the_same_process_recovers(rig, recovers):
    node = await rig.add("decode")
    node.scripts = [hangs()] * MAX_NODE_FAILURES
    await rig.start(resume_timeout=60)
    reply = asyncio.create_task(rig.complete())
    for count in range(1, MAX_NODE_FAILURES + 1):
        await until(lambda count=count: len(node.calls) == count)
        get_stuck(node)
        await rig.sees(node, state="down")
        node.status.identity.boot_id += "" if recovers else "-again"
        node.status.state = NODE_STATE_READY
    assert (await reply).status_code == (200 if recovers else 503)


async def test_a_token_between_failures_does_not_buy_retries_for_ever(rig, node):
    node.scripts = [ends_early] * 50
    assert "error" in events(await rig.complete(stream=True, ignore_eos=True, max_tokens=99))[-1]
    assert len(node.calls) == MAX_NODE_FAILURES_IN_ALL


async def test_a_link_that_a_node_reports_is_named_and_avoided(rig, caplog):
    broken = await rig.add("prefill", advertised_address="inner:1")
    slow = await rig.add("prefill", backlog_seconds=9)
    decode = await rig.add("decode", decode={"failed_links": {"inner:1": "no route"}})
    await rig.start(disaggregate="always")
    assert (await rig.complete()).headers["x-kvrelay-prefill"] == slow.address
    assert f"from {decode.address} to prefill inner:1 fails: no route" in caplog.text
    await rig.sees(decode, failed_links={"inner:1": "no route"})
    assert (await rig.scrape()).by("address", "kvrelay_failed_links") == {decode.address: 1}
    decode.status.decode.failed_links.clear()
    decode.status.decode.failed_links["gone:1"] = "no route"  # a node that has left is no alarm
    await rig.sees(decode, failed_links={"gone:1": "no route"})
    assert (await rig.scrape()).sum("kvrelay_failed_links") == 0
    assert (await rig.complete()).headers["x-kvrelay-prefill"] == broken.address


async def test_a_later_release_of_the_same_major_version_is_served(rig):
    unknown_field = b"\xfa\x7f\x03new"

    async def newer(call):
        await call.context.write(DecodeResponse.FromString(unknown_field))
        await interrupts(Interruption.CAUSE_DRAINING + 90, after=1)(call)

    node = await rig.add("decode", release="7.3.0")
    node.status.MergeFromString(unknown_field)
    node.status.identity.fingerprint.MergeFromString(unknown_field)
    node.scripts = [newer]
    await rig.start()
    assert text_of(await rig.complete()) == ANSWER
    assert node.calls[0].request.expected == node.status.identity
    await rig.sees(node, release="7.3.0")


async def test_a_stream_waits_for_its_node_however_long_the_router_was_paused(rig):
    node = await rig.add("decode")
    node.scripts = [hangs()]
    await rig.start(resume_timeout=2.5)
    reply = asyncio.create_task(rig.complete())
    await until(lambda: node.calls)
    get_stuck(node)
    await rig.sees(node, state="down")
    time.sleep(2.6)  # noqa: ASYNC251
    await asyncio.sleep(0.3)
    node.status.state = NODE_STATE_READY
    assert text_of(await reply) == ANSWER
