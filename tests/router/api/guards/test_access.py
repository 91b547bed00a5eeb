"""API keys, TLS and CORS on the public ports."""

import ssl
from pathlib import Path

import grpc
import httpx
import openai
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from kvrelay.internal.errors import SetupError
from kvrelay.internal.net.rpc import open_channel
from kvrelay.v1.inference_pb2 import GenerateRequest
from kvrelay.v1.inference_pb2_grpc import InferenceStub
from router.errors import InvalidRequest
from router.model.chat.template import ChatTemplate
from router.settings import RouterSettings
from tests.router.conftest import ANSWER, HELLO, refusal, text_of
from tests.support.certificates import self_issued

WRONG = [{}, {"authorization": "Bearer "}, {"authorization": "Bearer on"}, {"x-api-key": "one,two"}]
RIGHT = [{"authorization": "Bearer one"}, {"authorization": "bearer two"}, {"x-api-key": "two"}]


@pytest.fixture
async def guarded(rig):
    node = await rig.add("decode")
    await rig.start(api_key=("one", "two"))
    del rig.http.headers["authorization"]
    return node


async def test_http_needs_a_key_for_everything_but_health(rig, guarded):
    for headers in [WRONG[0], *WRONG[2:], {"authorization": "Bearer é".encode()}]:
        for path in ("/v1/models", "/mesh", "/nowhere", "/health/../mesh", "/health/"):
            assert "API key" in refusal(await rig.http.get(path, headers=headers), 401)
        reply = await rig.http.post("/v1/completions", json={"prompt": "Hi"}, headers=headers)
        assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")
    with pytest.raises(openai.AuthenticationError):
        await rig.sdk.chat.completions.create(model="smol", messages=HELLO)
    assert guarded.calls == []
    assert [(await rig.http.get(path)).status_code for path in ("/health", "/live")] == [200] * 2
    for headers in RIGHT:
        reply = await rig.http.post("/v1/completions", json={"prompt": "Hi"}, headers=headers)
        assert text_of(reply) == ANSWER


async def test_the_open_routes_are_those_that_the_docs_name(rig, guarded):
    paths = (await rig.http.get("/openapi.json")).json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path]]
    routes += [("get", "/"), ("get", "/docs"), ("get", "/openapi.json")]
    found = {p for method, p in routes if (await rig.http.request(method, p)).status_code != 401}
    assert found == {"/", "/health", "/live", "/metrics", "/docs", "/openapi.json"}


async def test_grpc_needs_a_key_for_everything_but_health(rig, guarded):
    async with open_channel(rig.endpoints.grpc_address) as channel:
        for headers in (*WRONG, *RIGHT):
            metadata = list(headers.items())
            call = InferenceStub(channel).Generate(GenerateRequest(text="Hi"), metadata=metadata)
            # If a write comes after the refusal, grpcio reports INTERNAL in its place.
            queries = [reflection_pb2.ServerReflectionRequest(list_services="")]
            listing = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
                queries if headers in RIGHT else None, metadata=metadata
            )
            for each in (call, listing):
                if headers in RIGHT:
                    assert [response async for response in each]
                else:
                    assert await each.code() == grpc.StatusCode.UNAUTHENTICATED
        health = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert (health.status, len(guarded.calls)) == (health.SERVING, len(RIGHT))


async def test_tls_covers_both_ports(rig, tmp_path):
    certificate, key, authority = self_issued("127.0.0.1", tmp_path)
    await rig.add("decode")
    await rig.start(ssl_certfile=certificate, ssl_keyfile=key)
    url, address = rig.endpoints.url, rig.endpoints.grpc_address
    trust = ssl.create_default_context(cafile=authority)
    async with httpx.AsyncClient(verify=trust, trust_env=False) as client:
        assert text_of(await client.post(f"{url}/v1/completions", json={"prompt": "Hi"})) == ANSWER
        with pytest.raises(httpx.TransportError):
            await client.get(f"{url.replace('https', 'http')}/live")
    credentials = grpc.ssl_channel_credentials(Path(authority).read_bytes())  # noqa: ASYNC240
    async with (
        grpc.aio.secure_channel(address, credentials, [("grpc.enable_http_proxy", 0)]) as secure,
        open_channel(address) as plain,
    ):
        request = GenerateRequest(text="Hi")
        assert "".join([r.text async for r in InferenceStub(secure).Generate(request)]) == ANSWER
        assert await InferenceStub(plain).Generate(request).code() == grpc.StatusCode.UNAVAILABLE


def test_bad_tls_files_are_named(tmp_path):
    certificate, key, _ = self_issued("a", tmp_path / "a")
    _, other_key, _ = self_issued("b", tmp_path / "b")
    for files, cause in [
        ((certificate, None), "both"),
        (("", ""), "both"),
        ((certificate, f"{key}.missing"), "Cannot read"),
        ((key, certificate), "not a PEM certificate"),
        ((certificate, other_key), "and its key"),
    ]:
        with pytest.raises(SetupError, match=cause):
            RouterSettings(model="", ssl_certfile=files[0], ssl_keyfile=files[1]).public_tls()


@pytest.mark.parametrize("origins", [(), ("https://a.test",)])
async def test_cors_is_off_unless_asked_for(rig, origins):
    await rig.add("decode")
    await rig.start(allowed_origins=origins, api_key=("one",))
    for origin in ("https://a.test", "https://b.test"):
        asks = {"origin": origin, "access-control-request-method": "POST", "authorization": ""}
        for reply in (
            await rig.http.options("/v1/completions", headers=asks),
            await rig.http.get("/v1/models", headers={"origin": origin}),
        ):
            allowed = reply.headers.get("access-control-allow-origin")
            assert allowed == (origin if origin in origins else None)


async def test_a_client_names_no_peer_template_or_url(rig, node):
    image = {"type": "image_url", "image_url": {"url": rig.endpoints.url}}
    for fields in (
        {"chat_template": "{{ 1 }}"},
        {"kv_transfer_params": {"remote_host": node.address}},
        {"messages": [{"role": "user", "content": [image]}]},
    ):
        assert "supported" in refusal(await rig.chat(**fields))
    await rig.chat(prefill={"address": node.address})
    assert [call.request.HasField("prefill") for call in node.calls] == [False]


@pytest.mark.parametrize(
    "source", ["{{ messages.__class__.__mro__ }}", "{{ messages.clear() }}", "{% include 'a' %}"]
)
def test_a_template_runs_in_a_sandbox(source):
    with pytest.raises(InvalidRequest):
        ChatTemplate(source, {}).render({"messages": HELLO, "tools": None})
