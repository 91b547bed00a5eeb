"""Past a limit comes a clear refusal, and the router goes on serving."""

import asyncio
import itertools
import json

import grpc
import pytest

from kvrelay.internal.net.rpc import open_channel
from router.api.http.transport import connection
from router.requests.chat import MAX_MESSAGES
from router.requests.json_body import MAX_COMMAS, MAX_CONTAINERS, MAX_DEPTH
from tests.router.api.test_grpc import generate
from tests.router.conftest import ANSWER, HEAD, HELLO, refusal, text_of
from tests.support.scripted import hangs, until


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


async def test_each_limit_is_met_exactly(rig):
    await rig.add("decode", max_model_len=100_000)
    await rig.start()
    for fields, cause in [
        (lambda more: {"x": nested(MAX_DEPTH - 1 + more)}, "nested"),
        (lambda more: {"x": [[]] * (MAX_CONTAINERS - 4 + more)}, "objects and arrays"),
        (lambda more: {"x": [","] * (MAX_COMMAS - 1 + more)}, "values"),
        (lambda more: {"messages": HELLO * (MAX_MESSAGES + more)}, "messages"),
        (lambda more: {"stop": "x" * (1024 + more)}, "stop"),
        (lambda more: {"cache_salt": "x" * (1024 + more)}, "cache_salt"),
    ]:
        assert (await rig.chat(**fields(0))).status_code == 200
        assert cause in refusal(await rig.chat(**fields(1)))
    assert text_of(await rig.complete('\\"' + "[{" * 2000)) == ANSWER  # text is not structure


async def test_a_text_that_cannot_fit_is_refused_without_being_tokenised(rig, node, monkeypatch):
    monkeypatch.setattr(rig.model.tokenizer, "encode", None)
    assert "maximum context length is 1000" in refusal(await rig.complete("a " * 4_000_000))


async def test_large_texts_are_tokenised_in_turn_and_only_so_far(rig, monkeypatch):
    def noting(text, **options):
        texts.append(text)
        return encode(text, **options)

    await rig.add("decode", max_model_len=131_072)
    await rig.start()
    texts, encode = [], rig.model.tokenizer.encode
    monkeypatch.setattr(rig.model.tokenizer, "encode", noting)
    for reply in await asyncio.gather(*(rig.complete(word * 2_000_000) for word in ("a ", "b "))):
        assert "maximum context length is 131072" in refusal(reply)
    assert sum(map(len, texts)) < 3_000_000
    assert len(list(itertools.groupby(text[0] for text in texts))) == 2


async def test_a_large_body_is_refused_however_it_is_sent(rig, send_raw):
    async def chunks():
        for _ in range(100):
            yield b" " * 100

    await rig.add("decode")
    await rig.start(max_body_bytes=5000)
    assert "5000 bytes" in refusal(await rig.complete("a" * 5000), 413)
    assert "5000 bytes" in refusal(await rig.http.post("/v1/completions", content=chunks()), 413)
    announced = await send_raw(HEAD + b"content-length: 99999999999\r\n\r\n")
    assert b" 413 " in await announced.readline()
    padded = await send_raw(HEAD + b"content-length: " + b"0" * 5000 + b"\r\n\r\n")
    assert b" 400 " in await padded.readline()
    async with open_channel(rig.endpoints.grpc_address) as channel:
        assert await generate(channel, text="a" * 5000).code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert text_of(await rig.complete()) == ANSWER


async def test_endless_headers_and_a_stalled_body_are_cut_off(rig, node, send_raw, monkeypatch):
    monkeypatch.setattr(connection, "BODY_PAUSE_SECONDS", 0.05)
    assert b" 400 " in await (await send_raw(HEAD + b"x: " + b"a" * 70_000)).readline()
    assert b" 408 " in await (await send_raw(HEAD + b"content-length: 9\r\n\r\n{")).readline()

    async def slow(call):
        await asyncio.sleep(0.2)
        await call.finish()

    node.scripts = [slow]
    assert text_of(await rig.complete()) == ANSWER  # only the body is timed


async def test_open_requests_are_bounded_across_both_fronts(rig):
    node = await rig.add("decode")
    node.scripts = [hangs()] * 2
    await rig.start(max_concurrent_requests=2)
    async with open_channel(rig.endpoints.grpc_address) as channel:
        first, second = asyncio.create_task(rig.complete()), generate(channel, text="Hi")
        await until(lambda: len(node.calls) == 2)
        assert "limit of 2" in refusal(await rig.complete(), 429)
        assert await generate(channel, text="Hi").code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert (await rig.http.get("/health")).status_code == 200
        first.cancel()
        second.cancel()
        await until(lambda: not rig.endpoints.service.admission.open_requests)
    assert text_of(await rig.complete()) == ANSWER


async def test_the_bytes_of_open_requests_are_bounded(rig):
    node = await rig.add("decode")
    node.scripts = [hangs()] * 32
    await rig.start(max_body_bytes=1000)
    large = asyncio.gather(*(rig.complete("Hi", padding="x" * 960) for _ in range(32)))
    await until(lambda: len(node.calls) == 32)
    assert "large requests" in refusal(await rig.complete("Hi", padding="x" * 960), 429)
    assert text_of(await rig.complete()) == ANSWER
    large.cancel()
    with pytest.raises(asyncio.CancelledError):
        await large
