"""One client's requests, however many, large or slow, leave room for the others."""

import asyncio
import gc
import gzip
import json
import zlib

import grpc
import pytest

from kvrelay.internal.net.rpc import open_channel
from kvrelay.v1.inference_pb2 import ChatRequest
from router.api.http import tokens
from router.api.http.base.format import encode, encode_long
from router.errors import InvalidRequest
from router.requests import admission
from router.requests.json_body import MAX_CONTAINERS
from tests.router.conftest import ANSWER, HEAD, events, refusal, text_of
from tests.support.scripted import hangs, until

OTHER = {"x-api-key": "other"}
BODY = json.dumps({"prompt": "Count for me:"}).encode()


def post(rig, content=BODY, path="/v1/completions", **headers):
    return rig.http.post(path, content=content, headers=headers)


async def test_an_offer_to_upgrade_is_passed_over(rig, node, send_raw):
    offer = HEAD + b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n"
    sized = offer + b"content-length: %d\r\n\r\n%s" % (len(BODY), BODY)
    chunked = offer + b"transfer-encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" % (len(BODY), BODY)
    reader = await send_raw(sized + chunked)
    for _ in range(2):
        assert b" 200 OK" in await reader.readuntil(b"\r\n\r\n")
        await reader.readuntil(b"three.")


async def test_a_compressed_body_is_read_within_the_limit(rig):
    await rig.add("decode")
    await rig.start(max_body_bytes=500_000)
    padded = BODY + b" " * 400_000
    for encoding, content in [
        ("gzip", gzip.compress(padded)),
        ("gzip", gzip.compress(BODY[:5]) + gzip.compress(BODY[5:])),
        ("deflate", zlib.compress(BODY)),
        ("UTF-8", BODY),
    ]:
        assert text_of(await post(rig, content, **{"content-encoding": encoding})) == ANSWER
    for encoding, content, status, cause in [
        ("gzip", gzip.compress(padded * 2), 413, "500000 bytes"),
        ("gzip", gzip.compress(BODY)[:-3], 400, "cut short"),
        ("gzip", BODY, 400, "not compressed"),
        ("zstd", BODY, 415, "gzip"),
    ]:
        assert cause in refusal(await post(rig, content, **{"content-encoding": encoding}), status)


async def test_a_404_says_what_is_wrong(rig, node):
    for path, hint in [
        ("/chat/completions", "should end in /v1"),
        ("/v1/v1/responses", "take /v1 off"),
        ("/v1/v2/rerank", "The route is /v2/rerank. This client adds"),
        ("/reranking", "is at /v1/rerank"),
        ("/v1/tokenize", "without /v1"),
        ("/v1/embeddings", "No model here can embed"),
        ("/embeddings", "should end in /v1"),
        ("/audio/speech", "makes no sound"),
        ("/v1/responses/resp_1/cancel", "whole history"),
        ("/api/chat", "Ollama"),
        ("/nothing", "/docs"),
    ]:
        assert hint in refusal(await post(rig, path=path), 404)


@pytest.mark.parametrize("lacking", ["places", "bytes"])
async def test_a_stalled_body_gives_its_room_up(rig, send_raw, monkeypatch, lacking):
    await rig.add("decode")
    await rig.start(max_body_bytes=1000, max_concurrent_requests=32 if lacking == "places" else 99)
    sent = b" " * (1 if lacking == "places" else 999)
    readers = [await send_raw(HEAD + b"content-length: 1000\r\n\r\n" + sent) for _ in range(32)]
    await until(lambda: len(rig.endpoints.service.admission.waiting_for_client) == 32)
    monkeypatch.setattr(admission, "STALL_SECONDS", 1000)
    refusal(await rig.complete(padding="x" * 100), 429)  # they may yet be on their way
    monkeypatch.setattr(admission, "STALL_SECONDS", 0)
    assert text_of(await rig.complete(padding="x" * 100)) == ANSWER
    assert b" 408 " in await readers[0].readline()
    await until(lambda: rig.endpoints.service.admission.open_requests == 31)


