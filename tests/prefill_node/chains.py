"""Prefill nodes that serve on loopback, and the calls that chain them."""

import asyncio
import random
import threading
from contextlib import asynccontextmanager
from dataclasses import replace

import grpc
import pytest
import torch
from transformers import DynamicCache

from engine.graph.backend import Capacity, run_whole
from engine.graph.batch import Batch, Entry, SamplingParams
from engine.kv.paged import PagedKv
from engine.kv.transfer.receiver import Receiver
from engine.loading.loader import load_model
from engine.settings import EngineSettings
from kvrelay.v1.prefill_pb2 import ChainLink, PrefillRequest
from kvrelay.v1.prefill_pb2_grpc import PrefillStub
from prefill_node.service import PrefillNode
from prefill_node.settings import PrefillSettings
from tests.support.scripted import until

PROMPT = random.Random(0).choices(range(1000), k=500)
OTHER = random.Random(1).choices(range(1000), k=500)


def load_models(folder):
    settings = EngineSettings(
        model=str(folder),
        dtype="float32",
        max_model_len=512,
        kv_cache_memory_bytes=8 << 20,
        cache_dir=str(folder / "packed"),
        cpus=(0,),
        pin_threads=False,
    )
    return [load_model(settings) for _ in range(4)]


class Gate:
    """An engine's back end, which can be held before a stage: at first, its first attention."""

    def __init__(self, backend):
        self.name, self.program, self.plan = backend.name, backend.program, backend.plan
        self._backend = backend
        self.open = threading.Event()
        self.open.set()
        self.stage = 1
        self.rows = 0  # that it has taken through a stage

    def workspace(self, capacity):
        workspace = self._backend.workspace(capacity)
        run = workspace.run

        def gated(ops, rows, heads):
            if ops.start >= self.plan.stages[self.stage].ops.start:
                assert self.open.wait(30)
            self.rows += len(rows)
            run(ops, rows, heads)

        workspace.run = gated
        return workspace


class Nodes:
    def __init__(self, engines, oracle, stack):
        self._engines, self._oracle, self._stack = engines, oracle, stack
        self._started = []

    async def start(self, count, room=None, **settings):
        return [await self._start(room, settings) for _ in range(count)]

    async def _start(self, room, settings):
        engine = self._engines[len(self._started)]
        budget = engine.budget._replace(tokens=room or engine.budget.tokens)
        gate = Gate(engine.backend)
        engine = replace(engine, backend=gate, budget=budget)
        node = PrefillNode(engine, PrefillSettings(model="", **settings))
        node.backend = gate
        node.gate = gate.open
        node.address = await self._stack.enter_async_context(node.serving("127.0.0.1", 0))
        channel = node.membership.open_channel(node.address)
        node.channel = await self._stack.enter_async_context(channel)
        self._stack.callback(node.gate.set)
        self._started.append(node)
        return node

    async def check(self, call, prompt=PROMPT):
        """Asserts that the call's KV and the token after it are transformers'. Gives its commit."""
        engine, table = self._engines[0], list(range(16))
        kv = PagedKv(engine.cache_spec.without_windows(), len(table))
        receiver = Receiver(kv, table, range(len(prompt)))
        *chunks, last = await read_all(call)
        for message in chunks:
            receiver.write(message.chunk)
        receiver.commit()
        assert last.HasField("commit")

        expected = self._oracle(torch.tensor([[*prompt, 7]]), cache=DynamicCache())
        for layer, theirs in enumerate(expected.past_key_values.layers):
            ours = torch.cat(list(kv.tensor[:, layer]), dim=2)[:, :, : len(prompt)]
            theirs = torch.stack([theirs.keys[0], theirs.values[0]], dim=1)[:, :, :-1]
            torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)
        await self.freed()  # the engine is the first node's too
        batch = Batch([Entry([7], len(prompt), table, SamplingParams())])
        run_whole(engine.backend, engine.backend.workspace(Capacity(1, 1, 1, 1)), batch, kv.tensor)
        assert batch.sampled[0] == expected.logits[0, -1].argmax()
        return last.commit

    async def freed(self):
        def is_free(node):
            status = node.load()
            return not (node.open_calls() or status.request_ids or status.kv_tokens_held)

        await until(lambda: all(map(is_free, self._started)))


def request_for(chain, ends, prompt=PROMPT, **fields):
    *earlier, last = chain
    links = [
        ChainLink(address=node.address, expected=node.identity, end=end)
        for node, end in zip(earlier, ends, strict=True)
    ]
    return PrefillRequest(expected=last.identity, token_ids=prompt, chain=links, **fields)


def send(node, request):
    return PrefillStub(node.channel).Prefill(request, metadata=node.membership.metadata, timeout=30)


def prefill(chain, ends=(), prompt=PROMPT, **fields):
    return send(chain[-1], request_for(chain, ends, prompt, **fields))


async def read_all(call):
    return [message async for message in call]


async def failure(call):
    with pytest.raises(grpc.aio.AioRpcError) as raised:
        await read_all(call)
    return raised.value.code().name, raised.value.details()


def computed(nodes):
    return [node.load().counters.computed_tokens for node in nodes]


async def holding(nodes, tokens):
    await until(lambda: [node.load().kv_tokens_held for node in nodes] == tokens)


@asynccontextmanager
async def cuttable(node):
    """Puts a TCP relay before the node. Yields a function that resets its connections."""
    host, port = node.address.split(":")
    writers = []

    async def pump(reader, writer):
        while data := await reader.read(1 << 16):
            writer.write(data)

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(host, port)
        writers.extend([writer, far_writer])
        pumps = pump(reader, far_writer), pump(far_reader, writer)
        await asyncio.gather(*pumps, return_exceptions=True)

    def cut():
        for writer in writers:
            writer.transport.abort()

    async with await asyncio.start_server(relay, host, 0) as server:
        node.address = f"{host}:{server.sockets[0].getsockname()[1]}"
        yield cut
