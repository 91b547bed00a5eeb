"""Sharing, eviction and announcing, with made-up KV."""

import random
import shutil
import stat
from collections import OrderedDict

from engine.kv.store import lru_files, scanner
from kvrelay.internal.scheduling.stored_prefixes import StoredKeys, StoredPrefixes, short_key
from kvrelay.v1.node_pb2 import StoreStatus
from prefill_node.scheduling.slots import SlotPool
from tests.store.harness import FILE_BYTES, HYBRID, MadeUp, keys_of, running, store_warnings
from tests.support.waiting import wait_for


async def test_documents_share_the_files_of_their_common_prefix(tmp_path):
    with running(tmp_path) as store:
        store.save(keys_of(1, 2, 3))
        store.save(keys_of(1, 2, 4, 5))
        assert store.status().written_bytes == 5 * FILE_BYTES
        assert await store.load(keys_of(1, 2, 4, 6)) == 3


def test_all_is_private_to_its_user(tmp_path):
    with running(tmp_path / "store") as store:
        store.save(keys_of(1))
    modes = {(p.is_dir(), stat.S_IMODE(p.stat().st_mode)) for p in tmp_path.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_nodes_of_one_folder_evict_as_one_lru_list_that_spares_prefixes(tmp_path, monkeypatch):
    monkeypatch.setattr(lru_files, "_MOST_VICTIMS", 8)
    seeded = random.Random(0)
    expected = OrderedDict()  # the next to go first
    with running(tmp_path, 12) as one, running(tmp_path, 12) as other:
        for _ in range(150):
            keys = keys_of(*seeded.choices(range(3), k=seeded.randint(1, 6)))
            seeded.choice([one, other]).save(keys)
            for key in reversed(keys):
                expected[key] = None
                expected.move_to_end(key)
            while len(expected) > 12:
                expected.popitem(last=False)
            assert {entry.key for entry in one.entries()} == set(expected)
        assert one.folder.read_usage().size == 12 * FILE_BYTES
        wait_for(lambda: one.keys.copy() == other.keys.copy() == set(map(short_key, expected)))


async def test_a_lower_cap_and_another_model_evict_only_the_stores_own_files(tmp_path):
    with running(tmp_path) as store:
        store.save(keys_of(1, 2, 3, 4))
    (stranger := store.path(keys_of(1), 0).with_name("notes.kv")).write_text("mine")
    with running(tmp_path, 3, precision="float16/auto/auto") as other:
        assert (await other.load(keys_of(1, 2)), len(other.entries())) == (0, 3)
        other.save(keys_of(7, 8))
    assert sorted(entry.block for entry in store.entries()) == [0, 0, 1]
    assert stranger.exists()


async def test_of_a_prefix_larger_than_the_cap_the_start_is_kept(tmp_path, caplog):
    with running(tmp_path, 3) as store:
        for _ in range(2):
            store.save(keys_of(1, 2, 3, 4, 5))
        assert (await store.load(keys_of(1, 2, 3, 4, 5)), store.status().dropped_writes) == (3, 2)
    assert ["no room" in line for line in store_warnings(caplog)] == [True]


def test_the_store_stops_growing_before_the_disk_is_full(tmp_path, monkeypatch):
    with running(tmp_path) as store:
        store.save(keys_of(1, 2, 3))
        nearly_full = shutil.disk_usage(tmp_path)._replace(total=10**12, free=10**9)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
        store.save(keys_of(4, 5))
        assert {entry.key for entry in store.entries()} == {*keys_of(1), *keys_of(4, 5)}
        status = store.status()
        assert status.limit_bytes == 3 * FILE_BYTES < status.max_bytes


async def test_a_decode_node_needs_only_the_last_window_and_a_prefill_node_all(tmp_path):
    keys = keys_of(*range(8))
    with running(tmp_path, spec=HYBRID) as store:
        store.save(keys, MadeUp(lacks={(1, 1), (2, 1), (6, 1)}))  # a window is two blocks
        assert await store.load(keys) == 1
        found = [await store.reader.find(keys[:n], 0, windows_only=True) for n in range(1, 9)]
        assert found == [1, 1, 1, 1, 5, 6, 6, 6]


def test_totals_that_are_lost_or_wrong_are_counted_again(tmp_path):
    with running(tmp_path) as store:
        store.save(keys_of(1, 2, 3))
    for harm in (
        lambda: store.folder.usage_path.write_bytes(b"x" * 99),
        store.path(keys_of(1, 2, 3), 2).unlink,
    ):
        harm()
        with running(tmp_path) as store:
            wait_for(lambda s=store: s.status().stored_bytes == len(s.entries()) * FILE_BYTES)


def test_an_evicted_slot_keeps_its_unsaved_kv_until_a_pass_needs_the_memory():
    truncated = []
    slots = SlotPool(4, 128, lambda slot, tokens: truncated.append((slot, tokens)))
    first = slots.allocate(128, keys_of(1, 2, 3, 4))
    unsaved = slots.begin_save(first, 4)
    slots.insert_prefix(first, keys_of(1, 2, 3, 4))
    slots.free(first)

    second = slots.allocate(128, keys_of(1, 5, 6, 7))  # it would overwrite a slot that is saved
    slots.end_lingering(untouched_tokens=128)
    assert (second.slot is first.slot, unsaved.blocks, truncated) == (False, 4, [])
    assert slots.match_prefix(keys_of(1)) == 0
    slots.end_lingering(untouched_tokens=127)
    assert (unsaved.blocks, truncated) == (0, [(first.slot.index, 0)])


def test_a_large_store_announces_its_landmarks(tmp_path, monkeypatch):
    keys = keys_of(*range(20))
    with running(tmp_path) as store:
        store.save(keys)
    for most, matched in ((100, 20), (10, 16)):
        monkeypatch.setattr(scanner, "_MOST_EXACT_BLOCKS", most)
        known = StoredPrefixes()
        with running(tmp_path) as store:
            known.update(StoreStatus(added=wait_for(store.keys.copy)))
        assert known.match_prefix([*keys, *keys_of(7)]) == matched


def test_a_status_stays_small_and_a_stream_of_them_tells_everything():
    seeded = random.Random(0)
    keys = StoredKeys()
    keys.update(added=[seeded.getrandbits(64) for _ in range(1_000_000 // 8)])
    heard = set()
    with keys.watch() as write_changes:
        has_more = True
        while has_more:
            keys.update(added=[seeded.getrandbits(64)], removed=[next(iter(heard), 0)])
            status = StoreStatus()
            has_more = write_changes(status)
            assert status.ByteSize() < 17_000
            heard.update(status.added)
            heard.difference_update(status.removed)
    assert heard == keys.copy()