async def test_a_key_that_fills_the_router_gives_way_to_another(rig):
    node = await rig.add("decode")
    node.scripts = [hangs(after=1)] * 4
    await rig.start(max_concurrent_requests=4)
    greedy = asyncio.create_task(rig.complete(n=4, stream=True))
    await until(lambda: len(node.calls) == 4)
    refusal(await rig.complete(), 429)
    assert text_of(await post(rig, **OTHER)) == ANSWER
    assert events(await greedy)[-1]["error"]["code"] == "queue_full"
    await until(lambda: not rig.endpoints.service.admission.open_requests)


async def test_a_keys_unread_replies_are_bounded(rig, node, send_raw, monkeypatch):
    budget = rig.endpoints.service.admission
    budget.max_reply_bytes = 1 << 20
    monkeypatch.setattr(rig.model.tokenizer, "decode", lambda ids: "x" * (30 << 20) * len(ids))
    body = b'{"tokens": [5]}'
    head = HEAD.replace(b"/v1/completions", b"/detokenize")
    unread = await send_raw(head + b"content-length: %d\r\n\r\n%s" % (len(body), body))
    assert b" 200 " in await unread.readline()
    monkeypatch.setattr(admission, "STALL_SECONDS", 1000)
    assert "unread replies" in refusal(await post(rig, body, "/detokenize"), 429)
    assert len((await post(rig, body, "/detokenize", **OTHER)).json()["prompt"]) == 30 << 20
    await until(lambda: budget.waiting_for_client)
    monkeypatch.setattr(admission, "STALL_SECONDS", 0)
    assert (await post(rig, body, "/detokenize")).status_code == 200
    await until(lambda: not budget.open_requests)


async def test_a_reply_that_is_dropped_is_freed_without_the_collector(
    rig, node, send_raw, monkeypatch
):
    class Reply(bytes):
        def __del__(self):
            freed.append(self[:1])

    freed = []
    budget = rig.endpoints.service.admission
    budget.max_reply_bytes = 1 << 20
    monkeypatch.setattr(tokens, "to_json", lambda _: Reply(20 << 20))
    monkeypatch.setattr(admission, "STALL_SECONDS", 0)
    head = HEAD.replace(b"/v1/completions", b"/detokenize") + b"content-length: 15\r\n\r\n"
    gc.disable()
    try:
        for evicted in range(3):
            await (await send_raw(head + b'{"tokens": [5]}')).readline()
            await until(lambda: budget.waiting_for_client)
            async with asyncio.timeout(10):
                await until(lambda count=evicted: len(freed) == count)
    finally:
        gc.enable()


async def test_a_grpc_message_is_counted_before_it_is_parsed(rig, node):
    one = ChatRequest(conversation={"messages": [{}]}).SerializeToString()
    async with open_channel(rig.endpoints.grpc_address) as channel:
        chat = channel.unary_unary("/kvrelay.v1.Inference/ChatWhole")
        for raw, cause in [(one * MAX_CONTAINERS, "messages in it"), (b"\xff", "not a valid")]:
            call = chat(raw)
            assert await call.code() == grpc.StatusCode.INVALID_ARGUMENT
            assert cause in await call.details()


def test_more_ids_than_json_can_have_must_spell_a_bounded_text(served_model):
    (spaces,) = served_model.encode(" " * 32)
    with pytest.raises(InvalidRequest, match="at a time"):
        served_model.decode([spaces] * 2_100_000)


def test_a_long_reply_is_encoded_like_a_short_one():
    logprobs = {"tokens": ["é\u2028"] * 1300, "top": [None, {"a": float("nan")}], "none": []}
    reply = {"id": "a", "choices": [{"index": i, "logprobs": logprobs} for i in (0, 1)], "x": {}}
    assert encode_long(reply) == encode(reply)
