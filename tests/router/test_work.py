"""Turns among keys, and the helper processes of a real router."""

import asyncio
import itertools
import json
import os
import socket
import threading
from contextlib import aclosing

import psutil
import pytest

from kvrelay.v1.inference_pb2 import ChatRequest, DetokenizeRequest
from router.work.workers import HELPER_BYTES, Lane, Workers
from tests.router.conftest import ANSWER, EOS, refusal
from tests.support import serve
from tests.support.scripted import ScriptedNode, hangs, until
from tests.support.waiting import wait_for

CPUS = os.sched_getaffinity(0)


async def test_keys_take_turns_and_cancelled_work_never_runs():
    lane = Lane("test", 2)
    started = []
    may_end = threading.Semaphore(0)

    def submit(name):
        def work():
            started.append(name)
            may_end.acquire(timeout=60)

        return asyncio.create_task(lane.run(name[0], work))

    tasks = {name: submit(name) for name in ("a1", "a2", "a3", "b1", "c1")}
    await until(lambda: len(started) == 2)
    assert sorted(started) == ["a1", "b1"]  # one key never has every seat
    tasks["a2"].cancel()
    tasks["b1"].cancel()
    await asyncio.sleep(0.05)
    assert len(started) == 2  # a thread cannot be stopped, so it keeps its seat
    may_end.release(4)
    await asyncio.wait(tasks.values())
    assert sorted(started) == ["a1", "a3", "b1", "c1"]


async def test_a_small_recording_does_not_wait_for_large_ones():
    def count():
        try:
            yield from itertools.count(1)
        finally:
            closed.append(True)

    closed = []
    workers = Workers(None, set)
    large = [workers.stream("key", 1 << 20, count) for _ in range(16)]
    *running, waiting = [asyncio.create_task(anext(each)) for each in large]
    assert await asyncio.gather(*running) == [1] * 15
    async with aclosing(workers.stream("key", 1000, count)) as small:
        assert await anext(small) == 1
    assert not waiting.done()
    await large[0].aclose()
    assert await waiting == 1
    for each in large:
        await each.aclose()
    assert len(closed) == 17


async def test_large_requests_are_read_by_helpers(served_model, model_folder):
    answer = [*served_model.encode(ANSWER), EOS]
    node = ScriptedNode("decode", served_model.fingerprint, answer, cpus=str(min(CPUS)))
    await node.start()
    try:
        await asyncio.to_thread(check_helpers, model_folder, node)
    finally:
        await node.stop()


def check_helpers(model_folder, node):
    before = set(psutil.Process().children())
    with serve.router(model_folder, [], [node.address], "--load-format=dummy") as mesh:
        (router,) = set(psutil.Process().children()) - before
        (fork_server,) = router.children()
        check_replies_are_the_same(mesh, node)

        body = json.dumps({"prompt": " " * (15 << 20)}).encode()
        head = b"POST /tokenize HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n" % len(body)
        wait_for(lambda: not fork_server.children())
        node.scripts = [hangs(after=1)]
        with (
            mesh.http.stream("POST", "/v1/completions", json={"prompt": "Hi", "stream": True}),
            socket.create_connection(("127.0.0.1", mesh.http.base_url.port)) as connection,
        ):
            connection.sendall(head + body)
            wait_for(fork_server.children)
            (helper,) = fork_server.children()
            wait_for(lambda: helper.cpu_times().user > 0.1)
            assert set(helper.cpu_affinity()) == (CPUS - {min(CPUS)} or CPUS)  # not the stream's
        used = 0
        with pytest.raises(psutil.NoSuchProcess):
            while used < 2:  # the whole takes many times as long
                used = helper.cpu_times().user

        fork_server.kill()
        assert router.wait(60) == 1


def check_replies_are_the_same(mesh, node):
    padding = {"padding": "x" * HELPER_BYTES}
    messages = [{"role": "user", "content": "Hello"}]
    tool = {"name": "f", "parameters": {"type": "object"}}
    for path, body in [
        ("/v1/chat/completions", {"messages": messages, "tools": [{"function": tool}], "n": 2}),
        ("/v1/completions", {"prompt": "Hi", "guided_choice": ["a"], "return_token_ids": True}),
        ("/v1/responses", {"input": "Hi", "tools": [{"type": "function", **tool}]}),
        ("/v1/messages", {"messages": messages, "system": "Be brief."}),
    ]:
        asked = []
        for content in (body, body | padding):
            reply = mesh.http.post(path, json=content)
            assert ANSWER.strip() in json.dumps(reply.json(), ensure_ascii=False)
            asked.append((node.calls[-1].request.prompt_token_ids, node.calls[-1].request.grammar))
        assert asked[0] == asked[1]
    for path, body in [
        ("/tokenize", {"prompt": "Hi there", "return_token_strs": True}),
        ("/detokenize", {"tokens": [1, 1000]}),
        ("/v1/messages", {"messages": messages, "max_tokens": 5000}),
        ("/v1/completions", {"prompt": "Hi", "model": "another"}),
    ]:
        small, large = (mesh.http.post(path, json=each) for each in (body, body | padding))
        assert (large.status_code, large.json()) == (small.status_code, small.json())
    assert "another" in refusal(large, 404)

    long_message = {"role": "user", "content": " " * HELPER_BYTES}
    request = ChatRequest(conversation={"messages": [long_message]})
    request.options.truncate_prompt_tokens = 10
    assert mesh.stub.ChatWhole(request).choices[0].text == ANSWER
    one = mesh.stub.Detokenize(DetokenizeRequest(token_ids=[1000])).text
    many = DetokenizeRequest(token_ids=[1000] * HELPER_BYTES)
    assert mesh.stub.Detokenize(many).text == one * HELPER_BYTES
