"""Adds files to a store's folder and evicts them, under a lock that all its nodes share.

The least recently used file goes first, and of two with one time, the later block. A use gives one
time to all the blocks of a prefix, from the first on. So a prefix is never older than what extends
it, and never goes before it.
"""

import contextlib
import fcntl
import heapq
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from engine.kv.store.faults import DELETED, Faults
from engine.kv.store.file_format import Bytes, Entry
from engine.kv.store.folder import Folder, Usage, open_private
from kvrelay.internal.scheduling.stored_prefixes import StoredKeys

_MOST_VICTIMS = 1 << 16  # that one count of the folder lines up for eviction
# The store stops growing when the disk has only the lesser of these left.
_RESERVE_BYTES = 1 << 30
_RESERVE_SHARE = 0.05


class NoRoomError(Exception):
    """All that is left to evict is the prefix that is being written."""


class _Victim(NamedTuple):
    """A file, in the order of eviction."""

    used_at: int
    later_first: int
    path: str
    entry: Entry


class LruFiles:
    """Only one thread uses it, and calls the other methods inside `locked`."""

    def __init__(self, folder: Folder, max_bytes: int, keys: StoredKeys, faults: Faults) -> None:
        self.scanned_up_to: int | None = None  # the `changed_at` at which `keys` was right
        self.limit = max_bytes  # less while the disk is short of room. Any thread may read it
        self._folder = folder
        self._max_bytes = max_bytes
        self._keys = keys
        self._faults = faults
        self._victims: list[_Victim] = []  # the next one last
        self._has_locked = False
        # These describe the lock that is held.
        self.usage = Usage()
        self._descriptor = -1
        self._in_use: set[str] = set()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Takes the folder's lock. All that is touched or added inside gets one time of use."""
        if self._has_locked and not self._folder.usage_path.exists():
            self._faults.note(DELETED)
        self._folder.create()
        self._descriptor = open_private(self._folder.usage_path, os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            self._has_locked = True
            self._begin()
            yield
        finally:
            os.close(self._descriptor)

    def touch(self, path: str) -> bool:
        """Marks a file as used now. Returns False if there is no such file."""
        self._in_use.add(path)
        try:
            os.utime(path, ns=(self.usage.clock, self.usage.clock))
        except FileNotFoundError:
            return False
        return True

    def add(self, entry: Entry, content: Bytes, *, replaces: bool) -> None:
        """Writes a file, which appears whole or not at all. `replaces` says that one is there.

        Nothing is synced: a file that a power cut has damaged fails its checksums.
        """
        path = self._folder.path_of(entry)
        unfinished = self._folder.unfinished_path
        self.make_room(0 if replaces else len(content))
        try:
            with open(unfinished, "wb", opener=open_private) as file:
                file.write(content.data)
            os.utime(unfinished, ns=(self.usage.clock, self.usage.clock))
            Path(path).parent.mkdir(0o700, exist_ok=True)
            unfinished.replace(path)
        except OSError:
            with contextlib.suppress(OSError):
                unfinished.unlink()
            raise
        if not replaces:
            self._count_change(len(content), 1)
        if (key := self._folder.announced_key(entry)) is not None:
            self._keys.update(added=[key])

    def make_room(self, size: int) -> None:
        """Evicts until `size` more bytes fit, or raises NoRoomError."""
        while self.usage.size + size > self.limit:
            if self._victims:
                self._evict(self._victims.pop())
                continue
            self.recount()
            if not self._victims and self.usage.size + size > self.limit:
                raise NoRoomError

    def recount(self) -> None:
        """Goes through the folder, to correct the totals and to line up the oldest files."""
        counted = Usage(clock=self.usage.clock, changed_at=self.usage.changed_at)

        def candidates() -> Iterator[_Victim]:
            for file, entry in self._folder.walk():
                with contextlib.suppress(FileNotFoundError):
                    stat = file.stat(follow_symlinks=False)
                    counted.size += stat.st_size
                    counted.num_files += 1
                    if file.path not in self._in_use:
                        yield _Victim(stat.st_mtime_ns, -entry.block, file.path, entry)

        self._victims = heapq.nsmallest(_MOST_VICTIMS, candidates())[::-1]
        self.usage = counted
        self._write_usage()

    def _begin(self) -> None:
        """Reads the totals, and clears up after a writer that was killed."""
        self._in_use = set()
        stored = Usage.read(self._descriptor)
        self.usage = stored or Usage(changed_at=time.time_ns())
        self.usage.clock = max(time.time_ns(), self.usage.clock + 1)
        if stored is None:
            os.ftruncate(self._descriptor, 0)
            self.recount()
        self._write_usage()
        with contextlib.suppress(FileNotFoundError):
            self._folder.unfinished_path.unlink()
            self._faults.note("had a write that was cut short, which is discarded")
        disk = shutil.disk_usage(self._folder.files)
        reserve = min(_RESERVE_BYTES, int(_RESERVE_SHARE * disk.total))
        self.limit = min(self._max_bytes, self.usage.size + max(disk.free - reserve, 0))

    def _evict(self, victim: _Victim) -> None:
        """Deletes a file, unless it has gone or been used since it was lined up."""
        path = Path(victim.path)
        try:
            stat = path.lstat()
        except FileNotFoundError:
            return
        if stat.st_mtime_ns != victim.used_at or victim.path in self._in_use:
            return
        path.unlink()
        self._count_change(-stat.st_size, -1)
        key = self._folder.announced_key(victim.entry)
        if key is not None and self._folder.is_own(victim.path):
            self._keys.update(removed=[key])

    def _count_change(self, size: int, num_files: int) -> None:
        usage = self.usage
        was_scanned = self.scanned_up_to == usage.changed_at
        usage.size = max(usage.size + size, 0)
        usage.num_files = max(usage.num_files + num_files, 0)
        usage.changed_at = max(usage.clock, usage.changed_at + 1)
        if was_scanned:  # this node's own changes need no scan
            self.scanned_up_to = usage.changed_at
        self._write_usage()

    def _write_usage(self) -> None:
        os.pwrite(self._descriptor, self.usage.pack(), 0)
