import asyncio
import socket

import pytest

from router.mesh.nodes import discovery
from tests.router.conftest import ANSWER, refusal, text_of
from tests.support.scripted import until

NAME = "decode.test:7200"


@pytest.fixture
def dns(monkeypatch):
    """The addresses behind NAME, or the error that a look-up gives."""

    async def resolve(name):
        if isinstance(records[name], Exception):
            raise records[name]
        return set(records[name])

    records = {NAME: []}
    monkeypatch.setattr(discovery, "resolve", resolve)
    monkeypatch.setattr(discovery, "REFRESH_SECONDS", 0.02)
    return records


async def shows(rig, states):
    async def current():
        nodes = (await rig.http.get("/mesh")).json()["nodes"]
        return {node["address"]: node["state"] for node in nodes} == states

    await until(current)


async def test_nodes_come_and_go_behind_one_name(rig, dns):
    old, new = await rig.add("decode"), await rig.add("decode", backlog_seconds=5)
    await rig.start(wait=False, decode=(NAME,))
    await shows(rig, {NAME: "down"})
    refusal(await rig.complete(), 503)

    dns[NAME] = [old.address, new.address]
    await shows(rig, {old.address: "ready", new.address: "ready"})
    go_on = asyncio.Event()

    async def slow(call):
        await call.emit(1)
        await go_on.wait()
        await call.finish()

    old.scripts = [slow]
    stream = asyncio.create_task(rig.complete(stream=True))
    await until(lambda: old.calls)
    dns[NAME] = [new.address]
    await shows(rig, {old.address: "draining", new.address: "ready"})
    assert (await rig.complete()).headers["x-kvrelay-decode"] == new.address
    go_on.set()
    assert (text_of(await stream), len(old.calls), len(new.calls)) == (ANSWER, 1, 1)
    await shows(rig, {new.address: "ready"})


async def test_nodes_outlive_a_failure_of_dns(rig, dns):
    node = await rig.add("decode")
    dns[NAME] = [node.address]
    await rig.start(wait=False, decode=(NAME,))
    await shows(rig, {node.address: "ready"})
    dns[NAME] = socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
    await asyncio.sleep(0.2)
    assert text_of(await rig.complete()) == ANSWER


async def test_a_real_name_is_resolved(rig):
    node = await rig.add("decode")
    await rig.start(wait=False, decode=(node.address.replace("127.0.0.1", "localhost"),))
    await shows(rig, {node.address: "ready"})
    assert await discovery.resolve("a..b:1") == set()
