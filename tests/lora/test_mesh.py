"""Adapters through real nodes: chains, caches, the store, speculation, failover and reloads."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import grpc
import psutil
import pytest

from decode_node.settings import DecodeSettings
from engine.loading.loader import load_model
from engine.settings import EngineSettings
from kvrelay.internal.errors import SetupError
from kvrelay.v1.prefill_pb2 import PrefillRequest
from kvrelay.v1.prefill_pb2_grpc import PrefillStub
from launcher.processes.ports import reserved_port
from router.model.served_model import Model
from router.reload import lineup_of
from router.settings import RouterSettings
from tests.launcher.serve.test_several_models import serving
from tests.lora.adapters import lora_flags
from tests.mesh import test_chains
from tests.mesh.tiny import POOL_TOKENS, assert_agrees, flags, prompt_of
from tests.prefill_node.chains import PROMPT
from tests.support.metrics import Scrape
from tests.support.models.checkpoints import oracle_logprobs
from tests.support.serve import START_SECONDS, launch, router
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def parts(quick_model, folders, oracles):
    common = {"model": str(quick_model), "lora_modules": lora_flags(folders)}
    node = common | {"dtype": "float32", "max_model_len": 512, "kv_cache_memory_bytes": 8 << 20}
    node |= {"cpus": (0,), "pin_threads": False}
    # In another order, so that an adapter has another number on each kind of node.
    prefill = EngineSettings(**node | {"lora_modules": lora_flags(folders)[::-1]})
    return SimpleNamespace(
        prefills=[replace(load_model(prefill), speed=test_chains.SLOW) for _ in range(2)],
        decode=load_model(DecodeSettings(**node)),
        model=Model.load(RouterSettings(**common, served_model_name=("base",))),
        oracle=oracles["base"],
    )


async def test_a_chain_applies_the_adapter_and_none_gets_anothers_kv(parts, oracles):
    async def ask(name):
        body = test_chains.REQUEST | {"model": name, "return_token_ids": True}
        reply = await mesh.http.post("/v1/completions", json=body)
        (choice,) = reply.json()["choices"]
        expected = oracle_logprobs(oracles[name], PROMPT, choice["token_ids"]).amax(1).tolist()
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=0.005)
        links = reply.headers.get("x-kvrelay-prefill-chain", "").split(",")
        return len(links), reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    async with AsyncExitStack() as stack:
        mesh = test_chains.Mesh(parts, stack)
        await mesh.start(2)
        for name in ("qv", "base", "all"):
            assert await ask(name) == (2, 0)
        for name in ("qv", "base", "all"):
            assert (await ask(name))[1] >= len(PROMPT) - 32

        node = mesh.prefills[0]
        async with grpc.aio.insecure_channel(node.address) as channel:
            request = PrefillRequest(expected=node.identity, token_ids=PROMPT, adapter="unknown")
            with pytest.raises(grpc.aio.AioRpcError, match="lacks that adapter"):
                await PrefillStub(channel).Prefill(request).read()


@pytest.mark.parametrize(
    ("models", "complaint"),
    [(["sql"], "adapter sql has a model's name"), (["a", "b"], "2 models are given the adapter")],
)
def test_an_adapters_name_is_its_own(models, complaint):
    with pytest.raises(SetupError, match=complaint):
        lineup_of([RouterSettings(model=each, lora_modules=("sql=./sql",)) for each in models])


@pytest.mark.slow
def test_a_retrained_adapter_is_taken_up_on_a_reload_and_by_a_restarted_node(
    quick_model, folders, oracles, tmp_path
):
    def retrain_as(kind):
        shutil.copytree(folders[kind], tmp_path / "mine", dirs_exist_ok=True)

    def answers_as(kind):
        reply = server.complete("mine", prompt=prompt, logprobs=0, return_token_ids=True)
        if reply.status_code != 200:
            return False
        (choice,) = reply.json()["choices"]
        expected = oracle_logprobs(oracles[kind], prompt, choice["token_ids"]).amax(1).tolist()
        return choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=0.005)

    prompt = prompt_of(100)
    settings = {"model": str(quick_model), "dtype": "float32"}
    settings["lora-modules"] = [f"mine={tmp_path / 'mine'}"]
    retrain_as("all")
    with serving(tmp_path, **settings) as server:
        assert answers_as("all")
        retrain_as("qv")
        # The base model's name changes too, so only the adapter's joins the two deployments.
        assert "Reloaded" in server.reload(**settings, served_model_name="renamed")
        assert answers_as("qv")

        wait_for(lambda: "Unloaded" in server.log())
        retrain_as("rs")
        children = psutil.Process(server.process.pid).children()
        [node] = [each for each in children if "launcher decode" in " ".join(each.cmdline())]
        node.kill()
        wait_for(lambda: "version of the adapter mine" in server.log(), START_SECONDS)
        wait_for(lambda: answers_as("rs"), START_SECONDS)


@pytest.mark.slow
def test_drafts_change_no_answer_and_the_store_keeps_adapters_apart(
    quick_model, folders, oracles, tmp_path
):
    def ask(name):
        answer = mesh.generate(prompt, model=name, max_tokens=40, cache_salt="")
        assert_agrees(oracles[name], prompt, answer)
        return answer.cached

    @contextmanager
    def mesh_with(adapters):
        """Its drafts always seem to pay, where a tiny model's own timings may turn them off."""
        shared = ["--lora-modules", *lora_flags(adapters)]
        words = ["decode", quick_model, "--dtype=float32", f"--kv-store-dir={tmp_path}"]
        words += [f"--speculative-config.model={quick_model}", "--kv-cache-memory-bytes=16M"]
        program = (sys.executable, "-m", "tests.support.models.drafts")
        with (
            reserved_port("127.0.0.1") as port,
            launch(*words, f"--port={port}", *shared, program=program) as node,
        ):
            named = "--served-model-name=base"
            with router(quick_model, [], [f"127.0.0.1:{port}"], named, *shared) as mesh:
                yield mesh
            node.terminate()  # which flushes the store
            assert node.wait(60) == 0

    def drafted():
        return Scrape(mesh.http.get("/metrics").text).sum("vllm:spec_decode_num_draft_tokens_total")

    prompt = prompt_of(3000)
    with mesh_with(folders) as mesh, ThreadPoolExecutor(3) as pool:
        assert list(pool.map(ask, ["base", "all", "qv"])) == [0, 0, 0]
        wait_for(drafted)
    # The name `all` now stands for other weights, whose KV was never stored.
    oracles = oracles | {"all": oracles["rs"]}
    renamed = {"qv": folders["qv"], "all": folders["rs"]}
    with mesh_with(renamed) as mesh:
        assert ask("all") == 0
        assert ask("qv") > 2900


@pytest.mark.slow
def test_a_stream_goes_on_at_another_node_with_its_adapter(quick_model, folders, oracles):
    adapter = f"--lora-modules=all={folders['all']}"
    prompt = prompt_of(100)
    with ExitStack() as stack:

        def start(*more):
            port = stack.enter_context(reserved_port("127.0.0.1"))
            words = "decode", quick_model, *flags(POOL_TOKENS), "--no-pin-threads", f"--port={port}"
            return f"127.0.0.1:{port}", stack.enter_context(launch(*words, *more))

        nodes = dict([start(), start(adapter), start(adapter)])
        with router(quick_model, [], list(nodes), adapter) as mesh:
            call = mesh.start(prompt, model="all", max_tokens=1500)
            messages = [next(call)]
            nodes[dict(call.initial_metadata())["x-kvrelay-decode"]].kill()
            messages += call
            assert Scrape(mesh.http.get("/metrics").text).sum("kvrelay_resumptions_total")
    tokens = [token for message in messages for token in message.token_ids]
    ours = [entry.chosen.logprob for message in messages for entry in message.logprobs]
    expected = oracle_logprobs(oracles["all"], prompt, tokens)
    assert ours == pytest.approx(expected.amax(1).tolist(), abs=0.005)
