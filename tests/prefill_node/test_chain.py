"""Chains of real nodes over loopback gRPC, in float32. Each node has an engine of its own."""

import asyncio
import itertools
from contextlib import AsyncExitStack, asynccontextmanager

import grpc
import pytest

from engine.kv.transfer import sender
from kvrelay.internal.net.membership import CERTIFICATE_NAME
from kvrelay.internal.node.failed_links import failed_link_of
from prefill_node.chain import Upstream
from tests.prefill_node.chains import (
    OTHER,
    PROMPT,
    Nodes,
    computed,
    cuttable,
    failure,
    holding,
    load_models,
    prefill,
    read_all,
    request_for,
    send,
)
from tests.support.certificates import self_issued
from tests.support.models.checkpoints import add_tokenizer, load_oracle, save_tiny
from tests.support.scripted import until

ENDS = {2: [290], 3: [128, 333], 4: [1, 200, 499]}
LAYERS = 3


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Four engines and transformers' model, for full attention and for sliding windows."""
    folders = {
        window: add_tokenizer(
            save_tiny(tmp_path_factory.mktemp("model"), "mistral", sliding_window=window)
        )
        for window in (None, 70)
    }
    return {name: (load_models(folder), load_oracle(folder)) for name, folder in folders.items()}


@pytest.fixture
def window():
    return None


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """So that a layer travels in several."""
    monkeypatch.setattr(sender, "_CHUNK_BYTES", 16 << 10)


@pytest.fixture
def mesh(models, window):
    """A context manager, so that one task enters and leaves the nodes' task groups."""

    @asynccontextmanager
    async def running():
        async with AsyncExitStack() as stack:
            yield Nodes(*models[window], stack)

    return running


@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize("length", ENDS)
async def test_each_link_computes_its_range_and_the_kv_is_the_whole_prompts(mesh, length):
    async with mesh() as nodes:
        chain = await nodes.start(length)
        commit = await nodes.check(prefill(chain, ENDS[length]))
        assert computed(chain) == [b - a for a, b in itertools.pairwise([0, *ENDS[length], 500])]
        assert commit.cached_tokens == 0
        # The last link keeps all of it.
        assert (await nodes.check(prefill(chain[-1:]))).cached_tokens == 480


@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize(
    ("link", "cached", "work"),
    [
        (0, 64, [64, 205, 167]),
        (0, 256, [0, 205, 167]),
        (1, 64, [128, 205, 167]),
        (1, 256, [0, 77, 167]),
        (2, 256, [128, 205, 167]),
        (2, 384, [0, 0, 116]),
    ],
)
async def test_a_prefix_that_a_link_has_cached_is_reused(mesh, link, cached, work):
    async with mesh() as nodes:
        chain = await nodes.start(3)
        # With another ending, so that the prefix is copied to a new slot.
        await read_all(prefill([chain[link]], prompt=PROMPT[:cached] + OTHER[:64]))
        before = computed(chain)
        commit = await nodes.check(prefill(chain, ENDS[3]))
        assert [b - a for a, b in zip(before, computed(chain), strict=True)] == work
        assert commit.cached_tokens == min(cached, [128, 333, 500][link])


async def test_a_link_is_not_sent_what_it_has_cached(mesh):
    async with mesh() as nodes:
        first, last = await nodes.start(2)
        await read_all(prefill([last], prompt=PROMPT[:256]))
        await nodes.check(prefill([first, last], [290]))
        assert first.load().counters.kv_bytes == (290 - 256) * LAYERS * 2 * 2 * 16 * 4


async def test_a_layer_passes_down_the_chain_before_the_first_link_has_the_next(mesh):
    async with mesh() as nodes:
        chain = await nodes.start(3)
        chain[0].gate.clear()
        async for message in prefill(chain, ENDS[3]):
            assert message.chunk.layer == 0
            if message.chunk.positions.end == 500:
                break
        assert computed(chain) == [0, 0, 0]


async def test_a_link_passes_on_a_layer_before_it_has_computed_its_own_part(mesh):
    async with mesh() as nodes:
        first, last = await nodes.start(2)
        last.gate.clear()
        async for message in prefill([first, last], [290]):
            if message.chunk.layer == 1:
                assert message.chunk.positions.end <= 290
                break
        assert computed([last]) == [0]


async def test_a_pass_that_waits_for_its_link_lets_a_later_one_run(mesh):
    async with mesh() as nodes:
        first, last = await nodes.start(2)
        first.gate.clear()
        waiting = prefill([first, last], [290], priority=-1)
        await holding([first, last], [290, 500])
        assert (await read_all(prefill([last], prompt=OTHER)))[-1].HasField("commit")
        first.gate.set()
        await nodes.check(waiting)


@pytest.fixture
def calls_wait_for_both_slots(monkeypatch):
    """Holds each call to a link until two are due, so that both chains have a slot by then."""
    fetch, both = Upstream.fetch, asyncio.Barrier(2)

    async def held(self, *arguments):
        await both.wait()
        return await fetch(self, *arguments)

    monkeypatch.setattr(Upstream, "fetch", held)


@pytest.mark.usefixtures("calls_wait_for_both_slots")
@pytest.mark.parametrize("other", [OTHER, PROMPT], ids=["two prompts", "one prompt"])
async def test_chains_that_cross_both_finish(mesh, other):
    async with mesh() as nodes:
        a, b = await nodes.start(2)
        one, two = prefill([a, b], [290]), prefill([b, a], [290], other)
        await asyncio.gather(nodes.check(one), nodes.check(two, other))


