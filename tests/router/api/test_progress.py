"""`return_progress`, against a node whose status says how far the prompt is."""

import asyncio
import json

import anthropic
import pytest

import kvrelay
from kvrelay.v1.node_pb2 import PassStatus
from tests.router.conftest import ANSWER, HELLO, events, text_of
from tests.support.scripted import until

PROMPT = list(range(100))


@pytest.fixture(autouse=True)
def quick_reports(monkeypatch):
    monkeypatch.setattr("router.api.progress.REPORT_SECONDS", 0.01)


def computes(node, until_seen, share=0.25):
    """Scripts a call whose pass stays at that share until the event is set."""

    async def script(call):
        node.status.passes.add(
            request_id=call.request.request_id,
            state=PassStatus.STATE_COMPUTING,
            share=share,
            remaining_seconds=60,
        )
        await until_seen.wait()
        node.cached_tokens = 32
        await call.finish()

    node.scripts = [script]


async def reports_of(rig, node, path, **body):
    """Returns a stream's events, which has had to report a pass before it could go on."""
    computes(node, seen := asyncio.Event())
    found = []
    body |= {"stream": True, "return_progress": True}
    async with rig.http.stream("POST", path, json=body) as reply:
        assert reply.headers["x-kvrelay-decode"] == node.address
        async for line in reply.aiter_lines():
            if line.startswith("data: {"):
                found.append(json.loads(line[6:]))
                if found[-1].get("prompt_progress", {}).get("processed"):
                    seen.set()
    return found


async def test_reports_follow_the_node_and_the_last_comes_before_the_first_token(rig, node):
    chunks = await reports_of(rig, node, "/v1/completions", prompt=PROMPT)
    reports = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
    *_, running, last = reports
    assert (running["total"], running["processed"], running["remaining_ms"]) == (100, 25, 60_000)
    assert last.pop("time_ms") >= running["time_ms"]
    assert last == {"total": 100, "cache": 32, "processed": 100, "remaining_ms": 0}
    texts = [chunk["choices"][0]["text"] for chunk in chunks]
    assert ("".join(texts[: len(reports)]), "".join(texts)) == ("", ANSWER)


@pytest.mark.parametrize(
    ("path", "body", "first"),
    [
        ("/v1/chat/completions", {"messages": HELLO}, None),
        ("/v1/responses", {"input": "Hello"}, "response.created"),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 99}, "ping"),
    ],
)
async def test_every_api_reports(rig, node, path, body, first):
    found = await reports_of(rig, node, path, **body)
    kinds = [each.get("type") for each in found]
    assert kinds[0] == first
    assert kinds.count("response.created") == (first == "response.created")


async def test_the_sdks_pass_over_reports(rig, node):
    asks = {"model": "smol", "extra_body": {"return_progress": True}}
    async with rig.sdk.chat.completions.stream(messages=HELLO, **asks) as chat:
        assert (await chat.get_final_completion()).choices[0].message.content == ANSWER
    async with rig.sdk.responses.stream(input="Hello", **asks) as response:
        assert (await response.get_final_response()).output_text == ANSWER
    async with (
        anthropic.AsyncAnthropic(base_url=rig.endpoints.url, api_key="none") as client,
        client.messages.stream(messages=HELLO, max_tokens=99, **asks) as message,
    ):
        assert await message.get_final_text() == ANSWER


async def test_several_prompts_are_summed_and_a_whole_reply_has_no_report(rig, node):
    reply = await rig.complete([PROMPT, PROMPT[:50]], n=2, stream=True, return_progress=True)
    *_, last = (each["prompt_progress"] for each in events(reply) if "prompt_progress" in each)
    assert (last["total"], last["processed"]) == (150, 150)
    assert text_of(await rig.complete(return_progress=True)) == ANSWER
    assert "prompt_progress" not in (await rig.complete(stream=True)).text


async def test_over_grpc_and_leaving_frees_the_node(rig, node):
    computes(node, asyncio.Event(), share=0.5)
    async with kvrelay.AsyncClient(rig.endpoints.grpc_address) as client:
        stream = client.generate_stream(PROMPT, return_progress=True)
        async for message in stream:
            if message.prompt_progress.processed == 50:
                break
        await stream.aclose()
    await until(lambda: node.calls[0].cancelled)


async def test_a_failure_reaches_the_client(rig, node):
    node.scripts = [lambda call: call.refuse("no")]
    reply = await rig.complete(stream=True, return_progress=True)
    assert "refused: no" in reply.text
