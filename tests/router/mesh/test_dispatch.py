import asyncio
import json

import grpc
import openai
import pytest

from kvrelay.v1.decode_pb2 import DecodeResponse, Interruption, Tokens
from router.mesh.dispatch.failures import MAX_NODE_FAILURES, MAX_SOURCE_FAILURES
from tests.router.conftest import ANSWER, HELLO, events, refusal, text_of
from tests.support.scripted import hangs, interrupts, until


async def ends_early(call):
    await call.emit(1)


async def skips_a_token(call):
    await call.context.write(DecodeResponse(tokens=Tokens(index=50, token_ids=[5])))


async def crashes(call):
    await call.context.abort(grpc.StatusCode.INTERNAL, "out of cheese")


async def test_preemption_costs_no_retry_and_leaves_no_seam(rig, node):
    preempted = Interruption.CAUSE_PREEMPTED
    node.scripts = [interrupts(preempted)] * MAX_NODE_FAILURES
    node.scripts += [interrupts(preempted, after=1)] * (len(rig.answer) - 1)
    assert text_of(await rig.complete(stream=True)) == ANSWER
    requests = [call.request for call in node.calls]
    assert requests[-1].emitted_token_ids == rig.answer[:-1]
    assert requests[-1].prompt_token_ids == requests[0].prompt_token_ids
    assert len({request.sampling.seed for request in requests}) == 1
    ages = [request.age_seconds for request in requests]
    assert ages == sorted(set(ages))


async def test_draining_costs_no_retry_and_moves_the_stream(rig):
    nodes = [await rig.add("decode", backlog_seconds=i) for i in range(MAX_NODE_FAILURES + 1)]
    for node in nodes[:-1]:
        node.scripts = [interrupts(Interruption.CAUSE_DRAINING)]
    await rig.start()
    reply = await rig.complete()
    assert (text_of(reply), reply.headers["x-kvrelay-decode"]) == (ANSWER, nodes[-1].address)
    assert [len(node.calls) for node in nodes] == [1] * len(nodes)


async def test_new_tokens_restore_the_retry_budget(rig, node):
    node.scripts = [crashes, skips_a_token, ends_early, crashes, ends_early, ends_early]
    assert text_of(await rig.complete()) == ANSWER
    assert node.scripts == []


async def test_retries_are_bounded_and_an_early_failure_has_its_status(rig, node):
    node.scripts = [crashes] * 10
    assert "out of cheese" in refusal(await rig.complete(stream=True), 503)
    assert len(node.calls) == MAX_NODE_FAILURES


async def test_a_failed_node_is_passed_over_though_it_looks_best(rig):
    failing, healthy = await rig.add("decode"), await rig.add("decode", backlog_seconds=9)
    failing.scripts = [crashes] * 10
    await rig.start()
    assert text_of(await rig.complete()) == ANSWER
    assert (len(failing.calls), len(healthy.calls)) == (1, 1)


@pytest.mark.parametrize("prefill_nodes", [1, MAX_SOURCE_FAILURES + 2])
async def test_failed_prefills_fall_back_to_local(rig, prefill_nodes):
    for _ in range(prefill_nodes):
        await rig.add("prefill")
    decode = await rig.add("decode")

    async def cut_off(call):
        if call.request.HasField("prefill"):
            await call.interrupt(Interruption.CAUSE_PREFILL_UNREACHABLE)
        else:
            await call.finish()

    decode.scripts = [cut_off] * 10
    await rig.start(disaggregate="always")
    reply = await rig.complete()
    assert (text_of(reply), reply.headers["x-kvrelay-prefill"]) == (ANSWER, "local")
    tried = [call.request.prefill.address for call in decode.calls]
    assert len(tried) == len(set(tried)) == min(prefill_nodes, MAX_SOURCE_FAILURES) + 1


async def stream_and_stop(rig, node):
    """Stops the node after its first token, and returns the text that the SDK saw."""
    node.scripts = [hangs(after=1)]
    stream = await rig.sdk.completions.create(model="smol", prompt="Hi", stream=True)
    first = await anext(stream)
    await node.stop()
    return first.choices[0].text + "".join([chunk.choices[0].text async for chunk in stream])


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word on /v1/completions
async def test_a_stream_outlives_its_node_but_only_on_the_same_weights(rig):
    first = await rig.add("decode")
    other = await rig.add("decode", weights="other", backlog_seconds=2)
    twin = await rig.add("decode", backlog_seconds=3)
    await other.stop()
    await rig.start(wait=False)
    await rig.sees(first, state="ready")
    await other.start()

    async def refused():
        return "weights digest is other" in (await rig.mesh_entry(other))["reason"]

    await until(refused)
    assert await stream_and_stop(rig, first) == ANSWER
    assert twin.calls[0].request.emitted_token_ids == rig.answer[:1]

    twin.set_backlog(0)
    await rig.sees(twin, backlog_seconds=0)
    with pytest.raises(openai.APIError, match="No decode node"):
        await stream_and_stop(rig, twin)
    assert other.calls == []


async def test_a_failure_in_mid_stream_never_looks_like_an_end(rig, node):
    node.scripts = [ends_early] + [crashes] * 10
    chunk, last = events(await rig.complete(stream=True))
    assert chunk["choices"][0]["finish_reason"] is None
    assert last["error"]["type"] == "server_error"


async def test_an_open_ended_answer_moves_on_when_it_outgrows_a_node(rig):
    small = await rig.add("decode", max_model_len=40)
    large = await rig.add("decode", max_model_len=50, backlog_seconds=9)
    await rig.start()
    reply = (await rig.chat(ignore_eos=True)).json()
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (50, "length")
    [_], [resumed] = small.calls, large.calls
    assert len(resumed.request.prompt_token_ids) + len(resumed.request.emitted_token_ids) == 40


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("tokens", [0, 2])
async def test_a_disconnect_cancels_the_call_and_drops_the_bookings(rig, stream, tokens):
    prefill, decode = await rig.add("prefill"), await rig.add("decode")
    decode.scripts = [hangs(after=tokens)]
    await rig.start(disaggregate="always")
    client = asyncio.create_task(rig.chat(stream=stream))
    await until(lambda: decode.calls)
    if tokens:
        await rig.sees(prefill, backlog_seconds=0)
    else:
        assert (await rig.mesh_entry(prefill))["backlog_seconds"] > 0
    client.cancel()
    await until(lambda: decode.calls[0].cancelled)
    await rig.sees(prefill, backlog_seconds=0)
    assert len(decode.calls) == 1


async def test_a_client_that_leaves_at_once_holds_nothing(rig, node, caplog):
    node.scripts = [hangs()]
    body = json.dumps({"messages": HELLO}).encode()
    head = b"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n"
    for sent in (body[:5], body):
        _, writer = await asyncio.open_connection("127.0.0.1", rig.http.base_url.port)
        writer.write(head % len(body) + sent)
        writer.close()
    await asyncio.sleep(0.2)  # nothing marks the moment when both have been handled
    await rig.sees(node, backlog_seconds=0)
    await until(lambda: all(call.cancelled for call in node.calls))
    assert caplog.text == ""
