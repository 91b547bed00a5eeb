"""What else may happen while a node loads or stores: a cancel, an eviction or a drain."""

import asyncio
import threading

import grpc
import pytest

from engine.kv.store import views
from kvrelay.internal.net.rpc import open_channel
from kvrelay.v1.decode_pb2 import DecodeRequest, Interruption
from kvrelay.v1.decode_pb2_grpc import DecodeStub
from kvrelay.v1.prefill_pb2 import PrefillRequest
from kvrelay.v1.prefill_pb2_grpc import PrefillStub
from tests.mesh.tiny import prompt_of
from tests.store.nodes import (
    DOCUMENT,
    ROLES,
    STORED,
    ask_after_restart,
    engine_of,
    start,
    with_store,
)
from tests.support.scripted import until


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
