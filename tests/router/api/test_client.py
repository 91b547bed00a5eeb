"""The Python clients, and through them the whole gRPC service."""

import asyncio
import json

import grpc
import pytest

import kvrelay
from kvrelay.v1.inference_pb2 import GenerationOptions
from tests.router.api.test_sdks import ARGUMENTS, CALLS, WEATHER, last_prompt
from tests.router.conftest import ANSWER, EOS, HELLO
from tests.support.certificates import self_issued
from tests.support.scripted import hangs, until


class Threaded:
    """The blocking client behind the other's interface, so that one test serves both."""

    def __init__(self, *args, **options):
        self._client = kvrelay.Client(*args, **options)

    def __getattr__(self, name):
        method = getattr(self._client, name)

        async def stream(*args, **options):
            responses = method(*args, **options)
            try:
                while response := await asyncio.to_thread(next, responses, None):
                    yield response
            finally:
                responses.close()

        return stream if "stream" in name else lambda *a, **o: asyncio.to_thread(method, *a, **o)


@pytest.fixture(params=[kvrelay.AsyncClient, Threaded])
async def connect(request, rig):
    clients = []

    def connect(**options):
        clients.append(request.param(rig.endpoints.grpc_address, **options))
        return clients[-1]

    yield connect
    for client in clients:
        await client.close()


async def test_generating_whole_and_streamed(rig, node, connect):
    client = connect()
    completion = await client.generate("Hi there", n=2, stop=" three", top_k=5, logit_bias={7: 1})
    assert [(c.index, c.text, c.stop) for c in completion.choices] == [
        (index, ANSWER.partition(" three")[0], " three") for index in range(2)
    ]
    assert completion.usage.prompt_tokens == 2
    sampling = node.calls[0].request.sampling
    assert (sampling.top_k, dict(sampling.logit_bias)) == (5, {7: 1})

    pieces = [piece async for piece in client.generate_stream([5, 6], echo=True, choice=["a", "b"])]
    assert "".join(piece.text for piece in pieces) == ANSWER
    assert pieces[0].prompt_token_ids == [5, 6]
    assert rig.follows(node.calls[-1].request.grammar, "b")


async def test_a_tool_round_trip_renders_as_it_does_over_http(rig, node, connect):
    client, tools = connect(), [{"type": "function", "function": WEATHER}]
    node.answer = [*rig.model.encode(CALLS), EOS]
    [answer] = (await client.chat(HELLO, tools=tools, tool_choice="required")).choices
    assert [json.loads(call.arguments) for call in answer.tool_calls] == ARGUMENTS
    assert rig.follows(node.calls[0].request.grammar, CALLS)

    result = {"role": "tool", "tool_call_id": answer.tool_calls[0].id, "content": "Snow"}
    pieces = [piece async for piece in client.chat_stream([*HELLO, answer, result], tools=tools)]
    streamed = "".join(call.arguments for piece in pieces for call in piece.tool_calls)
    assert streamed == "".join(call.arguments for call in answer.tool_calls)
    over_grpc = last_prompt(rig, node)

    message = (await rig.chat(tools=tools)).json()["choices"][0]["message"]
    await rig.chat([*HELLO, message, result], tools=tools)
    assert last_prompt(rig, node) == over_grpc
    token_ids = await client.tokenize([*HELLO, message, result], tools=tools)
    assert await client.detokenize(token_ids) == over_grpc


async def test_a_deadline_or_a_closed_stream_frees_the_node(node, connect):
    client = connect()
    node.scripts = [hangs(after=1), hangs()]
    stream = client.chat_stream(HELLO)
    await anext(stream)
    await stream.aclose()
    with pytest.raises(kvrelay.KvrelayError) as caught:
        await client.chat(HELLO, timeout=2)
    assert caught.value.code == grpc.StatusCode.DEADLINE_EXCEEDED
    await until(lambda: [call.cancelled for call in node.calls] == [True, True])


async def test_keys_tls_and_limits_are_those_of_http(rig, connect, tmp_path):
    async def failure(call):
        with pytest.raises(kvrelay.KvrelayError) as caught:
            await call
        return caught.value

    await rig.add("decode")
    certificate, key, authority = self_issued("127.0.0.1", tmp_path)
    files = {"ssl_certfile": certificate, "ssl_keyfile": key}
    await rig.start(api_key=("key",), ttft_slo=1, max_body_bytes=5000, **files)
    client, codes = connect(api_key="key", tls=authority), grpc.StatusCode
    [model] = await client.models()
    assert (model.id, model.max_model_len) == ("smol", 1000)

    assert (await failure(connect(tls=authority).models())).code == codes.UNAUTHENTICATED
    assert (await failure(client.tokenize("Hi", model="other"))).code == codes.NOT_FOUND
    assert (await failure(client.tokenize("a" * 6000))).code == codes.RESOURCE_EXHAUSTED
    busy = await failure(client.generate([5] * 900))
    assert busy.code == codes.RESOURCE_EXHAUSTED and busy.retry_after > 1 and busy.request_id
    for call, cause in [
        (client.generate("Hi", n=500), "n:"),
        (client.generate("Hi", regex="("), "does not compile"),
        (client.chat([{"role": "wizard"}]), "messages.0.role"),
        (client.chat(HELLO, tools=[{"name": "f", "parameters": "{"}]), "not valid JSON"),
        (client.chat(HELLO, tools=[WEATHER], tool_choice={"name": "absent"}), "tool_choice"),
        (client.detokenize([10**6]), "outside the vocabulary"),
    ]:
        error = await failure(call)
        assert error.code == codes.INVALID_ARGUMENT and cause in error.message


def test_the_options_are_the_protos_and_a_wrong_one_is_named():
    fields = {field.name for field in GenerationOptions.DESCRIPTOR.fields}
    assert kvrelay.Options.__optional_keys__ == fields | {"model"}
    with kvrelay.Client("127.0.0.1:1") as client:  # it never connects
        with pytest.raises(TypeError, match="max_token"):
            client.generate("Hi", max_token=1)
        with pytest.raises(TypeError, match="only one"):
            client.generate("Hi", regex="a", choice=["b"])


@pytest.mark.parametrize("kind", [kvrelay.AsyncClient, Threaded])
async def test_a_url_or_the_http_port_is_told_which_port_to_use(rig, node, kind):
    with pytest.raises(ValueError, match=r"is a URL.*--grpc-port"):
        kind(rig.endpoints.url)
    client = kind(rig.endpoints.url.removeprefix("http://"))
    with pytest.raises(kvrelay.KvrelayError, match=r"No gRPC server answers there.*--grpc-port"):
        await client.models()
    await client.close()
