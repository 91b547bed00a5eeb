"""What the router turns away, and what it tells the nodes about the rest."""

import grpc
import openai
import pytest

from kvrelay.internal.net.rpc import open_channel
from kvrelay.v1.decode_pb2 import Interruption
from kvrelay.v1.inference_pb2 import GenerateRequest
from kvrelay.v1.inference_pb2_grpc import InferenceStub
from tests.router.api.test_grpc import generate
from tests.router.conftest import ANSWER, HELLO, refusal, text_of
from tests.support.scripted import interrupts


async def test_a_request_that_would_miss_the_slo_is_refused_before_any_node_hears_of_it(rig):
    node = await rig.add("decode", backlog_seconds=14.5)
    await rig.start(ttft_slo=10)
    with pytest.raises(openai.RateLimitError, match="limit is 10 s") as caught:
        await rig.sdk.chat.completions.create(model="smol", messages=HELLO, stream=True)
    assert caught.value.response.headers["retry-after"] in ("5", "6")
    async with open_channel(rig.endpoints.grpc_address) as channel:
        call = generate(channel, text="Hi")
        assert await call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert (await call.trailing_metadata())["retry-after"] in ("5", "6")
    assert node.calls == []
    await rig.sees(node, backlog_seconds=14.5)
    assert text_of(await rig.complete(priority=-200)) == ANSWER  # it goes ahead of the backlog


async def test_a_full_node_is_passed_over_and_a_full_mesh_is_a_429(rig):
    first, second = await rig.add("decode"), await rig.add("decode", backlog_seconds=5)
    full = interrupts(Interruption.CAUSE_FULL)
    first.scripts, second.scripts = [full] * 2, [full]
    await rig.start()
    assert "full" in refusal(reply := await rig.complete(), 429)
    assert reply.headers["retry-after"] == "1"
    assert (await rig.complete()).headers["x-kvrelay-decode"] == second.address


async def test_priority_and_the_stall_limit_reach_the_node_but_the_key_does_not(rig):
    node = await rig.add("decode")
    await rig.start(max_stall_ms=40)
    async with open_channel(rig.endpoints.grpc_address) as channel:
        options = {"priority": -3, "cache_salt": "pepper"}
        call = InferenceStub(channel).Generate(
            GenerateRequest(text="Hi", options=options), metadata=[("authorization", "Bearer none")]
        )
        assert [response async for response in call]
    await rig.sdk.chat.completions.create(model="smol", messages=HELLO, extra_body=options)
    over_grpc, over_http = (call.request for call in node.calls)
    assert over_grpc.cache_salt == over_http.cache_salt
    assert over_grpc.tenant == over_http.tenant != b""
    await rig.complete()
    assert node.calls[-1].request.tenant != over_http.tenant
    assert b"none" not in over_http.SerializeToString()
    assert (over_grpc.priority, over_http.priority, over_http.max_stall_seconds) == (-3, -3, 0.04)


@pytest.mark.parametrize("fields", [{"priority": 2**31}, {"priority": "high"}, {"cache_salt": 5}])
async def test_a_bad_priority_or_salt_is_named(rig, node, fields):
    assert next(iter(fields)) in refusal(await rig.complete(**fields))


async def test_a_resumed_stream_reports_its_first_attempts_cache_hit(rig, node):
    async def preempted(call):
        await interrupts(Interruption.CAUSE_PREEMPTED, after=1)(call)
        node.cached_tokens = 64

    node.cached_tokens, node.scripts = 32, [preempted]
    usage = (await rig.complete([5] * 70)).json()["usage"]
    assert usage["prompt_tokens_details"] == {"cached_tokens": 32}


async def test_a_retry_does_not_report_its_own_work_as_a_cache_hit(rig, node):
    node.cached_tokens, node.scripts = 64, [interrupts(Interruption.CAUSE_PREEMPTED)]
    usage = (await rig.complete([5] * 70)).json()["usage"]
    assert usage["prompt_tokens_details"] == {"cached_tokens": 0}
