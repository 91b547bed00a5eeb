"""A store with no model. A block's bytes follow from its key, so any can be checked."""

import hashlib
import time
from contextlib import contextmanager

import numpy as np
import torch

from engine.graph.cache_layout import CacheLayout, Full, Window
from engine.kv.spec import CacheSpec
from engine.kv.store.file_format import Entry, FileFormat, Namespace
from engine.kv.store.folder import Folder
from engine.kv.store.store import KvStore
from kvrelay.internal.scheduling.prefix_keys import block_keys
from kvrelay.v1.common_pb2 import Fingerprint

FINGERPRINT = Fingerprint(config="c", tokenizer="t", weights="w")
PRECISION = "bfloat16/auto/auto"
PLAIN = CacheSpec(CacheLayout.full(2), heads=1, dim=4, dtype=torch.bfloat16)
HYBRID = CacheSpec(CacheLayout.of([Window(64), Full(), Window(64)]), 1, 4, torch.bfloat16)
FILE_BYTES = 4096 + 2 * 512  # of PLAIN


def keys_of(*blocks):
    """The keys of a prompt whose blocks each repeat one of these tokens."""
    return block_keys([token for token in blocks for _ in range(32)], b"")


def kv_of(entry, size):
    return np.frombuffer(hashlib.shake_128(entry.key + bytes([entry.group])).digest(size), np.uint8)


class MadeUp:
    """A source that has every block but those in `lacks`, which are (block, group)."""

    def __init__(self, lacks=()):
        self.lacks = lacks

    def copy(self, entry, sections):
        sections[:] = kv_of(entry, sections.size).reshape(sections.shape)
        return (entry.block, entry.group) not in self.lacks

    def close(self):
        pass


class Store(KvStore):
    def __init__(self, root, max_files=1000, spec=PLAIN, precision=PRECISION):
        namespace = Namespace.of(FINGERPRINT, precision, spec)
        super().__init__(root, max_files * FILE_BYTES, namespace, spec)
        self.folder = Folder(root, namespace)
        self.format = FileFormat(namespace, spec)

    def save(self, keys, source=None):
        self.writer.save(object(), keys, source or MadeUp())
        self.flush()

    def flush(self):
        while self.num_pending:
            time.sleep(0.001)

    def entries(self):
        return {entry for _, entry in self.folder.walk()}

    def path(self, keys, block, group=0):
        return self.folder.root / self.folder.path_of(Entry(keys[block], block, group))

    async def load(self, keys):
        """Loads what is found, and asserts that it is right. Returns the number of blocks."""
        found = await self.reader.find(keys, 0, windows_only=False)
        groups = range(len(self.format.layout.groups))
        entries = [Entry(keys[block], block, group) for block in range(found) for group in groups]
        memory = {
            entry: np.zeros_like(
                self.format.sections(entry.group, self.format.new_buffer(entry.group))
            )
            for entry in entries
        }
        missing = await self.reader.load(entries, lambda entry: [memory[entry]])
        loaded = found if missing is None else missing
        for entry, kv in memory.items():
            assert entry.block >= loaded or kv.tobytes() == kv_of(entry, kv.size).tobytes()
        return loaded


@contextmanager
def running(*arguments, node_computes=lambda: False, **options):
    store = Store(*arguments, **options)
    with store.running(node_computes):
        store.flush()
        yield store


def store_warnings(caplog):
    return [r.getMessage() for r in caplog.records if r.name == "engine.kv.store.faults"]
