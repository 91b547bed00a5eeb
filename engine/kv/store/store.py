"""A node's KV store: its folder, and the threads that write, read and scan it."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Self

from engine.kv.spec import CacheSpec
from engine.kv.store.faults import Faults
from engine.kv.store.file_format import FileFormat, Namespace
from engine.kv.store.folder import Folder
from engine.kv.store.lru_files import LruFiles
from engine.kv.store.reader import Reader
from engine.kv.store.scanner import Scanner
from engine.kv.store.writer import Writer
from kvrelay.internal.errors import SetupError
from kvrelay.internal.paths import user_path
from kvrelay.internal.scheduling.cost import Cost
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS
from kvrelay.internal.scheduling.stored_prefixes import StoredKeys, worth_loading
from kvrelay.internal.settings import NodeSettings
from kvrelay.internal.units import format_size
from kvrelay.v1.common_pb2 import Fingerprint
from kvrelay.v1.node_pb2 import StoreStatus

log = logging.getLogger(__name__)

_TIMING_TRUSTED_SECONDS = 300.0


class KvStore:
    def __init__(self, root: Path, max_bytes: int, namespace: Namespace, spec: CacheSpec) -> None:
        """Touches no file, so a node starts as soon with a full store as with an empty one."""
        self.keys = StoredKeys()
        self._max_bytes = max_bytes
        self._token_bytes = spec.full_token_bytes
        self._faults = Faults(root)
        self._has_met_foreign = False
        folder = Folder(root, namespace)
        format = FileFormat(namespace, spec)
        damaged: set[str] = set()
        self._files = LruFiles(folder, max_bytes, self.keys, self._faults)
        self.reader = Reader(folder, format, damaged, self._faults)
        self.writer = Writer(folder, format, self._files, damaged, self._faults)
        self._scanner = Scanner(folder, self.keys, self._files, self.writer, self._faults)

    @classmethod
    def open(
        cls, settings: NodeSettings, fingerprint: Fingerprint, precision: str, spec: CacheSpec
    ) -> Self | None:
        """Returns the store that the settings ask for, if any."""
        if not settings.kv_store_dir:
            return None
        if not settings.enable_prefix_caching:
            raise SetupError("--kv-store-dir needs prefix caching. Leave out one of the two flags.")
        block_bytes = BLOCK_TOKENS * spec.full_token_bytes + spec.state_bytes
        if settings.kv_store_bytes < block_bytes:  # it would evict all that is stored
            raise SetupError(
                f"--kv-store-dir cannot hold one block of {format_size(block_bytes)} in"
                f" {settings.kv_store_bytes:,} bytes. Give --kv-store-bytes a unit, as in 200GB."
            )
        root = user_path(settings.kv_store_dir)
        try:
            root.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise SetupError(f"Cannot make {root} the --kv-store-dir: {error.strerror}.") from error
        log.info("KV store in %s, of at most %s", root, format_size(settings.kv_store_bytes))
        return cls(root, settings.kv_store_bytes, Namespace.of(fingerprint, precision, spec), spec)

    @property
    def num_pending(self) -> int:
        """The writes that are queued or running."""
        return self.writer.num_pending

    @contextmanager
    def running(self, node_computes: Callable[[], bool]) -> Iterator[None]:
        """Runs the writer and the scanner, as daemons, since a disk may hang."""
        self.writer.enforce_cap(recount=False)
        write = partial(self.writer.run, node_computes)
        threading.Thread(target=write, name="kv-store-writer", daemon=True).start()
        threading.Thread(target=self._scanner.run, name="kv-store-scanner", daemon=True).start()
        try:
            yield
        finally:
            self._scanner.stop()
            self.writer.stop()
            self.reader.close()

    def worth_loading(self, blocks: range, cost: Cost) -> bool:
        """Says whether to load these stored blocks, or to compute them again.

        Only a load times the disk. An old timing is not trusted, or one stall would end all loads.
        """
        if blocks and time.monotonic() - self.reader.timed_at > _TIMING_TRUSTED_SECONDS:
            return True
        begin = blocks.start * BLOCK_TOKENS
        return worth_loading(begin, blocks.stop * BLOCK_TOKENS, self._token_seconds, cost)

    def note_foreign(self) -> None:
        """Says once why some KV is left out. That is no fault, since a mesh may mix precisions."""
        if not self._has_met_foreign:
            self._has_met_foreign = True
            log.info("KV from a node of another precision or an older release is not stored here")

    def status(self) -> StoreStatus:
        """Returns the figures. Each status stream adds its own changes of `keys`."""
        return StoreStatus(
            stored_bytes=self._scanner.usage.size,
            max_bytes=self._max_bytes,
            limit_bytes=self._files.limit,
            load_token_seconds=self._token_seconds,
            read_bytes=self.reader.read_bytes,
            written_bytes=self.writer.written_bytes,
            pending_writes=self.writer.num_pending,
            dropped_writes=self.writer.num_dropped,
            faults=self._faults.count,
            failure=self.writer.failure,
        )

    @property
    def _token_seconds(self) -> float:
        return self.reader.byte_seconds * self._token_bytes