@pytest.mark.usefixtures("calls_wait_for_both_slots")
async def test_of_chains_that_cross_on_full_nodes_one_is_refused_and_one_finishes(mesh):
    async with mesh() as nodes:
        a, b = await nodes.start(2, room=512)
        one = prefill([a, b], [290], request_id="1")
        code, details = await failure(prefill([b, a], [290], OTHER, request_id="2"))
        assert code == "ABORTED"
        assert f"{b.address} failed: RESOURCE_EXHAUSTED: The KV cache is full" in details
        await nodes.check(one)


async def test_cancelling_frees_every_link(mesh):
    async with mesh() as nodes:
        chain = await nodes.start(3)
        chain[0].gate.clear()
        call = prefill(chain, ENDS[3])
        await holding(chain, [128, 333, 500])
        assert [node.load().coming[0].fetching for node in chain] == [False, True, True]
        call.cancel()
        await until(lambda: not any(node.open_calls() for node in chain))
        chain[0].gate.set()
        await nodes.freed()
        # They pause, for a retry. Only the first has all that it needs to go on for a follower.
        assert [node.load().kv_tokens_cached for node in chain] == [128, 333, 500]
        assert [len(node.load().coming) for node in chain] == [1, 0, 0]
        await nodes.check(prefill(chain, ENDS[3]))


async def test_a_links_death_is_named_and_nothing_is_cached(mesh):
    async with mesh() as nodes:
        first, middle, last = await nodes.start(3)
        first.gate.clear()
        async with cuttable(first) as cut:
            call = prefill([first, middle, last], ENDS[3])
            await call.read()
            cut()
            with pytest.raises(grpc.aio.AioRpcError) as raised:
                while await call.read() is not grpc.aio.EOF:
                    pass
        assert raised.value.code().name == "ABORTED"
        assert f"The link at {first.address} failed: UNAVAILABLE" in raised.value.details()
        assert failed_link_of(raised.value) == first.address
        first.gate.set()
        await nodes.freed()
        assert (await nodes.check(prefill([middle, last], [290]))).cached_tokens == 0


def without_commit(messages):
    return messages[:-1]


def with_early_commit(messages):
    return [*messages[:-2], messages[-1]]


def with_bad_checksum(messages):
    messages[-2].chunk.checksum ^= 1
    return messages


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (without_commit, "ended without a commit"),
        (with_early_commit, "before all of the KV"),
        (with_bad_checksum, "fails its checksum"),
    ],
)
async def test_a_bad_transfer_fails_the_call_and_is_not_cached(mesh, spoil, reason):
    async with mesh() as nodes:
        first, last = await nodes.start(2)
        responses = first._responses

        async def spoiled(*arguments):
            for message in spoil([each async for each in responses(*arguments)]):
                yield message
            await asyncio.sleep(0.1)  # in which the last link could finish its own part

        first._responses = spoiled
        code, details = await failure(prefill([first, last], [290]))
        assert code == "ABORTED"
        assert reason in details
        await nodes.freed()
        assert (await nodes.check(prefill([last]))).cached_tokens == 0


async def test_a_link_that_has_restarted_is_named(mesh):
    async with mesh() as nodes:
        first, last = await nodes.start(2)
        request = request_for([first, last], [290])
        request.chain[0].expected.boot_id = "an earlier one"
        code, details = await failure(send(last, request))
        assert code == "ABORTED"
        assert f"{first.address} failed: FAILED_PRECONDITION" in details


@pytest.mark.parametrize("guard", ["token", "tls"])
async def test_links_call_each_other_as_members_of_the_mesh(mesh, guard, tmp_path):
    def secrets(name):
        if guard == "token":
            return {"mesh_token": name * 8}
        files = self_issued(CERTIFICATE_NAME, tmp_path / name)
        return dict(zip(("mesh_tls_cert", "mesh_tls_key", "mesh_tls_ca"), files, strict=True))

    async with mesh() as nodes:
        chain = await nodes.start(2, **secrets("ours"))
        (stranger,) = await nodes.start(1, **secrets("theirs"))
        await nodes.check(prefill(chain, [290]))
        code, details = await failure(prefill([chain[0], stranger], [290]))
        assert code == "ABORTED"
        assert {"token": "UNAUTHENTICATED", "tls": "UNAVAILABLE"}[guard] in details


async def test_a_malformed_chain_is_refused_before_any_link_is_called(mesh):
    async with mesh() as nodes:
        a, b, c = await nodes.start(3)
        bad_ends = ([0, 100], [100, 100], [200, 100], [100, 500], [100, 501])
        cases = [(request_for([a, b, c], ends), "at least one token") for ends in bad_ends]
        for address in ("", "127.0.0.1", "127.0.0.1:0"):
            cases.append((request_for([a, b, c], [1, 2]), "bad address"))
            cases[-1][0].chain[0].address = address
        cases.append((request_for([a, b, c], [1, 2]), "another model"))
        cases[-1][0].chain[0].expected.fingerprint.weights = "other"
        for request, reason in cases:
            code, details = await failure(send(c, request))
            assert code == "INVALID_ARGUMENT"
            assert reason in details
        assert [node.load().counters.progress for node in (a, b, c)] == [0, 0, 0]
