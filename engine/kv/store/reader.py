"""Finds stored prefixes and loads them into a cache, for the event loop. Threads do the I/O."""

import asyncio
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from engine.graph.cache_layout import Full
from engine.kv.store.faults import Faults
from engine.kv.store.file_format import Bytes, Entry, FileFormat
from engine.kv.store.folder import Folder
from engine.kv.store.views import BlockView, copy_in
from kvrelay.internal.host import awake
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS, Keys

T = TypeVar("T")

_READS_AT_ONCE = 4  # of one load: some wait for the disk while others are checked and copied
_READS_IN_ALL = 12
_THREADS = 16  # the others look for files, which so never waits for loads
_PATIENCE_SECONDS = 5.0  # for one look or one file. Then the request goes on without the store.
_FIRST_GUESS_BYTES_PER_SECOND = 1e9
_SPEED_MEMORY_BYTES = 64 << 20  # a load of this size moves the estimate halfway to its own speed


class _Destination:
    """The memory that a load fills. Once it is closed nothing writes there, even if reads hang."""

    def __init__(self, view_of: Callable[[Entry], BlockView]) -> None:
        self._view_of = view_of
        self._num_copying = 0
        self._is_closed = False
        self._changed = threading.Condition()

    def fill(self, entry: Entry, sections: Bytes) -> None:
        with self._changed:
            if self._is_closed:
                return
            self._num_copying += 1
        try:
            copy_in(self._view_of(entry), sections)
        finally:
            with self._changed:
                self._num_copying -= 1
                self._changed.notify()

    def close(self) -> None:
        """Waits only for copies in memory, of one block each."""
        with self._changed:
            self._is_closed = True
            self._changed.wait_for(lambda: not self._num_copying)


class Reader:
    def __init__(
        self, folder: Folder, format: FileFormat, damaged: set[str], faults: Faults
    ) -> None:
        """It adds the files that it cannot use to `damaged`, and from then on passes them over."""
        self.read_bytes = 0
        self.byte_seconds = 1 / _FIRST_GUESS_BYTES_PER_SECOND
        self.timed_at = time.monotonic()  # when a load last corrected that
        self._folder = folder
        self._format = format
        self._damaged = damaged
        self._faults = faults
        self._threads = ThreadPoolExecutor(_THREADS, "kv-store-reader")
        self._read_turns = asyncio.Semaphore(_READS_IN_ALL)
        self._overdue: set[Future[Any]] = set()  # work that took too long, and has not ended

    async def find(self, keys: Keys, begin: int, *, windows_only: bool) -> int:
        """Counts the leading blocks that a node would have, with its own first `begin`.

        With `windows_only`, layers with a window need only the last one. Otherwise every layer
        needs every block. Recurrent layers need a snapshot after the last.
        """
        if begin >= len(keys) or self._overdue:
            return begin
        return await self._on_thread(partial(self._find, keys, begin, windows_only)) or begin

    async def load(
        self, entries: Sequence[Entry], view_of: Callable[[Entry], BlockView]
    ) -> int | None:
        """Copies entries to their views, and returns the first block that it could not, if any.

        It goes on past a bad file, so that one request finds all that must be written again.
        """
        destination = _Destination(view_of)
        unread = iter(entries)
        missing = set(entries)
        started = time.monotonic()
        try:
            readers = [self._read_some(unread, missing, destination) for _ in range(_READS_AT_ONCE)]
            size = sum(await asyncio.gather(*readers))
        finally:
            destination.close()
        self._learn_speed(size, time.monotonic() - started)
        return min((entry.block for entry in missing), default=None)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _read_some(
        self, unread: Iterator[Entry], missing: set[Entry], destination: _Destination
    ) -> int:
        """Reads entries until none is left or the disk hangs. Returns the bytes that were good."""
        buffers = self._format.new_buffers()
        size = 0
        for entry in unread:
            file = buffers[entry.group]
            async with self._read_turns:  # a wait for other loads is no sign of a disk that hangs
                is_read = await self._on_thread(partial(self._read, entry, file, destination))
            if is_read is None:
                break
            if is_read:
                missing.remove(entry)
                size += len(file)
        return size

    async def _on_thread(self, work: Callable[[], T]) -> T | None:
        """Returns None if it takes too long. The store then has no hits until it has ended."""
        future = self._threads.submit(work)
        try:
            async with awake.timeout(_PATIENCE_SECONDS):
                # Shielded, so that work which is queued behind hung threads stays overdue too.
                return await asyncio.shield(asyncio.wrap_future(future))
        except TimeoutError:
            self._overdue.add(future)
            future.add_done_callback(self._overdue.discard)
            self._faults.note("does not answer, so prompts are computed until it does")
            return None

    def _find(self, keys: Keys, begin: int, windows_only: bool) -> int:
        groups = self._format.layout.groups
        state_group = self._format.namespace.state_group
        # For each group, the start of the run of stored blocks that reaches the current one.
        run_starts = [0] * len(groups)
        found = begin
        for block in range(begin, len(keys)):
            for index, group in enumerate(groups):
                if self._has(Entry(keys[block], block, index)):
                    continue
                if isinstance(group.kind, Full) or not windows_only:
                    return found
                run_starts[index] = block + 1
            end = (block + 1) * BLOCK_TOKENS
            if any(run_starts[i] > group.kind.first_block(end) for i, group in enumerate(groups)):
                continue
            if state_group is None or self._has(Entry(keys[block], block, state_group)):
                found = block + 1
        return found

    def _has(self, entry: Entry) -> bool:
        path = self._folder.path_of(entry)
        return path not in self._damaged and os.access(path, os.F_OK)

    def _read(self, entry: Entry, file: Bytes, destination: _Destination) -> bool:
        path = self._folder.path_of(entry)
        try:
            with open(path, "rb") as opened:  # noqa: PTH123
                is_whole = opened.readinto(file.data) == len(file) and not opened.read(1)
        except FileNotFoundError:  # evicted since it was found
            return False
        except OSError as error:
            self._damaged.add(path)
            self._faults.note(f"has a file that cannot be read: {error.strerror}")
            return False
        if not (is_whole and self._format.is_valid(entry, file)):
            self._damaged.add(path)
            self._faults.note("has a damaged file, whose KV is computed again")
            return False
        destination.fill(entry, self._format.sections(entry.group, file))
        return True

    def _learn_speed(self, size: int, seconds: float) -> None:
        self.read_bytes += size
        if size:
            self.timed_at = time.monotonic()
            weight = size / (size + _SPEED_MEMORY_BYTES)
            self.byte_seconds += weight * (seconds / size - self.byte_seconds)
