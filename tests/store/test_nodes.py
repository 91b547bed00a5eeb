"""Real nodes with stores, over gRPC. A restart is a new node, with nothing in its memory."""

import asyncio
import errno
import functools
import hashlib
import os
import random
import shutil
import threading
from contextlib import asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

import grpc
import pytest

from decode_node.rpc.service import DecodeNode
from decode_node.settings import DecodeSettings
from engine.kv.store import lru_files, views
from engine.loading.loader import load_model
from engine.settings import DeviceSettings
from kvrelay.internal.errors import SetupError
from kvrelay.internal.net.rpc import open_channel
from kvrelay.v1.decode_pb2 import DecodeRequest, Interruption, PrefillTarget
from kvrelay.v1.decode_pb2_grpc import DecodeStub
from kvrelay.v1.prefill_pb2 import ChainLink, PrefillRequest
from kvrelay.v1.prefill_pb2_grpc import PrefillStub
from prefill_node.service import PrefillNode
from prefill_node.settings import PrefillSettings
from tests.mesh.tiny import assert_agrees, prompt_of
from tests.store.harness import store_warnings
from tests.support.checkpoints import QUICK_VOCABULARY, load_oracle, save_tiny
from tests.support.scripted import until
from tests.support.serve import Answer, router

DOCUMENT = prompt_of(200)
STORED = 192  # its whole blocks
ROLES = ["prefill", "decode"]
SALT = hashlib.sha256(b'["", ""]').digest()  # as a router makes it, with no key and no cache_salt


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


def hits(node):
    counters = node.load().counters
    return counters.memory_hit_tokens, counters.disk_hit_tokens, counters.peer_hit_tokens


def files_of(store):
    return sorted(store.glob("v1/*/*/*.kv"), key=lambda path: int(path.stem.split("-")[1]))


@pytest.fixture(scope="module")
def check(quick_model):
    return functools.partial(assert_agrees, load_oracle(quick_model))


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    shape = {"num_hidden_layers": 6, "sliding_window": 48, "head_dim": 16}
    folder = save_tiny(
        tmp_path_factory.mktemp("gemma"), "gemma3_text", vocab_size=QUICK_VOCABULARY, **shape
    )
    (folder / "tokenizer.json").write_text("{}")
    return folder


@pytest.mark.parametrize("writer", ROLES)
@pytest.mark.parametrize("loader", ROLES)
async def test_after_a_restart_the_answer_is_the_one_from_memory(
    quick_model, tmp_path, check, writer, loader
):
    question = DOCUMENT + prompt_of(9, seed=1)
    async with with_store(writer, quick_model, tmp_path) as mesh:
        assert (await mesh.ask(DOCUMENT)).cached == 0
        from_memory = await mesh.ask(question)
        await until(lambda: hits(mesh.node) == (STORED, 0, 0))
    async with with_store(loader, quick_model, tmp_path) as mesh:
        from_disk = await mesh.ask(question)
        await until(lambda: hits(mesh.node) == (0, STORED, 0))
        assert mesh.node.load().counters.computed_tokens < 32
    assert from_disk.cached == STORED
    assert from_disk == from_memory or writer != loader
    check(question, from_disk)


@pytest.mark.parametrize("role", ROLES)
async def test_a_load_adds_to_what_memory_has(quick_model, tmp_path, check, role):
    await ask_after_restart(role, quick_model, tmp_path)
    async with with_store(role, quick_model, tmp_path) as mesh:
        await mesh.ask(DOCUMENT[:70] + prompt_of(100, seed=2))
        check(DOCUMENT, await mesh.ask(DOCUMENT))
        await until(lambda: hits(mesh.node) == (64, STORED, 0))


async def test_what_a_conversation_grew_on_a_decode_node_is_kept(quick_model, tmp_path, check):
    async with (
        start("prefill", engine_of(quick_model), tmp_path) as prefill,
        start("decode", engine_of(quick_model, 1), tmp_path) as decode,
    ):
        answer = await generate(decode, DOCUMENT, prefill, max_tokens=100)
    written = sum(node.load().store.written_bytes for node in (prefill, decode))
    assert written == sum(path.stat().st_size for path in files_of(tmp_path))  # none of it twice
    next_turn = [*DOCUMENT, *answer.tokens, 7]
    check(next_turn, answer := await ask_after_restart("prefill", quick_model, tmp_path, next_turn))
    assert answer.cached == 288


