"""Several models in one router, before scripted nodes."""

import asyncio
import dataclasses
import json
import shutil
import signal
from contextlib import AsyncExitStack
from types import SimpleNamespace

import grpc
import httpx
import pytest
import yaml

from kvrelay.internal.net.rpc import open_channel
from kvrelay.v1.common_pb2 import Fingerprint
from kvrelay.v1.inference_pb2 import DetokenizeRequest, GenerateRequest
from kvrelay.v1.inference_pb2_grpc import InferenceStub
from launcher.processes.ports import reserved_port
from router.lineup import Listing
from router.model.served_model import Model
from router.requests import admission
from router.server import serving
from router.settings import RouterSettings
from router.work.workers import HELPER_BYTES
from tests.router.conftest import EOS, refusal, text_of
from tests.support import serve
from tests.support.metrics import Scrape
from tests.support.scripted import ScriptedNode, interrupts, until


class Stage:
    """Nodes whose answer is a word of their own, and a router for models that a test makes up."""

    def __init__(self, base, stack):
        self.base = base
        self.nodes = []
        self.stack = stack

    def model(self, name, config=None, **parts):
        fingerprint = Fingerprint(config=config or name)
        return dataclasses.replace(self.base, names=(name,), fingerprint=fingerprint, **parts)

    async def node(self, served, says, **status):
        answer = [*self.base.encode(says), EOS]
        node = ScriptedNode("decode", served.fingerprint, answer, **status)
        await node.start()
        self.stack.push_async_callback(node.stop)
        self.nodes.append(node)
        return node

    def listed(self, model, source=None, **details):
        addresses = tuple(node.address for node in self.nodes)
        settings = RouterSettings(
            model=source or model.name, served_model_name=model.names, decode=addresses
        )
        settings = dataclasses.replace(settings, drain_timeout=0)
        return {dataclasses.replace(Listing.of(settings), **details): model}

    async def start(self, models):
        settings = RouterSettings(model="", port=0, grpc_port=0)
        self.running = await self.stack.enter_async_context(serving(settings, models))
        self.catalogue = self.running.service.catalogue
        await self.connect(self.running.url)
        await until(lambda: all(n.reason != "not reached yet" for n in self.running.service.pool))

    async def connect(self, url):
        client = httpx.AsyncClient(base_url=url, trust_env=False, verify=False, timeout=60)
        self.http = await self.stack.enter_async_context(client)

    async def complete(self, model, **fields):
        return await self.http.post(
            "/v1/completions", json={"model": model, "prompt": "Hi"} | fields
        )

    async def mesh(self, part):
        return (await self.http.get("/mesh")).json()[part]


@pytest.fixture
async def stage(served_model):
    async with AsyncExitStack() as stack:
        yield Stage(served_model, stack)


def paused(go_on):
    async def script(call):
        await call.emit(1)
        await go_on.wait()
        await call.finish()

    return script


async def test_a_request_goes_to_the_nodes_of_the_model_that_it_names(stage, caplog):
    caplog.set_level("INFO")
    first, second = stage.model("first"), stage.model("second")
    nodes = [await stage.node(second, "two"), await stage.node(first, "one")]
    await stage.start(stage.listed(first) | stage.listed(second))

    for name, text in [("first", "one"), ("second", "two"), ("", "one"), (None, "one")]:
        assert text_of(await stage.complete(name)) == text
    assert text_of(await stage.complete("second", padding="x" * HELPER_BYTES)) == "two"
    assert "'first' or 'second'" in refusal(await stage.complete("third"), 404)
    assert "model" in refusal(await stage.complete(["second"]))
    assert "not valid JSON" in refusal(await stage.http.post("/v1/completions", content="{"))
    async with open_channel(stage.running.grpc_address) as channel:
        stub = InferenceStub(channel)
        reply = await stub.GenerateWhole(GenerateRequest(model="second", text="Hi"))
        assert reply.choices[0].text == "two"
        with pytest.raises(grpc.aio.AioRpcError, match="NOT_FOUND"):
            await stub.GenerateWhole(GenerateRequest(model="third", text="Hi"))

    assert [node["model"] for node in await stage.mesh("nodes")] == ["second", "first"]
    assert [each["nodes"] for each in await stage.mesh("models")] == [
        [nodes[1].address],
        [nodes[0].address],
    ]
    metrics = Scrape((await stage.http.get("/metrics")).text)
    for name in ("vllm:request_success_total", "kvrelay_model_requests_total"):
        assert metrics.by("model_name", name) == {"first": 3, "second": 3}
    assert metrics.sum("kvrelay_node_info", model_name="second", address=nodes[0].address) == 1
    assert caplog.text.count(", model second") == 3

    await nodes[1].stop()
    await until(lambda: stage.catalogue.find("first", None).state == "down")
    listed = (await stage.http.get("/v1/models")).json()["data"]
    assert {each["id"]: each["state"] for each in listed} == {"first": "down", "second": "ready"}
    assert (await stage.http.get("/health")).status_code == 200


