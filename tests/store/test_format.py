"""Every later release must read these files. `sample/` is as version 1 wrote it: never edit it."""

import shutil
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import xxhash

from engine.graph.cache_layout import CacheLayout, Full, Window
from engine.kv import int8_rows
from engine.kv.paged import PagedKv
from engine.kv.spec import CacheSpec
from engine.kv.static import StaticKv
from engine.kv.store import views
from engine.kv.store.file_format import Entry, Namespace
from kvrelay.v1.common_pb2 import Fingerprint
from tests.store.harness import FINGERPRINT, HYBRID, PRECISION, Store, keys_of, kv_of, running

SAMPLE = Path(__file__).parent / "sample"
KEYS = keys_of(1, 70000)


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.glob("v1/*/**/*.*")}


async def test_the_sample_of_version_1_loads(tmp_path):
    with running(shutil.copytree(SAMPLE, tmp_path / "store"), spec=HYBRID) as store:
        assert await store.load(KEYS) == 2


def test_version_1_is_still_written_byte_for_byte(tmp_path):
    with running(tmp_path, spec=HYBRID) as store:
        store.save(KEYS)
    assert len(contents(SAMPLE)) == 5
    assert contents(tmp_path) == contents(SAMPLE)


def test_a_file_is_as_the_docs_describe_it():
    [path] = SAMPLE.glob(f"v1/*/{KEYS[1].hex()[:2]}/{KEYS[1].hex()}-1-1.kv")
    data = path.read_bytes()
    namespace = bytes.fromhex(path.parent.parent.name)
    header = b"kvrelKV\0", 1, 4096, namespace, KEYS[1], 64, 1, 1, 2
    assert struct.unpack_from("<8sII16s16sQHHI", data) == header
    sections = data[4096:4608], data[4608:]
    table = [
        (layer, 512, xxhash.xxh3_64_intdigest(s)) for layer, s in zip((0, 2), sections, strict=True)
    ]
    assert list(struct.iter_unpack("<QQQ", data[64:112])) == table
    assert b"".join(sections) == kv_of(Entry(KEYS[1], 1, 1), 1024).tobytes()


def test_int8_rows_still_mean_what_they_did_in_version_1():
    """If they must change, give them another `kv_dtype` in the namespace."""
    half = list(struct.pack("<H", 0x3F00))  # as bfloat16
    rows = torch.tensor([[[1, 2, 4, 8, *half]]] * 2, dtype=torch.int8)
    keys, values = int8_rows.dequantize(rows)[:, 0].tolist()
    assert (keys, values) == ([3.75, -1.25, -2.25, 0.75], [0.5, 1, 2, 4])


def test_a_flip_of_any_byte_is_found():
    store = Store(SAMPLE, spec=HYBRID)
    entry = Entry(KEYS[0], 0, 0)
    file = np.fromfile(store.path(KEYS, 0), np.uint8)
    assert store.format.is_valid(entry, file)
    assert not store.format.is_valid(entry._replace(key=KEYS[1]), file)
    for at in range(len(file)):
        file[at] ^= 1 << at % 8
        assert not store.format.is_valid(entry, file)
        file[at] ^= 1 << at % 8


def test_each_thing_that_decides_the_kv_changes_the_namespace():
    fingerprints = [
        Fingerprint(**{"config": "c", "tokenizer": "t", "weights": "w", part: "other"})
        for part in ("config", "tokenizer", "weights")
    ]
    namespaces = [
        Namespace.of(FINGERPRINT, PRECISION, HYBRID),
        Namespace.of(FINGERPRINT, "bfloat16/int8/auto", HYBRID),
        Namespace.of(FINGERPRINT, PRECISION, replace(HYBRID, dtype=torch.float16)),
        *(Namespace.of(each, PRECISION, HYBRID) for each in fingerprints),
    ]
    assert len({each.digest for each in namespaces}) == len(namespaces)


def test_a_block_of_a_slot_is_the_same_block_in_pages():
    # Pages of 4 layers, so that the window's last one is partly empty.
    spec = CacheSpec(
        CacheLayout.of([Window(64), Window(64), Full()] * 4 + [Window(64)] * 3),
        2,
        16,
        torch.float32,
    )
    assert [len(group.layers) % spec.layout.page_layers for group in spec.layout.groups] == [0, 3]
    static = StaticKv(spec, 64, slots=2)
    table = [7, 6, 5, 4, 3, 0, 2, 1]
    written = PagedKv(spec, 8)
    for layer in range(spec.layers):
        kv = torch.randn(2, 2, 64, 16)
        static.write([1], layer, 0, 0, kv)
        written.write(table, layer, 0, 0, kv)

    copied = PagedKv(spec, 8)
    for block in range(2):
        for index, group in enumerate(spec.layout.groups):
            sections = np.empty((len(group.layers), 2 * 2 * 32 * 16 * 4), np.uint8)
            views.copy_out(views.in_slot(static, 1, block, index), sections)
            pages = [table[4 * block + column] for column in group.columns]
            views.copy_in(views.in_pages(copied, pages, index), sections)
    assert torch.equal(copied.tensor, written.tensor)
