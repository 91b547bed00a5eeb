"""Keeps what a node announces in step with its folder, which other nodes may be changing too."""

import threading
import time

from engine.kv.store.faults import Faults
from engine.kv.store.folder import Folder, Usage
from engine.kv.store.lru_files import LruFiles
from engine.kv.store.writer import Writer
from kvrelay.internal.scheduling.stored_prefixes import StoredKeys, is_landmark

_POLL_SECONDS = 0.25
_MOST_SHARE = 0.005  # of one thread's time that goes on listing the folder
_MOST_EXACT_BLOCKS = 1 << 16  # a store with more announces only its landmarks


class Scanner:
    """Lists the folder at the start, and again when another node has changed it.

    Requests never wait for it: a node finds a file by its name, whether it has announced it or not.
    """

    def __init__(
        self, folder: Folder, keys: StoredKeys, files: LruFiles, writer: Writer, faults: Faults
    ) -> None:
        self.usage = Usage()  # as last read
        self._folder = folder
        self._keys = keys
        self._files = files
        self._writer = writer
        self._faults = faults
        self._stopped = threading.Event()

    def stop(self) -> None:
        self._stopped.set()

    def run(self) -> None:
        """Watches the folder on the calling thread, until `stop`."""
        allowed_at = 0.0
        while not self._stopped.is_set():
            self.usage = self._folder.read_usage() or Usage()
            if self.usage.changed_at != self._files.scanned_up_to and time.monotonic() > allowed_at:
                used = time.thread_time()
                try:
                    self._scan(self.usage)
                except OSError as error:
                    self._faults.note(f"cannot be listed: {error.strerror}")
                self._files.scanned_up_to = self.usage.changed_at
                allowed_at = time.monotonic() + (time.thread_time() - used) / _MOST_SHARE
            self._stopped.wait(_POLL_SECONDS)

    def _scan(self, usage: Usage) -> None:
        """Announces what is there, and has the totals corrected if they do not match it."""
        before = self._keys.copy()  # what this node writes from here on stays announced
        landmarks: set[int] = set()
        others: set[int] = set()
        num_files = 0
        for file, entry in self._folder.walk():
            num_files += 1
            key = self._folder.announced_key(entry)
            if key is None or not self._folder.is_own(file.path):
                continue
            if is_landmark(entry.block) or entry.group:  # snapshots are few, and all are told
                landmarks.add(key)
            elif len(others) < _MOST_EXACT_BLOCKS:
                others.add(key)
        found = landmarks | others if len(others) < _MOST_EXACT_BLOCKS else landmarks
        self._keys.update(added=found, removed=before - found)

        latest = self._folder.read_usage()
        if latest is None or (
            latest.changed_at == usage.changed_at and latest.num_files != num_files
        ):
            self._writer.enforce_cap(recount=True)
