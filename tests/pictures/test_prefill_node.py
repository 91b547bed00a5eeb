"""A prefill node's part in pictures, over gRPC on loopback."""

import asyncio
import json
import threading
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest
import torch
from transformers import DynamicCache

from engine.kv.paged import PagedKv
from engine.kv.transfer.receiver import Receiver
from engine.loading.loader import load_model
from engine.loading.opened_model import OpenedModel
from kvrelay.internal.pictures.picture import Picture
from prefill_node import pictures as pictures_module
from prefill_node.service import PrefillNode
from prefill_node.settings import PrefillSettings
from tests.pictures.harness import VISION, as_chat, noise, user
from tests.prefill_node.chains import failure, prefill, read_all
from tests.support.scripted import until

FIRST, SECOND = noise(200, 100), noise(200, 100, seed=1)


def settings_for(folder, **flags):
    sizes = {"max_model_len": 1024, "kv_cache_memory_bytes": 8 << 20}
    usual = {
        "dtype": "float32",
        "cpus": (0,),
        "pin_threads": False,
        "cache_dir": str(folder / "packed"),
    }
    return PrefillSettings(model=str(folder), **sizes | usual | flags)


@pytest.fixture(scope="module")
def engines(tiny_smolvlm):
    return [load_model(settings_for(tiny_smolvlm)) for _ in range(2)]


@pytest.fixture(scope="module")
def encode(model):
    return lambda *parts: model.encode_with_pictures(as_chat([user(*parts)]))


@pytest.fixture
async def start():
    async def started(engine, **flags):
        node = PrefillNode(engine, PrefillSettings(model="", **flags))
        node.address = await stack.enter_async_context(node.serving("127.0.0.1", 0))
        node.channel = await stack.enter_async_context(node.membership.open_channel(node.address))
        return node

    async with AsyncExitStack() as stack:
        yield started


@pytest.fixture
def check(engines, encode, oracle):
    async def checked(chain, *parts, ends=(), **fields):
        """Asserts that the KV is transformers', and returns the commit."""
        tokens, pictures = encode(*parts)
        *chunks, last = await read_all(prefill(chain, ends, tokens, pictures=pictures, **fields))
        kv = PagedKv(engines[0].cache_spec, 32)
        receiver = Receiver(kv, range(32), range(len(tokens)))
        for message in chunks:
            receiver.write(message.chunk)
        expected = oracle.model(**oracle.inputs([user(*parts)]), cache=DynamicCache())
        for layer, theirs in enumerate(expected.past_key_values.layers):
            ours = torch.cat(list(kv.tensor[:, layer]), dim=2)[:, :, : len(tokens)]
            theirs = torch.stack([theirs.keys[0], theirs.values[0]], dim=1)
            torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)
        return last.commit

    return checked


async def encoded(*nodes):
    await until(lambda: not any(node.load().request_ids for node in nodes))
    return [node.load().counters.encoded_pictures for node in nodes]


async def test_a_picture_is_encoded_once_whatever_the_words(engines, start, check):
    node = await start(engines[0])
    await check([node], "No picture.")
    await check([node], FIRST, "What is it?")
    assert (await check([node], FIRST, "Is it red?")).cached_tokens == 128  # within the picture
    await check([node], "Other words first.", FIRST, FIRST)
    assert await encoded(node) == [1]
    assert (await check([node], SECOND, "What is it?")).cached_tokens == 0
    await check([node], FIRST, "What is it?", cache_salt=b"another tenant")
    assert await encoded(node) == [3]


async def test_without_prefix_caching_no_features_are_kept(engines, start, check):
    node = await start(engines[0], enable_prefix_caching=False)
    for _ in range(2):
        await check([node], FIRST, "What is it?")
    assert await encoded(node) == [2]


async def test_each_link_of_a_chain_encodes_its_own_pictures(engines, start, check, encode):
    chain = [await start(engine) for engine in engines]
    tokens, pictures = encode(FIRST, SECOND)
    between = pictures[0].positions.end
    await check(chain, FIRST, SECOND, ends=[between])
    assert await encoded(*chain) == [1, 1]
    code, reason = await failure(prefill(chain, [between - 1], tokens, pictures=pictures))
    assert (code, reason) == ("INVALID_ARGUMENT", "Link 0 of the chain ends inside a picture.")


