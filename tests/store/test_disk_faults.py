"""Writers that are killed, and disks that hang. test_node_faults.py has those that answers show."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

from engine.kv.store import reader, writer
from engine.kv.store.file_format import Entry
from kvrelay.internal.scheduling.cost import Cost
from tests.store.harness import FILE_BYTES, MadeUp, keys_of, running, store_warnings
from tests.store.killed_writers import MAX_FILES, NEW, OLD
from tests.support.scripted import until
from tests.support.waiting import wait_for


@pytest.mark.parametrize("kills", [12, pytest.param(44, marks=pytest.mark.slow)])
async def test_a_writer_that_is_killed_leaves_only_whole_prefixes(tmp_path, caplog, kills):
    command = sys.executable, "-m", "tests.store.killed_writers", tmp_path, str(kills)
    statuses = await asyncio.to_thread(subprocess.check_output, command, text=True)
    assert statuses.split() == [str(-signal.SIGKILL)] * kills

    cut_short = 0
    for folder in tmp_path.iterdir():
        was_writing = (folder / "v1/unfinished").exists()
        cut_short += was_writing
        caplog.clear()
        with running(folder, MAX_FILES) as store:
            old, new = await store.load(OLD), await store.load(NEW)
            assert {entry.key for entry in store.entries()} == {*OLD[:old], *NEW[:new]}
            wait_for(lambda s=store: s.folder.read_usage().size == len(s.entries()) * FILE_BYTES)
            store.save(NEW)
            assert await store.load(NEW) == len(NEW)
        assert ["cut short" in line for line in store_warnings(caplog)] == [True] * was_writing
    assert cut_short


def test_a_slow_disk_drops_writes_and_holds_nobody_up(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_MOST_QUEUED", 3)
    writing, go_on = threading.Event(), threading.Event()

    class Slow(MadeUp):
        def copy(self, entry, sections):
            writing.set()
            return go_on.wait(30) and super().copy(entry, sections)

    with running(tmp_path) as store:
        store.writer.save("first", keys_of(0), Slow())
        assert writing.wait(30)
        for token in range(1, 6):
            store.writer.save(token, keys_of(token), MadeUp())
        store.writer.save(1, keys_of(1, 1), MadeUp())  # it takes the place of that owner's last
        assert (store.status().pending_writes, store.status().dropped_writes) == (4, 2)
        go_on.set()
        store.flush()
        assert len(store.entries()) == 5


@pytest.mark.parametrize(
    ("computes", "behind_seconds", "rests"), [(True, 60, 3), (False, 60, 0), (True, 0, 0)]
)
def test_the_writer_rests_only_beside_a_busy_node_and_while_it_keeps_up(
    tmp_path, monkeypatch, computes, behind_seconds, rests
):
    sleeps = []
    clock = SimpleNamespace(
        monotonic=time.monotonic, thread_time=time.thread_time, sleep=sleeps.append
    )
    monkeypatch.setattr(writer, "time", clock)
    monkeypatch.setattr(writer, "_BEHIND_SECONDS", behind_seconds)
    with running(tmp_path, node_computes=lambda: computes) as store:
        store.save(keys_of(1, 2, 3))
    assert len(sleeps) == rests


async def test_a_read_that_hangs_is_given_up_and_never_writes_to_the_cache(
    tmp_path, monkeypatch, caplog
):
    keys = keys_of(1, 2)
    with running(tmp_path) as store:
        store.save(keys)
        path = store.path(keys, 1)
        content = path.read_bytes()
        path.unlink()
        os.mkfifo(path)  # which blocks its reader until it is written
        memory = np.zeros((2, 512), np.uint8)
        with monkeypatch.context() as patch:
            patch.setattr(reader, "_PATIENCE_SECONDS", 0.05)
            assert await store.reader.load([Entry(keys[1], 1, 0)], lambda _: [memory]) == 1
        assert await store.load(keys[:1]) == 0

        path.write_bytes(content)
        while not await store.load(keys[:1]):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        assert not memory.any()
    assert ["does not answer" in line for line in store_warnings(caplog)] == [True]


async def test_once_every_thread_hangs_no_further_request_waits(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_THREADS", 1)
    keys = keys_of(1)
    go_on = threading.Event()
    with running(tmp_path) as store:
        store.save(keys)
        try:
            with monkeypatch.context() as patch:
                patch.setattr(reader, "_PATIENCE_SECONDS", 0.05)
                patch.setattr(store.reader, "_has", lambda _: go_on.wait(30))
                finds = [store.reader.find(keys, 0, windows_only=False) for _ in range(2)]
                assert await asyncio.gather(*finds) == [0, 0]
                assert await store.load(keys) == 0
                assert store.status().faults == 2  # the third did not wait to time out
        finally:
            go_on.set()
        await until(lambda: store.load(keys))


async def test_a_disk_that_was_slow_is_tried_again(tmp_path):
    cost = Cost(0, 0.001, 0)
    with running(tmp_path) as store:
        store.save(keys_of(1))
        store.reader.byte_seconds = 1.0
        assert not store.worth_loading(range(250), cost)
        store.reader.timed_at -= 3600
        assert store.worth_loading(range(250), cost)
        assert not store.worth_loading(range(0), cost)
        await store.load(keys_of(1))
        assert not store.worth_loading(range(250), cost)
