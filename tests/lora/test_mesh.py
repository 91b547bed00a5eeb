"""Adapters through real nodes: chains, caches, the store, speculation and failover."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack
from dataclasses import replace
from types import SimpleNamespace

import grpc
import pytest

from decode_node.settings import DecodeSettings
from engine.loading.loader import load_model
from engine.settings import EngineSettings
from kvrelay.internal.errors import SetupError
from kvrelay.v1.prefill_pb2 import PrefillRequest
from kvrelay.v1.prefill_pb2_grpc import PrefillStub
from launcher.processes.ports import reserved_port
from router.model.served_model import Model
from router.settings import RouterSettings
from tests.lora.adapters import lora_flags
from tests.mesh import test_chains
from tests.mesh.tiny import POOL_TOKENS, assert_agrees, flags, prompt_of
from tests.prefill_node.chains import PROMPT
from tests.support.checkpoints import oracle_logprobs
from tests.support.metrics import Scrape
from tests.support.serve import launch, router, serve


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


def test_an_adapter_cannot_have_its_base_models_name(quick_model, folders):
    names = {"lora_modules": lora_flags(folders), "served_model_name": ("qv",)}
    with pytest.raises(SetupError, match="adapter qv has its base model's name"):
        Model.load(RouterSettings(model=str(quick_model), **names))


@pytest.mark.slow
def test_drafts_change_no_answer_and_the_store_keeps_adapters_apart(
    quick_model, folders, oracles, tmp_path
):
    def ask(name):
        answer = mesh.generate(prompt, model=name, max_tokens=40, cache_salt="")
        assert_agrees(oracles[name], prompt, answer)
        return answer.cached

    prompt = prompt_of(3000)
    words = [*flags(2 * POOL_TOKENS), f"--kv-store-dir={tmp_path}", "--served-model-name=base"]
    words += [f"--speculative-config.model={quick_model}", "--lora-modules"]
    with serve(quick_model, *words, *lora_flags(folders)) as mesh, ThreadPoolExecutor(3) as pool:
        assert list(pool.map(ask, ["base", "all", "qv"])) == [0, 0, 0]
        drafted = Scrape(mesh.http.get("/metrics").text)
        assert drafted.sum("vllm:spec_decode_num_draft_tokens_total") > 0
    # The name `all` now stands for other weights, whose KV was never stored.
    oracles = oracles | {"all": oracles["rs"]}
    renamed = {"qv": folders["qv"], "all": folders["rs"]}
    with serve(quick_model, *words, *lora_flags(renamed)) as mesh:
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