async def test_text_runs_while_a_picture_is_decoded(engines, start, check, monkeypatch):
    decode, may_end = pictures_module.decode_picture, threading.Event()
    monkeypatch.setattr(pictures_module, "decode_picture", lambda d: may_end.wait(30) and decode(d))
    node = await start(engines[0])
    asked = [asyncio.create_task(check([node], each, priority=-1)) for each in (FIRST, SECOND)]
    await until(lambda: len(node.load().request_ids) == 2)
    await check([node], "No picture.")
    await until(lambda: len(node.load().request_ids) == 2)
    assert node.load().running == 1  # the other takes no room yet
    may_end.set()
    await asyncio.gather(*asked)


async def test_a_short_prompt_overtakes_a_picture_in_the_tower(engines, start, check):
    tower, has_begun, may_end = engines[0].tower, threading.Event(), threading.Event()

    class Endless:
        def encode(self, pixels):
            has_begun.set()
            while not may_end.wait(0.001):
                yield
            return (yield from tower.passes.encode(pixels))

    node = await start(replace(engines[0], tower=replace(tower, passes=Endless())))
    asked = asyncio.create_task(check([node], FIRST, "What is it?"))
    await until(has_begun.is_set)
    await check([node], "No picture.")
    # This one overtakes it too, and takes up the picture where it is.
    urgent = asyncio.create_task(check([node], "Other words first.", FIRST, priority=-1))
    await until(lambda: len(node.load().passes) == 2)
    may_end.set()
    await asyncio.gather(asked, urgent)
    assert await encoded(node) == [1]


async def test_a_bad_picture_fails_its_own_call_alone(engines, start, check, encode):
    node = await start(engines[0])

    async def refusal(**changes):
        tokens, [picture] = encode(FIRST, "What is it?")
        for name, value in changes.items():
            setattr(picture, name, value)
        code, reason = await failure(prefill([node], (), tokens, pictures=[picture]))
        assert code == "INVALID_ARGUMENT"
        return reason

    digest = engines[0].tower.preprocessing.digest_of(Picture(b"text", 200, 100))
    assert "does not match its digest" in await refusal(data=b"text")
    assert "or its tokens" in await refusal(height=200)
    assert "or its tokens" in await refusal(rope_positions=1)
    assert "has no size" in await refusal(height=0)
    assert "another size" in await refusal(height=101)
    assert "cannot be decoded" in await refusal(data=b"text", digest=digest)
    await check([node], FIRST, "What is it?")
    await until(lambda: not node.load().kv_tokens_held)


async def test_a_node_without_a_tower_says_why(engines, start, encode):
    node = await start(replace(engines[0], tower=None, picture_refusal="A reason."))
    tokens, pictures = encode(FIRST)
    _, reason = await failure(prefill([node], (), tokens, pictures=pictures))
    assert reason == "This node takes no pictures. A reason."
    assert not node.load().prefill.HasField("picture_cost")


def with_vision(**changes):
    return json.dumps({"vision_config": VISION | changes})


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"tensor_parallel_size": 2}, "does not run on ranks"),
        ({"language_model_only": True}, "--language-model-only"),
        ({"hf_overrides": with_vision(hidden_act="relu")}, "sets hidden_act"),
        ({"hf_overrides": with_vision(num_hidden_layers=3)}, "lacks the tensor"),
    ],
)
def test_a_tower_that_cannot_run_leaves_the_text_served(tiny_smolvlm, flags, reason):
    model = OpenedModel.of(settings_for(tiny_smolvlm, **flags))
    assert not model.tower and not model.program.inputs
    assert reason in model.picture_refusal


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        ({"kernels": "reference"}, 1e-4),
        ({"dtype": "bfloat16"}, 0.02),
        ({"quantization": "int4"}, 0.05),
    ],
)
def test_the_tower_in_other_precisions(tiny_smolvlm, oracle, flags, tolerance):
    tower = load_model(settings_for(tiny_smolvlm, **flags)).tower
    pieces = tower.passes.encode(tower.preprocessing.processor.pixels(FIRST))
    with pytest.raises(StopIteration) as end:
        while True:
            next(pieces)
    pixels = oracle.inputs([user(FIRST)]).pixel_values
    expected = oracle.model.get_image_features(pixels).pooler_output[0].flatten(0, -2)
    assert (end.value.value - expected).norm() / expected.norm() < tolerance
