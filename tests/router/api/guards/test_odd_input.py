"""Numbers and sizes that are odd: none may give a 5xx, or hold the router up."""

import grpc
import pytest

import kvrelay
from kvrelay.v1.inference_pb2 import ChatMessage
from router.answers import generation
from router.api.http.text_routes import BODIES
from router.model.chat.template import ChatTemplate
from tests.router.conftest import EOS, HELLO, refusal, text_of


async def test_a_number_that_json_lacks_is_sent_as_null(rig, node):
    written = '<tool_call>\n{"name": "f", "arguments": {"x": 1e999}}\n</tool_call>'
    node.answer = [*rig.model.encode(written), EOS]
    tools = [{"type": "function", "name": "f", "input_schema": {}, "limit": float("nan")}]
    reply = await rig.post("/v1/messages", messages=HELLO, tools=tools)
    assert reply.json()["content"][0]["input"] == {"x": None}
    reply = await rig.post("/v1/responses", input="Hi", tools=tools)
    assert reply.json()["tools"][0]["limit"] is None
    assert "NaN" not in (await rig.post("/v1/responses", input="", tools=tools, stream=True)).text


async def test_a_count_may_be_written_with_a_point(rig, node):
    assert text_of(await rig.complete(max_tokens=2.0, top_k=40.0)) == " One,"
    assert node.calls[0].request.sampling.top_k == 40
    assert "max_tokens" in refusal(await rig.complete(max_tokens=2.5))


@pytest.mark.parametrize("body", [body for kinds in BODIES.values() for body in kinds])
def test_every_list_stops_at_its_first_wrong_item(body):
    def slow_lists(schema):
        if isinstance(schema, dict):
            if schema.get("type") == "function-plain":  # checked by hand, and its type only written
                return
            if schema.get("type") == "list" and not schema.get("fail_fast"):
                yield schema
            # The input's own schema is only for the OpenAPI description.
            schema = [part for name, part in schema.items() if name != "json_schema_input_schema"]
        for part in schema if isinstance(schema, list) else ():
            yield from slow_lists(part)

    assert list(slow_lists(body.__pydantic_core_schema__)) == []


async def test_only_a_stream_may_have_logprobs_without_limit(rig, node, monkeypatch):
    monkeypatch.setattr(generation, "MAX_WHOLE_LOGPROBS", 2 * 4 * 6)
    fields = {"max_tokens": 4, "logprobs": 5}
    assert (await rig.complete(n=2, **fields)).status_code == 200
    assert "Stream it" in refusal(await rig.complete(n=3, **fields))
    assert text_of(await rig.complete(n=3, stream=True, **fields))


async def test_a_grpc_refusal_arrives_whatever_the_size(rig):
    rig.change_model(template=ChatTemplate("{{ raise_exception(messages[0].content) }}", {}))
    await rig.add("decode")
    await rig.start()
    async with kvrelay.AsyncClient(rig.endpoints.grpc_address) as client:
        for messages, cause in [
            ([ChatMessage(role="user", content="🦩" * 9000)], "cannot render"),
            ([ChatMessage()] * 10_001, "at most 10000"),
            ([ChatMessage(tool_calls=[{}] * 100_001)], "100000 tool calls"),
        ]:
            with pytest.raises(kvrelay.KvrelayError, match=cause) as caught:
                await client.chat(messages)
            assert caught.value.code == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize(
    "broken", ["router.model.preparation.validate", "router.answers.output.OutputProcessor.push"]
)
async def test_an_unforeseen_error_has_each_fronts_shape_and_not_its_text(
    rig, node, monkeypatch, caplog, broken
):
    def fail(*_):
        raise KeyError("a secret")

    monkeypatch.setattr(broken, fail)
    reply = await rig.complete()
    assert refusal(reply, 500) == "Internal error. See the log."
    async with kvrelay.AsyncClient(rig.endpoints.grpc_address) as client:
        with pytest.raises(kvrelay.KvrelayError) as caught:
            await client.generate("Hi")
    assert str(caught.value) == "INTERNAL: Internal error. See the log."
    logged = [record.args["request_id"] for record in caplog.records if record.exc_info]
    assert logged == [reply.headers["x-request-id"], caught.value.request_id]