async def test_windows_load_on_either_node_and_a_decode_node_stores_just_what_it_got(
    windowed, tmp_path
):
    check = functools.partial(assert_agrees, load_oracle(windowed))
    whole, partial = tmp_path / "prefill", tmp_path / "decode"
    async with (
        start("prefill", engine_of(windowed), whole) as prefill,
        start("decode", engine_of(windowed, 1), partial) as decode,
    ):
        await generate(decode, DOCUMENT, prefill)
    assert (len(files_of(whole)), len(files_of(partial))) == (6 + 6, 6 + 2)
    shorter = DOCUMENT[:130]
    for role, store, prompt, cached in [
        ("prefill", whole, DOCUMENT, STORED),
        ("decode", whole, shorter, 128),
        ("decode", partial, DOCUMENT, STORED),
        ("decode", partial, shorter, 0),
    ]:
        check(prompt, answer := await ask_after_restart(role, windowed, store, prompt))
        assert answer.cached == cached


async def test_a_prefix_on_one_nodes_disk_serves_another(quick_model, tmp_path, check):
    await ask_after_restart("prefill", quick_model, tmp_path / "a")
    prompt = DOCUMENT + prompt_of(100, seed=3)
    async with (
        start("prefill", engine_of(quick_model), tmp_path / "a") as holder,
        start("prefill", engine_of(quick_model, 1), tmp_path / "b") as other,
        start("decode", engine_of(quick_model, 2)) as decode,
    ):
        check(prompt, await generate(decode, prompt, holder, other, ends=[STORED]))
        assert (hits(holder), hits(other)) == ((0, STORED, 0), (0, 0, STORED))
        assert holder.load().counters.computed_tokens == 0
    assert len(files_of(tmp_path / "b")) == 9


@pytest.mark.parametrize("role", ROLES)
async def test_requests_that_come_together_or_leave_in_mid_load_hold_nothing(
    quick_model, tmp_path, check, role
):
    await ask_after_restart(role, quick_model, tmp_path)
    prompts = [DOCUMENT + prompt_of(5, seed) for seed in range(3)]
    async with with_store(role, quick_model, tmp_path) as mesh:
        reader = mesh.node._store.reader
        loading = asyncio.Event()

        async def hang(*_):
            loading.set()
            await asyncio.Future()

        reader.load = hang
        leaver = asyncio.create_task(mesh.ask(DOCUMENT))
        await loading.wait()
        del reader.load
        leaver.cancel()
        answers = await asyncio.gather(*map(mesh.ask, prompts))
        await until(lambda: not (mesh.node.load().kv_tokens_held or mesh.node.load().request_ids))
    for prompt, answer in zip(prompts, answers, strict=True):
        check(prompt, answer)
        assert answer.cached == STORED


@pytest.mark.parametrize("role", ROLES)
async def test_a_block_that_is_evicted_in_mid_copy_is_not_stored(
    quick_model, tmp_path, monkeypatch, role
):
    copying, go_on = threading.Event(), threading.Event()

    def copy_late(view, sections, copy_out=views.copy_out):
        copying.set()
        go_on.wait(60)
        copy_out(view, sections)

    monkeypatch.setattr(views, "copy_out", copy_late)
    monkeypatch.setattr("prefill_node.runner._LINGERING_BYTES", 0)
    async with with_store(role, quick_model, tmp_path, room=512) as mesh:
        try:
            await mesh.ask(DOCUMENT)
            await until(copying.is_set)
            await mesh.ask(prompt_of(500, seed=6))  # which needs all of the cache
            await mesh.ask(prompt_of(500, seed=7))
        finally:
            go_on.set()
    assert (await ask_after_restart(role, quick_model, tmp_path)).cached == 0


