"""A router, a decode node and chains of prefill nodes over loopback gRPC, in one process.

The nodes claim to be slow, so that a prompt of 500 tokens is worth a chain.
"""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

import httpx
import pytest

from decode_node.rpc.service import DecodeNode
from decode_node.settings import DecodeSettings
from engine.loading.loader import load_model
from kvrelay.internal.net.membership import CERTIFICATE_NAME
from kvrelay.internal.scheduling.cost import Cost
from kvrelay.v1.prefill_pb2 import TimeLinkRequest
from kvrelay.v1.prefill_pb2_grpc import PrefillStub
from launcher.processes.ports import reserved_port
from prefill_node.links import Links
from router.lineup import Listing
from router.model.served_model import Model
from router.requests.request import Arrival
from router.server import serving
from router.settings import RouterSettings
from tests.prefill_node.chains import (
    OTHER,
    PROMPT,
    Nodes,
    computed,
    cuttable,
    load_models,
    prefill,
    read_all,
)
from tests.support.certificates import self_issued
from tests.support.metrics import Scrape
from tests.support.models.checkpoints import (
    QUICK_VOCABULARY,
    load_oracle,
    oracle_logprobs,
    save_quick_llama,
    save_tiny,
)
from tests.support.scripted import until

SLOW = SimpleNamespace(cost=lambda: Cost(0, 0.02, 0), observe=lambda *_: None)
SALT = Arrival.with_headers({}).salt("")
STAGES = 5  # of a pass through three layers
REQUEST = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def window(request):
    return getattr(request, "param", None)


@pytest.fixture(scope="module")
def parts(tmp_path_factory, window):
    folder = save_quick_llama(tmp_path_factory.mktemp("model"))  # for its tokenizer
    save_tiny(folder, "mistral", sliding_window=window, vocab_size=QUICK_VOCABULARY)
    settings = DecodeSettings(
        model=str(folder), dtype="float32", max_model_len=512, cpus=(0,), pin_threads=False
    )
    return SimpleNamespace(
        prefills=[replace(engine, speed=SLOW) for engine in load_models(folder)],
        decode=load_model(replace(settings, kv_cache_memory_bytes=8 << 20)),
        model=Model.load(RouterSettings(model=str(folder))),
        oracle=load_oracle(folder),
    )


class Mesh:
    def __init__(self, parts, stack):
        self._parts, self._stack = parts, stack
        self.nodes = Nodes(parts.prefills, parts.oracle, stack)

    async def start(self, count, **secrets):
        enter = self._stack.enter_async_context
        self.prefills = await self.nodes.start(count, **secrets)
        self.by_address = {node.address: node for node in self.prefills}
        for node in self.prefills:  # KV goes through a relay, and the router's calls do not
            node.cut = await enter(cuttable(node))
            node.advertised_address = node.address
        self.decode = DecodeNode(self._parts.decode, DecodeSettings(model="", **secrets))
        settings = RouterSettings(
            model="",
            port=0,
            grpc_port=0,
            disaggregate="always",
            prefill=tuple(self.by_address),
            decode=(await enter(self.decode.serving("127.0.0.1", 0)),),
            **secrets,
        )
        url = (await enter(serving(settings, {Listing.of(settings): self._parts.model}))).url
        self.http = await enter(
            httpx.AsyncClient(base_url=url, trust_env=False, verify=False, timeout=60)
        )
        await self.shows(lambda nodes: all(node["state"] == "ready" for node in nodes))

    async def shows(self, condition):
        async def shown():
            return condition((await self.http.get("/mesh")).json()["nodes"])

        return await until(shown)

    async def answer(self):
        """Asserts that the tokens are transformers'. Returns the chain and the cached tokens."""
        reply = await self.http.post("/v1/completions", json=REQUEST | {"return_token_ids": True})
        (choice,) = reply.json()["choices"]
        expected = oracle_logprobs(self._parts.oracle, PROMPT, choice["token_ids"])
        assert choice["token_ids"] == expected.argmax(1).tolist()
        logprobs = choice["logprobs"]["token_logprobs"]
        assert logprobs == pytest.approx(expected.amax(1).tolist(), abs=0.005)
        addresses = reply.headers["x-kvrelay-prefill-chain"].split(",")
        assert reply.headers["x-kvrelay-prefill"] == addresses[-1]
        cached = reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
        return [self.by_address[address] for address in addresses], cached

    def hold(self, stage):
        for node in self.prefills:
            node.backend.stage = stage
            node.gate.clear()

    def release(self):
        for node in self.prefills:
            node.gate.set()

    async def links_at(self, share):
        """Returns the chain and each link's tokens, once each has done that share of its pass."""

        def passes():
            found = [(p, node) for node in self.prefills for p in node.load().passes]
            is_there = len(found) == len(self.prefills) and all(p.share >= share for p, _ in found)
            return is_there and sorted(found, key=lambda each: each[0].end)

        return [(node, each.end - each.begin) for each, node in await until(passes)]


