"""Adapters as model names, and the nodes that their requests may go to."""

from pathlib import Path

import pytest

from kvrelay.internal.checkpoint.adapters import Adapter
from tests.router.conftest import ANSWER, HELLO, refusal, text_of
from tests.router.mesh.test_dispatch import crashes

DIGEST = "0123abcd"


@pytest.fixture(autouse=True)
def with_adapter(rig):
    rig.change_model(adapters={"sql": Adapter("sql", "./sql-lora", Path(), {}, DIGEST)})


async def test_an_adapter_is_listed_and_answers_under_its_own_name(rig):
    node = await rig.add("decode", adapters=[DIGEST])
    await rig.start()
    base, adapter = (await rig.http.get("/v1/models")).json()["data"]
    assert (base["id"], base["parent"]) == ("smol", None)
    assert (adapter["id"], adapter["parent"], adapter["root"]) == ("sql", "smol", "./sql-lora")
    bodies = {
        "completions": {"prompt": "Hello"},
        "chat/completions": {"messages": HELLO},
        "messages": {"messages": HELLO, "max_tokens": 20},
        "responses": {"input": "Hello"},
    }
    for route, body in bodies.items():
        for name, digest in (("sql", DIGEST), ("smol", "")):
            assert (await rig.post(f"/v1/{route}", model=name, **body)).json()["model"] == name
            assert node.calls[-1].request.adapter == digest
    assert (await rig.post("/tokenize", model="sql", prompt="Hello")).status_code == 200
    assert "'smol' or 'sql'" in refusal(await rig.complete(model="sq"), 404)


async def test_nodes_without_it_get_none_of_its_requests_even_when_one_with_it_fails(rig):
    """A node of a release without LoRA lists no adapter either, and would ignore the field."""
    lacking = await rig.add("decode", adapters=["another"])
    lacking_prefill = await rig.add("prefill")
    prefill = await rig.add("prefill", adapters=[DIGEST], backlog_seconds=50)
    first = await rig.add("decode", adapters=[DIGEST], backlog_seconds=50)
    second = await rig.add("decode", adapters=[DIGEST], backlog_seconds=50)
    first.scripts = second.scripts = [crashes]  # one list, so only the first call crashes
    await rig.start(disaggregate="always")
    assert text_of(await rig.complete(model="sql")) == ANSWER
    requests = [call.request for call in first.calls + second.calls]
    assert [(each.adapter, each.prefill.address) for each in requests] == 2 * [
        (DIGEST, prefill.address)
    ]
    assert not lacking.calls
    assert (await rig.complete()).headers["x-kvrelay-prefill"] == lacking_prefill.address


async def test_if_no_decode_node_has_it_only_its_own_requests_fail(rig, node):
    assert "same --lora-modules" in refusal(await rig.complete(model="sql", stream=True), 503)
    assert not node.calls
    assert text_of(await rig.complete()) == ANSWER
