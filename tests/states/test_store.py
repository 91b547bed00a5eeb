"""Snapshots of recurrent state in the KV store. A restart is a new node."""

import pytest

from tests.engine.harness import slow_but
from tests.states.harness import (
    OTHER,
    PROMPT,
    PROMPT_END,
)
from tests.states.nodes import ask, computed, decoder, prefill_node
from tests.support.scripted import until


@pytest.fixture(params=slow_but(["prefill", "decode"], ["prefill"]))
def restarted(request, engine, check, tmp_path):
    """Answers on new nodes, of which one has the store. Returns the answer's cached tokens."""

    async def restarted(prompt, **fields):
        store = {"kv_store_dir": str(tmp_path)}
        remote = request.param == "prefill"
        async with (
            prefill_node(engine(1), **store if remote else {}) as prefill,
            decoder(engine(0), **{} if remote else store) as decode,
        ):
            answer = await ask(decode, prompt, prefill if remote else None, **fields)
            check(answer, prompt)
            cached = answer.messages[0].cached_tokens
            assert await computed(decode, prefill) == len(prompt) + len(answer.tokens) - 1 - cached
            await until(lambda: not decode.node.unfinished_work())
        return cached

    return restarted


def stored_snapshots(store):
    return {32 * (int(path.stem.split("-")[1]) + 1): path for path in store.glob("v1/*/*/*-1.kv")}


async def test_snapshots_are_restored_from_disk_and_a_bad_one_is_passed_over(restarted, tmp_path):
    assert await restarted(PROMPT, max_tokens=1) == 0
    assert stored_snapshots(tmp_path).keys() == {512, 1024, PROMPT_END}
    assert await restarted(PROMPT, max_tokens=1) == PROMPT_END
    assert await restarted(PROMPT[:700] + OTHER) == 512

    path = stored_snapshots(tmp_path)[PROMPT_END]
    path.write_bytes(path.read_bytes()[:-4] + b"\1\2\3\4")
    assert await restarted(PROMPT) == 1024


async def test_only_the_last_snapshot_of_an_answer_is_stored(engine, tmp_path):
    async with decoder(engine(0), kv_store_dir=str(tmp_path)) as decode:
        await ask(decode, OTHER, max_tokens=150)
        await until(lambda: not decode.node.unfinished_work())
    assert stored_snapshots(tmp_path).keys() == {64, 224}
