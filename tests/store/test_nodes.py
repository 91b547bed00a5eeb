"""Which requests find their KV in a store, between real nodes over gRPC."""

import asyncio
import functools
import hashlib
import shutil

import pytest

from tests.mesh.tiny import assert_agrees, prompt_of
from tests.store.nodes import (
    DOCUMENT,
    ROLES,
    STORED,
    ask_after_restart,
    engine_of,
    files_of,
    generate,
    start,
    with_store,
)
from tests.support.models.checkpoints import QUICK_VOCABULARY, load_oracle, save_tiny
from tests.support.scripted import until
from tests.support.serve import router

SALT = hashlib.sha256(b'["", ""]').digest()  # as a router makes it, with no key and no cache_salt


def hits(node):
    counters = node.load().counters
    return counters.memory_hit_tokens, counters.disk_hit_tokens, counters.peer_hit_tokens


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
