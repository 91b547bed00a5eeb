"""Starts real nodes with stores. A restart is a new node, with nothing in its memory."""

import functools
from contextlib import asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

from decode_node.rpc.service import DecodeNode
from decode_node.settings import DecodeSettings
from engine.loading.loader import load_model
from engine.settings import DeviceSettings
from kvrelay.internal.net.rpc import open_channel
from kvrelay.v1.decode_pb2 import DecodeRequest, PrefillTarget
from kvrelay.v1.decode_pb2_grpc import DecodeStub
from kvrelay.v1.prefill_pb2 import ChainLink
from prefill_node.service import PrefillNode
from prefill_node.settings import PrefillSettings
from tests.mesh.tiny import prompt_of
from tests.support.scripted import until
from tests.support.serve import Answer

DOCUMENT = prompt_of(200)
STORED = 192  # its whole blocks
ROLES = ["prefill", "decode"]


@functools.cache
def engine_of(folder, copy=0, **flags):
    """Nodes that run at once need a copy each."""
    usual = {"dtype": "float32", "max_model_len": 512, "kv_cache_memory_bytes": 8 << 20}
    placed = {"cpus": (0,), "pin_threads": False, "device": "cpu"}
    return load_model(DeviceSettings(model=str(folder), **placed, **usual | flags))


@asynccontextmanager
async def start(role, engine, store=None, room=None, **flags):
    """Serves a node, and lets it finish its writes at the end, as a drain does."""
    engine = replace(engine, budget=engine.budget._replace(tokens=room or engine.budget.tokens))
    flags |= {"model": "", "kv_store_dir": store and str(store)}
    if role == "prefill":
        node = PrefillNode(engine, PrefillSettings(**flags))
    else:
        node = DecodeNode(engine, DecodeSettings(**flags, max_num_seqs=4))
    async with node.serving("127.0.0.1", 0) as node.address:
        yield node
        await until(lambda: not node.unfinished_work())


async def generate(decode, prompt, *chain, ends=(), **fields):
    """Asks a decode node, which gets the KV from the chain of prefill nodes, if there is one."""
    fields = {"max_tokens": 4, "sampling": {"top_p": 1}, "top_logprobs": 0} | fields
    if chain:
        *links, last = chain
        fields["prefill"] = PrefillTarget(address=last.address, expected=last.identity)
        for link, end in zip(links, ends, strict=True):
            fields["prefill"].chain.append(
                ChainLink(address=link.address, expected=link.identity, end=end)
            )
    request = DecodeRequest(expected=decode.identity, prompt_token_ids=prompt, **fields)
    async with open_channel(decode.address) as channel:
        responses = [each async for each in DecodeStub(channel).Generate(request)]
    assert not any(each.HasField("interruption") for each in responses)
    tokens = [token for each in responses for token in each.tokens.token_ids]
    logprobs = [entry for each in responses for entry in each.tokens.logprobs]
    return Answer(tokens, logprobs, "", responses[0].tokens.cached_tokens)


@asynccontextmanager
async def with_store(role, model, store, engine_flags=None, **flags):
    """Yields a node of that role, and `ask`, which goes through it. No other node caches."""
    async with start(role, engine_of(model, **engine_flags or {}), store, **flags) as node:
        if role == "decode":
            yield SimpleNamespace(node=node, ask=functools.partial(generate, node))
            return
        engine = engine_of(model, 1, **engine_flags or {})
        async with start("decode", engine, enable_prefix_caching=False) as decode:
            yield SimpleNamespace(node=node, ask=lambda p, **f: generate(decode, p, node, **f))


async def ask_after_restart(role, model, store, prompt=DOCUMENT, **flags):
    async with with_store(role, model, store, **flags) as mesh:
        return await mesh.ask(prompt)


def files_of(store):
    return sorted(store.glob("v1/*/*/*.kv"), key=lambda path: int(path.stem.split("-")[1]))
