import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from kvrelay.internal.net.rpc import open_channel
from kvrelay.v1.common_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from kvrelay.v1.inference_pb2 import GenerateRequest
from kvrelay.v1.inference_pb2_grpc import InferenceStub
from tests.router.conftest import ANSWER
from tests.support.scripted import hangs, until


@pytest.fixture
async def channel(rig, node):
    async with open_channel(rig.endpoints.grpc_address) as channel:
        yield channel


def generate(channel, **fields):
    return InferenceStub(channel).Generate(GenerateRequest(**fields))


async def failure(call):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        _ = [response async for response in call]
    return caught.value.code(), caught.value.details()


async def test_generate_streams_text_tokens_and_usage(rig, node, channel):
    call = generate(channel, text="Hi there", options={"top_logprobs": 0, "temperature": 0})
    responses = [response async for response in call]
    assert "".join(response.text for response in responses) == ANSWER
    assert [response.token_ids[0] for response in responses] == rig.answer
    assert [response.logprobs[0].chosen.token_id for response in responses] == rig.answer
    last = responses[-1]
    assert last.finish_reason == FINISH_REASON_STOP
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (2, len(rig.answer))
    assert (await call.initial_metadata())["x-kvrelay-decode"] == node.address
    assert node.calls[0].request.sampling.temperature == 0

    call = generate(channel, tokens={"ids": [5]}, options={"max_tokens": 3, "stop": ["two!"]})
    responses = [response async for response in call]
    assert "".join(response.text for response in responses) == " One, two"
    assert responses[-1].finish_reason == FINISH_REASON_LENGTH


async def test_errors_have_their_status(rig, node, channel):
    invalid = grpc.StatusCode.INVALID_ARGUMENT
    for fields, code, cause in [
        ({}, invalid, "empty"),
        ({"text": "Hi", "options": {"top_p": float("nan")}}, invalid, "top_p"),
        ({"text": "Hi", "options": {"max_tokens": 0}}, invalid, "max_tokens"),
        ({"text": "Hi", "options": {"max_tokens": 1000}}, invalid, "maximum context length"),
        ({"text": "Hi", "model": "other"}, grpc.StatusCode.NOT_FOUND, "smol"),
    ]:
        found, details = await failure(generate(channel, **fields))
        assert found == code and cause in details

    node.scripts = [hangs(after=1)]
    call = generate(channel, text="Hi")
    await call.initial_metadata()
    await node.stop()
    assert (await failure(call))[0] == grpc.StatusCode.UNAVAILABLE


@pytest.mark.parametrize("tokens", [0, 2])
async def test_cancelling_frees_the_node(rig, node, channel, tokens):
    node.scripts = [hangs(after=tokens)]
    call = generate(channel, text="Hi")
    await until(lambda: node.calls)
    for _ in range(tokens):
        await call.read()
    call.cancel()
    await until(lambda: node.calls[0].cancelled)
    await rig.sees(node, backlog_seconds=0)


async def test_health_follows_the_mesh_and_reflection_lists_the_service(node, channel):
    name = "kvrelay.v1.Inference"
    question = reflection_pb2.ServerReflectionRequest(list_services="")
    reflection = reflection_pb2_grpc.ServerReflectionStub(channel)
    [listing] = [reply async for reply in reflection.ServerReflectionInfo(iter([question]))]
    assert name in [service.name for service in listing.list_services_response.service]

    health = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(service=name))
    assert (await health.read()).status == health_pb2.HealthCheckResponse.SERVING
    await node.stop()
    assert (await health.read()).status == health_pb2.HealthCheckResponse.NOT_SERVING
