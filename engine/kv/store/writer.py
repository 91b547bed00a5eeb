"""Writes prefixes from a node's memory to its store, on a thread that nothing waits for.

A queued prefix holds no copy and pins no memory. If it is evicted before its turn, it is dropped.
"""

import logging
import threading
import time
from collections.abc import Callable, Hashable
from functools import partial
from typing import Protocol

from engine.graph.cache_layout import Full
from engine.kv.store.faults import DELETED, Faults
from engine.kv.store.file_format import Bytes, Entry, FileFormat
from engine.kv.store.folder import Folder
from engine.kv.store.lru_files import LruFiles, NoRoomError
from kvrelay.internal.scheduling.prefix_keys import Keys

log = logging.getLogger(__name__)

_MOST_QUEUED = 1024
# While its node computes, the writer rests this many times as long as each file took of the CPU. So
# it takes a little from many steps, and not half of a few. It stops resting when it falls behind.
_REST_RATIO = 3
_BEHIND_SECONDS = 10.0


class Source(Protocol):
    """A prefix in a cache. The writer's thread reads it while the compute thread goes on."""

    def copy(self, entry: Entry, sections: Bytes) -> bool:
        """Copies a block out. Returns False if it was not in the cache from start to end."""

    def close(self) -> None:
        """Notes that nothing more will be copied."""


class Writer:
    def __init__(
        self, folder: Folder, format: FileFormat, files: LruFiles, damaged: set[str], faults: Faults
    ) -> None:
        """`damaged` has the files that a load has found to be bad. They are written again."""
        self.written_bytes = 0
        self.num_dropped = 0  # prefixes that were not written to their end
        self.failure = ""  # why the last write failed, if it did
        self._folder = folder
        self._format = format
        self._files = files
        self._damaged = damaged
        self._faults = faults
        self._buffers = format.new_buffers()
        self._queue: dict[Hashable, Callable[[], None]] = {}
        self._node_computes: Callable[[], bool] = lambda: False
        self._rests_until = 0.0
        self._is_busy = False
        self._is_stopped = False
        self._changed = threading.Condition()

    @property
    def num_pending(self) -> int:
        with self._changed:
            return len(self._queue) + self._is_busy

    def save(self, owner: Hashable, keys: Keys, source: Source) -> None:
        """Queues a prefix, in place of any that the same owner has queued. It never waits."""
        with self._changed:
            if owner in self._queue or len(self._queue) < _MOST_QUEUED:
                self._queue[owner] = partial(self._save, keys, source, time.monotonic())
                self._changed.notify()
                return
        self.num_dropped += 1
        source.close()

    def enforce_cap(self, *, recount: bool) -> None:
        """Queues an eviction down to the cap, and if asked a new count before it."""
        with self._changed:
            self._queue["enforce_cap", recount] = partial(self._enforce_cap, recount=recount)
            self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify()

    def run(self, node_computes: Callable[[], bool]) -> None:
        """Does what is queued on the calling thread, until `stop`."""
        self._node_computes = node_computes
        while task := self._next_task():
            try:
                task()
            except NoRoomError:
                self._fail("has no room for a whole prefix, under --kv-store-bytes or on its disk")
            except FileNotFoundError:
                self._faults.note(DELETED)
            except OSError as error:
                self._fail(f"cannot be written: {error.strerror}")
            except Exception:  # or a drain would wait for a thread that has ended
                log.exception("A write to the KV store failed")

    def _fail(self, what: str) -> None:
        self.failure = what
        self._faults.note(what)

    def _next_task(self) -> Callable[[], None] | None:
        with self._changed:
            self._is_busy = False
            self._changed.wait_for(lambda: self._queue or self._is_stopped)
            if self._is_stopped:
                return None
            self._is_busy = True
            return self._queue.pop(next(iter(self._queue)))

    def _enforce_cap(self, *, recount: bool) -> None:
        with self._files.locked():
            if recount:
                self._files.recount()
            self._files.make_room(0)

    def _save(self, keys: Keys, source: Source, queued_at: float) -> None:
        self._rests_until = queued_at + _BEHIND_SECONDS
        is_whole = False
        try:
            with self._files.locked():
                is_whole = self._save_blocks(keys, source)
        finally:
            self.num_dropped += not is_whole
            source.close()

    def _save_blocks(self, keys: Keys, source: Source) -> bool:
        """Saves from the first block on, and says whether it got to the last.

        A window may have gaps, since a decode node neither gets nor keeps all of one. Few blocks
        have a snapshot of recurrent state.
        """
        state_group = self._format.namespace.state_group
        for block, key in enumerate(keys):
            for index, group in enumerate(self._format.layout.groups):
                is_saved = self._save_entry(Entry(key, block, index), source)
                if not is_saved and isinstance(group.kind, Full):
                    return False
            if state_group is not None:
                self._save_entry(Entry(key, block, state_group), source)
        return True

    def _save_entry(self, entry: Entry, source: Source) -> bool:
        path = self._folder.path_of(entry)
        exists = self._files.touch(path)
        if exists and path not in self._damaged:
            return True
        used = time.thread_time()
        file = self._buffers[entry.group]
        if not source.copy(entry, self._format.sections(entry.group, file)):
            return False
        self._format.seal(entry, file)
        self._files.add(entry, file, replaces=exists)
        self._damaged.discard(path)
        self.written_bytes += len(file)
        self.failure = ""
        if self._node_computes() and time.monotonic() < self._rests_until:
            time.sleep(_REST_RATIO * (time.thread_time() - used))
        return True