async def test_a_prefill_node_that_began_to_drain_during_its_look_turns_the_call_away(
    quick_model, tmp_path
):
    async with start("prefill", engine_of(quick_model), tmp_path) as node:

        async def find(*_, **__):
            await node.begin_drain()
            return 0

        node._store.reader.find = find
        async with open_channel(node.address) as channel:
            request = PrefillRequest(expected=node.identity, token_ids=DOCUMENT)
            with pytest.raises(grpc.aio.AioRpcError, match="draining"):
                await PrefillStub(channel).Prefill(request).read()


async def test_a_drain_moves_a_request_that_waits_for_room_to_load(quick_model, tmp_path):
    other = prompt_of(400, seed=8)
    for prompt in (DOCUMENT, other):
        await ask_after_restart("decode", quick_model, tmp_path, prompt)
    async with (
        start("decode", engine_of(quick_model), tmp_path, room=512) as node,
        open_channel(node.address) as channel,
    ):

        def ask(prompt):
            fields = {"prompt_token_ids": prompt, "max_tokens": 1, "sampling": {"top_p": 1}}
            return DecodeStub(channel).Generate(DecodeRequest(expected=node.identity, **fields))

        node._store.reader.load = lambda *_: asyncio.Future()
        holder = ask(other)  # whose load never ends
        await until(lambda: node.load().kv_tokens_held)
        waiter = ask(DOCUMENT)
        await until(lambda: node._core.pages.scheduler.waiting)
        await node.begin_drain()
        try:
            response = await asyncio.wait_for(waiter.read(), 30)
        finally:
            holder.cancel()
            waiter.cancel()
    assert response.interruption.cause == Interruption.CAUSE_DRAINING


def flip_a_bit(path, seeded):
    data = bytearray(path.read_bytes())
    data[seeded.randrange(len(data))] ^= 1 << seeded.randrange(8)
    path.write_bytes(data)


def cut(path, seeded):
    os.truncate(path, seeded.randrange(path.stat().st_size))


def swap(path, seeded):
    shutil.copy(files_of(path.parents[3])[0], path)


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize("harm", [flip_a_bit, cut, swap])
async def test_damaged_files_are_computed_and_written_again(
    quick_model, tmp_path, check, caplog, role, harm
):
    await ask_after_restart(role, quick_model, tmp_path)
    seeded = random.Random(role + harm.__name__)
    blocks = seeded.sample(range(1, 6), 2)
    for block in blocks:
        harm(files_of(tmp_path)[block], seeded)
    for cached in (32 * min(blocks), STORED):
        check(DOCUMENT, answer := await ask_after_restart(role, quick_model, tmp_path))
        assert answer.cached == cached
    assert ["damaged" in line for line in store_warnings(caplog)] == [True]


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize(("number", "file"), [(errno.ENOSPC, "unfinished"), (errno.EROFS, "")])
async def test_a_full_or_read_only_disk_still_serves(
    quick_model, tmp_path, check, caplog, monkeypatch, role, number, file
):
    def refusing(path, flags, open_private=lru_files.open_private):
        if str(path).endswith(file):
            raise OSError(number, os.strerror(number))
        return open_private(path, flags)

    await ask_after_restart(role, quick_model, tmp_path)
    monkeypatch.setattr(lru_files, "open_private", refusing)
    async with with_store(role, quick_model, tmp_path) as mesh:
        for seed in range(3):
            prompt = DOCUMENT + prompt_of(64, seed=10 + seed)
            check(prompt, answer := await mesh.ask(prompt))
            assert answer.cached == STORED
        await until(lambda: not mesh.node.unfinished_work())
        assert os.strerror(number) in mesh.node.load().store.failure
        monkeypatch.undo()
        await mesh.ask(prompt)
    assert (len(files_of(tmp_path)), mesh.node.load().store.failure) == (8, "")
    assert [os.strerror(number) in line for line in store_warnings(caplog)] == [True]


@pytest.mark.parametrize("role", ROLES)
async def test_a_folder_that_is_deleted_starts_again(quick_model, tmp_path, check, caplog, role):
    store = tmp_path / "store"
    await ask_after_restart(role, quick_model, store)
    async with with_store(role, quick_model, store) as mesh:
        await until(lambda: mesh.node._store.keys.copy() and not mesh.node.unfinished_work())
        shutil.rmtree(store)
        await until(lambda: not mesh.node._store.keys.copy())
        check(DOCUMENT, answer := await mesh.ask(DOCUMENT))
    assert (answer.cached, len(files_of(store))) == (0, 6)
    assert ["was deleted" in line for line in store_warnings(caplog)] == [True]


