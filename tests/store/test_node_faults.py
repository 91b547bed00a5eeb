"""A damaged, full or deleted store costs hits, and never an answer."""

import errno
import os
import random
import shutil

import pytest

from engine.kv.store import lru_files
from kvrelay.internal.errors import SetupError
from prefill_node.service import PrefillNode
from prefill_node.settings import PrefillSettings
from tests.mesh.tiny import prompt_of
from tests.store.harness import store_warnings
from tests.store.nodes import (
    DOCUMENT,
    ROLES,
    STORED,
    ask_after_restart,
    engine_of,
    files_of,
    with_store,
)
from tests.support.scripted import until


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


def test_a_store_that_cannot_work_is_refused_by_name(quick_model, tmp_path):
    (tmp_path / "file").touch()
    for flags in (
        {"kv_store_dir": f"{tmp_path}/file"},
        {"kv_store_dir": str(tmp_path), "kv_store_bytes": 200},
        {"kv_store_dir": str(tmp_path), "enable_prefix_caching": False},
    ):
        with pytest.raises(SetupError, match="--kv-store-dir"):
            PrefillNode(engine_of(quick_model), PrefillSettings(model="", **flags))