async def test_a_model_that_cannot_do_the_job_says_which_can(stage):
    embedder = stage.model("vectors", encoder=SimpleNamespace(spec=SimpleNamespace(task="embed")))
    chat = stage.model("chat")
    await stage.node(chat, "hello")
    await stage.start(stage.listed(embedder) | stage.listed(chat))
    assert text_of(await stage.complete("")) == "hello"
    assert stage.catalogue.find("", None).model is chat  # as for /tokenize
    message = refusal(await stage.complete("vectors"))
    assert message == "The model 'vectors' cannot generate text. Use 'chat'."
    stage.catalogue.serve(stage.listed(embedder))
    assert refusal(await stage.complete("")) == "No model here can generate text."


async def test_a_node_of_an_unknown_model_is_reported_by_that_models_name(stage, caplog):
    await stage.node(stage.model("stray"), "x", model="org/stray")
    await stage.start(stage.listed(stage.model("a")) | stage.listed(stage.model("b")))
    [node] = await stage.mesh("nodes")
    assert node["model"] == "org/stray"
    assert node["reason"].startswith("refused: it serves org/stray, which is not a or b")
    assert node["reason"] in caplog.text


async def test_fine_tunes_are_told_apart_by_name_and_never_guessed(stage):
    law, medicine = stage.model("law", "same"), stage.model("medicine", "same")
    await stage.node(law, "who knows", weights="3", model="/models/copy")
    await stage.node(medicine, "pills", weights="2", model="medicine")
    await stage.node(law, "torts", weights="1", model="law")
    await stage.start(stage.listed(law) | stage.listed(medicine))
    assert text_of(await stage.complete("law")) == "torts"
    assert text_of(await stage.complete("medicine")) == "pills"
    assert [node["state"] for node in await stage.mesh("nodes")] == ["down", "ready", "ready"]


async def test_a_name_moves_once_the_successor_is_ready_and_a_stream_keeps_its_model(stage):
    old, new = stage.model("m", "same"), stage.model("m", "same")
    old_node = await stage.node(old, "the old answer", weights="1", model="v1")
    new_node = await stage.node(new, "new", weights="2", model="v2")
    await new_node.stop()
    await stage.start(stage.listed(old, "v1"))
    stage.catalogue.serve(stage.listed(new, "v2") | stage.listed(old, "v1", replaced=True))
    await asyncio.sleep(0.2)
    assert text_of(await stage.complete("m")) == "the old answer"

    go_on = asyncio.Event()

    async def fails_late(call):
        await go_on.wait()
        await interrupts(0, after=1)(call)

    old_node.scripts = [fails_late]
    stream = asyncio.create_task(stage.complete("m", stream=True))
    await until(lambda: len(old_node.calls) == 2)
    await new_node.start()
    await until(lambda: len(stage.catalogue.listings) == 1)
    assert text_of(await stage.complete("m")) == "new"
    assert [each["state"] for each in await stage.mesh("models")] == ["ready", "draining"]
    go_on.set()
    assert text_of(await stream) == "the old answer"
    await until(lambda: len(list(stage.catalogue)) == 1)


async def test_requests_wait_while_a_model_is_on_hold(stage):
    model = stage.model("m")
    node = await stage.node(model, "yes")
    await stage.start(stage.listed(model, hold="unloaded"))

    async def wait():
        asked = asyncio.create_task(stage.complete("m"))
        await until(lambda: any(each.waiting_since for each in stage.catalogue.usage().values()))
        return asked

    assert (await stage.http.post("/tokenize", json={"prompt": "Hi"})).status_code == 200
    refusal(await stage.complete("other"), 404)
    asked = await wait()
    assert not node.calls
    stage.catalogue.serve(stage.listed(model, hold="failed", failure="No room."))
    assert "cannot be loaded: No room." in refusal(await asked, 503)

    stage.catalogue.serve(stage.listed(model, hold="loading"))
    asked = await wait()
    stage.catalogue.serve(stage.listed(model))
    assert text_of(await asked) == "yes"

    stage.catalogue.serve(stage.listed(model, hold="unloaded"))
    asked = await wait()
    stage.running.service.begin_drain()
    assert "shutting down" in refusal(await asked, 503)