async def test_nothing_else_gets_a_hit_and_the_same_flags_always_do(quick_model, tmp_path):
    async def cached(model=quick_model, **flags):
        return (await ask_after_restart("decode", model, store, **flags)).cached

    store = tmp_path / "store"
    revision = shutil.copytree(quick_model, tmp_path / "revision")
    weights = bytearray((revision / "model.safetensors").read_bytes())
    weights[-4] ^= 1
    (revision / "model.safetensors").write_bytes(weights)
    rope = '{"rope_scaling": {"rope_type": "linear", "factor": 2.0}}'
    others = [
        {"load_format": "dummy"},
        {"dtype": "bfloat16"},
        {"quantization": "int8"},
        {"quantization": "int4"},
        {"kv_cache_dtype": "int8"},
        {"hf_overrides": rope},
    ]

    assert await cached() == 0
    assert await cached(revision) == await cached(kv_wire_dtype="int8") == 0
    for flags in others:
        cold = await ask_after_restart("decode", quick_model, store, engine_flags=flags)
        again = await ask_after_restart("decode", quick_model, store, engine_flags=flags)
        assert (cold.cached, again.cached, again.tokens) == (0, STORED, cold.tokens), flags
    assert await cached(engine_flags={"kernels": "reference"}) == STORED
    async with with_store("decode", quick_model, store) as mesh:
        assert (await mesh.ask(DOCUMENT, cache_salt=b"other")).cached == 0


async def test_kv_of_another_precision_is_not_stored_nor_what_rests_on_it(quick_model, tmp_path):
    async with (
        start("prefill", engine_of(quick_model, quantization="int8")) as rough,
        start("prefill", engine_of(quick_model), tmp_path) as link,
        start("decode", engine_of(quick_model, 1), tmp_path) as decode,
    ):
        await generate(decode, DOCUMENT[:70], link)
        await generate(decode, DOCUMENT, rough, link, ends=[128], max_tokens=40)
        await generate(decode, DOCUMENT + prompt_of(80, seed=4))
        await generate(decode, DOCUMENT[:170] + prompt_of(80, seed=5), link)
    assert len(files_of(tmp_path)) == 2


async def test_ten_times_the_documents_that_fit_are_each_computed_once(
    quick_model, tmp_path, check
):
    documents = [prompt_of(481, seed) for seed in range(20)]  # each node has room for one
    async with (
        start("prefill", engine_of(quick_model), tmp_path / "a", room=512) as one,
        start("prefill", engine_of(quick_model, 1), tmp_path / "b", room=512) as other,
        start("decode", engine_of(quick_model, 2), enable_prefix_caching=False) as decode,
    ):
        for index, document in enumerate(documents):
            await generate(decode, document, [one, other][index % 2], cache_salt=SALT)

        def ask_again():
            addresses = [one.address, other.address], [decode.address]
            with router(quick_model, *addresses, "--disaggregate=always") as mesh:
                return [mesh.generate(each, max_tokens=2, cache_salt="") for each in documents]

        await until(lambda: not (one.unfinished_work() or other.unfinished_work()))
        answers = await asyncio.to_thread(ask_again)
        assert sum(node.load().counters.computed_tokens for node in (one, other)) == 20 * 480
    assert {answer.cached for answer in answers} == {480}
    check(documents[0], answers[0])


def test_a_store_that_cannot_work_is_refused_by_name(quick_model, tmp_path):
    (tmp_path / "file").touch()
    for flags in (
        {"kv_store_dir": f"{tmp_path}/file"},
        {"kv_store_dir": str(tmp_path), "kv_store_bytes": 200},
        {"kv_store_dir": str(tmp_path), "enable_prefix_caching": False},
    ):
        with pytest.raises(SetupError, match="--kv-store-dir"):
            PrefillNode(engine_of(quick_model), PrefillSettings(model="", **flags))