@pytest.fixture
def running(parts, monkeypatch):
    """A context manager, so that one task enters and leaves the nodes' task groups."""
    monkeypatch.setattr("kvrelay.internal.node.snapshot._REFRESH_SECONDS", 0)
    monkeypatch.setattr("kvrelay.internal.node.snapshot._REFRESH_SHARE", 1e9)

    @asynccontextmanager
    async def running(count, **secrets):
        async with AsyncExitStack() as stack:
            mesh = Mesh(parts, stack)
            await mesh.start(count, **secrets)
            stack.callback(mesh.release)
            yield mesh

    return running


@pytest.mark.parametrize("window", [None, 70], indirect=True)
@pytest.mark.parametrize("length", [2, 3, 4])
async def test_a_chain_gives_transformers_tokens_and_computes_each_once(running, length):
    async with running(length) as mesh:
        chain, cached = await mesh.answer()
        assert (len(set(chain)), cached) == (length, 0)
        assert computed(chain) == pytest.approx([499 / length] * length, abs=32)
        assert sum(computed(chain)) == 499
        metrics = Scrape((await mesh.http.get("/metrics")).text)
        assert metrics.sum("kvrelay_prefill_chain_length_sum") == length


@pytest.mark.parametrize("window", [None, 70], indirect=True)
@pytest.mark.parametrize(("length", "holder"), [(2, 1), (3, 1), (4, 3)])
async def test_the_node_that_has_a_prefix_leads_the_chain(running, length, holder):
    async with running(length) as mesh:
        node = mesh.prefills[holder]
        await read_all(prefill([node], prompt=PROMPT[:96] + OTHER[:32], cache_salt=SALT))
        await mesh.shows(lambda nodes: any(each["kv_tokens_cached"] for each in nodes))
        chain, cached = await mesh.answer()
        assert (len(chain), chain[0], cached) == (length, node, 96)
        assert sum(computed(chain)) == 128 + 499 - 96


@pytest.mark.parametrize("lost", [0, 1, 2])
async def test_a_link_that_is_lost_costs_only_its_own_work(running, lost, monkeypatch):
    async def has_failed():
        return Scrape((await mesh.http.get("/metrics")).text).sum("kvrelay_resumptions_total")

    # So that even on a crowded machine, the links have paused when the retry comes.
    monkeypatch.setattr("router.mesh.dispatch.failures._PAUSE_SECONDS", 0.5)
    async with running(3) as mesh:
        mesh.hold(stage=4)
        answer = asyncio.create_task(mesh.answer())
        links = await mesh.links_at(0.8)
        await mesh.shows(lambda nodes: sum(p["share"] for n in nodes for p in n["passes"]) > 2.4)
        victim, _ = links[lost]
        victim.cut()
        await until(has_failed)
        mesh.release()
        chain, cached = await answer
        assert (len(chain), cached) == (3, 0)
        assert victim not in chain
        # Each token has gone through each stage once on the nodes that are left.
        assert sum(node.backend.rows for node in set(chain)) == 499 * STAGES
        await mesh.nodes.freed()


async def test_progress_shows_in_the_stream_and_leaving_frees_every_link(running):
    async with running(3) as mesh:
        mesh.hold(stage=3)
        body = REQUEST | {"stream": True, "return_progress": True}
        async with mesh.http.stream("POST", "/v1/completions", json=body) as reply:
            async for line in reply.aiter_lines():
                if line and json.loads(line[6:])["prompt_progress"]["processed"] == 300:
                    break
        mesh.release()
        await mesh.nodes.freed()
        await until(lambda: not mesh.decode.load().kv_tokens_held)


async def test_links_are_timed_and_used_under_a_token_and_mutual_tls(
    running, tmp_path, monkeypatch
):
    timed, read_filler = [], Links._read_filler

    async def noted(self, address):
        arrivals = await read_filler(self, address)
        timed.append(address)
        return arrivals

    monkeypatch.setattr(Links, "_read_filler", noted)
    files = self_issued(CERTIFICATE_NAME, tmp_path / "mesh")
    tls = dict(zip(("mesh_tls_cert", "mesh_tls_key", "mesh_tls_ca"), files, strict=True))
    async with running(2, mesh_token="secret" * 4, **tls) as mesh:
        await until(lambda: set(timed) == {node.address for node in mesh.prefills})
        chain, _ = await mesh.answer()
        assert len(chain) == 2


async def test_a_node_that_others_cannot_reach_is_found_before_a_prompt_needs_it(running):
    async with running(1) as mesh:
        (node,) = mesh.prefills
        with reserved_port("127.0.0.1") as port:
            request = TimeLinkRequest(address=f"127.0.0.1:{port}")
            await PrefillStub(node.channel).TimeLink(request)
            await mesh.shows(lambda nodes: request.address in nodes[0]["failed_links"])