async def test_a_client_that_does_not_read_cannot_keep_a_model_loaded(stage, monkeypatch):
    monkeypatch.setattr(admission, "STALL_SECONDS", 0.1)
    model = stage.model("m")
    node = await stage.node(model, "word", max_model_len=10**7)
    node.scripts = [lambda call: call.finish(per_message=500)]
    await stage.start(stage.listed(model))
    body = {"prompt": "Hi", "stream": True, "ignore_eos": True, "max_tokens": 10**6, "logprobs": 20}
    async with stage.http.stream("POST", "/v1/completions", json=body):
        [deployment] = stage.catalogue
        assert deployment.open_requests == 1
        stage.catalogue.serve(stage.listed(model, hold="unloading"))
        await until(lambda: not deployment.open_requests)


async def test_an_unread_grpc_reply_does_not_keep_its_model(stage):
    model = stage.model("m")
    await stage.start(stage.listed(model, hold="unloaded"))
    [deployment] = stage.catalogue
    admitted = stage.running.service.admission
    options = [("grpc.http2.bdp_probe", 0), ("grpc.enable_http_proxy", 0)]
    async with grpc.aio.insecure_channel(stage.running.grpc_address, options) as channel:
        # As a stream, so that nothing reads the reply.
        detokenize = channel.unary_stream("/kvrelay.v1.Inference/Detokenize")
        request = DetokenizeRequest(token_ids=model.encode(" information") * 30_000)
        call = detokenize(request.SerializeToString())
        await until(lambda: admitted.waiting_for_client)
        assert not deployment.tickets
        assert len(await call.read()) > 300_000


async def test_sighup_reloads_models_nodes_and_keys_or_nothing(stage, model_folder, tmp_path):
    folders = {}
    for name in ("v1", "v2"):
        folders[name] = tmp_path / name
        shutil.copytree(model_folder, folders[name], ignore=shutil.ignore_patterns("*.safetensors"))
        config = json.loads((folders[name] / "config.json").read_text())
        (folders[name] / "config.json").write_text(json.dumps(config | {"release": name}))
    models = {name: Model.load(RouterSettings(model=str(each))) for name, each in folders.items()}
    old, new = await stage.node(models["v1"], "the old one"), await stage.node(models["v2"], "new")
    path, log = tmp_path / "mesh.yaml", tmp_path / "log"

    def write(name, key, *nodes):
        entry = {"model": str(folders.get(name, name)), "served-model-name": "m"}
        settings = {"models": [entry], "decode": [node.address for node in nodes]}
        path.write_text(yaml.safe_dump(settings | ({"api-key": key} if key else {})))

    async def reload(outcome):
        before = log.read_text().count(outcome)
        process.send_signal(signal.SIGHUP)
        await until(lambda: log.read_text().count(outcome) > before)

    async def answers(text):
        reply = await stage.complete("m", padding="x" * HELPER_BYTES)  # which a helper reads
        return reply.status_code == 200 and text_of(reply) == text

    write("v1", "k1", old)
    port = stage.stack.enter_context(reserved_port("127.0.0.1"))
    flags = f"--config={path}", f"--port={port}", "--grpc-port=0"
    process = stage.stack.enter_context(serve.launch("router", *flags, log=log))
    await until(lambda: "Listening" in log.read_text())
    await stage.connect(f"http://127.0.0.1:{port}")
    stage.http.headers["authorization"] = "Bearer k1"
    await until(lambda: answers("the old one"))

    path.write_text("models: [a\n")
    await reload("nothing has changed: " + str(path))
    write("./missing", "k2", new)
    await reload("nothing has changed: The model folder ./missing does not exist")
    write("v2", None, new)
    await reload("nothing has changed: No API key is left")
    assert await answers("the old one")

    go_on = asyncio.Event()
    old.scripts = [paused(go_on)]
    stream = asyncio.create_task(stage.complete("m", stream=True))
    await until(lambda: not old.scripts)
    write("v2", "k2", new)
    await reload("Reloaded")
    refusal(await stage.complete("m"), 401)
    stage.http.headers["authorization"] = "Bearer k2"
    await until(lambda: answers("new"))
    go_on.set()
    assert text_of(await stream) == "the old one"

    async def only_the_new_node_is_left():
        return [node["address"] for node in await stage.mesh("nodes")] == [new.address]

    await until(only_the_new_node_is_left)
    assert "k1" not in log.read_text().replace(str(tmp_path), "")
