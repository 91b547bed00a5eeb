"""A decode node's use of its store: saves blocks as they complete, and loads a request's prefix.

To the scheduler a load is a transfer. A stand-in for the request, whose prompt is the stored
prefix, waits for pages and has them filled. The request then finds that prefix in the cache.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from decode_node.scheduling.sequence import Transfer
from decode_node.step.core import EngineCore
from decode_node.step.stream import Mailbox, Stream, TransferResult
from engine.kv.block_pool import BlockPool
from engine.kv.block_table import BlockTable
from engine.kv.paged import PagedKv
from engine.kv.store import views
from engine.kv.store.file_format import Bytes, Entry
from engine.kv.store.store import KvStore
from kvrelay.internal.node.compute_thread import ComputeThread
from kvrelay.internal.scheduling.cost import Cost
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS, Keys
from kvrelay.v1.node_pb2 import NodeStatus

_ATTEMPTS = 2  # the second takes what lies before a file that was bad


@dataclass(frozen=True)
class _PagedSource:
    kv: PagedKv
    pool: BlockPool

    def copy(self, entry: Entry, sections: Bytes) -> bool:
        if self.pool.states and entry.group == len(self.pool.layout.groups):
            return views.copy_snapshot(self.kv, self.pool.states, entry.key, sections)
        block = self.pool.cached_block(entry.group, entry.key)
        if block is None or block.foreign:
            return False
        views.copy_out(views.in_pages(self.kv, block.pages, entry.group), sections)
        return self.pool.cached_block(entry.group, entry.key) is block  # or it has been evicted

    def close(self) -> None:
        pass


class PagedStore:
    def __init__(
        self, store: KvStore, core: EngineCore, compute: ComputeThread, cost: Callable[[], Cost]
    ) -> None:
        self._loaded_tokens = 0
        self._store = store
        self._core = core
        self._submit = compute.submit
        self._cost = cost
        self._kv = core.pages.incoming
        self._pool = core.pages.scheduler.pool
        self._pool.on_use = self._save

    def add_to(self, status: NodeStatus) -> None:
        status.store.CopyFrom(self._store.status())
        status.counters.disk_hit_tokens = self._loaded_tokens

    async def load_and_add(self, stream: Stream) -> None:
        """Adds the stream to the core once its stored prefix is cached, or when it is cancelled."""
        stand_in = None
        is_loaded = False
        try:
            for _ in range(_ATTEMPTS):
                blocks = await self._find(stream)
                if not blocks:
                    break
                self._submit(partial(self._release, stand_in, is_loaded=False))
                stand_in = _stand_in_for(stream, blocks)
                self._submit(partial(self._core.add, stand_in))
                event = await stand_in.mailbox.events.get()
                if not isinstance(event, Transfer):  # it was refused, or another has loaded it
                    break
                is_loaded = await self._fill(stream, event)
                if is_loaded:
                    break
        finally:
            self._submit(partial(self._replace, stand_in, stream, is_loaded=is_loaded))

    async def _find(self, stream: Stream) -> int:
        """Counts the leading blocks that are cached after a load. It is 0 if none is needed."""
        pool = self._pool
        keys = stream.keys[: (len(stream.tokens) - 1) // BLOCK_TOKENS]
        windows = pool.layout.windows
        cached = windows.usable_blocks(keys, pool.cached_keys[0], pool.cached_window_keys)
        stored = await self._store.reader.find(keys, cached, windows_only=True)
        return stored if self._store.worth_loading(range(cached, stored), self._cost()) else 0

    async def _fill(self, stream: Stream, transfer: Transfer) -> bool:
        """Loads the transfer's pages, and says whether it could load them all."""
        layout = self._kv.spec.layout
        positions = transfer.positions
        entries = [
            Entry(stream.keys[block], block, group)
            for block in range(positions.start // BLOCK_TOKENS, positions.stop // BLOCK_TOKENS)
            for group, span in enumerate(transfer.spans)
            if block in span
        ]
        if layout.states:
            entries.append(entries[-1]._replace(group=len(layout.groups)))

        def view_of(entry: Entry) -> views.BlockView:
            if entry.group == len(layout.groups):
                return views.in_states(self._kv, transfer.state_slot)
            row = entry.block * layout.num_columns
            columns = layout.groups[entry.group].columns
            pages = transfer.block_table[row + columns.start : row + columns.stop]
            return views.in_pages(self._kv, pages, entry.group)

        started = time.monotonic()
        missing = await self._store.reader.load(entries, view_of)
        stream.load_seconds += time.monotonic() - started
        if missing is None:
            stream.num_loaded = len(positions)
            self._loaded_tokens += len(positions)
        return missing is None

    # These run on the compute thread.

    def _release(self, stand_in: Stream | None, *, is_loaded: bool) -> None:
        if stand_in and is_loaded:
            self._core.commit_transfer(stand_in, TransferResult())
        if stand_in:
            self._core.abort(stand_in)

    def _replace(self, stand_in: Stream | None, stream: Stream, *, is_loaded: bool) -> None:
        """One command, so that no later request can evict the prefix in between."""
        self._release(stand_in, is_loaded=is_loaded)
        self._core.add(stream)

    def _save(self, table: BlockTable, keys: Keys) -> None:
        if table.foreign:
            self._store.note_foreign()
        elif keys:
            self._store.writer.save(table, keys, _PagedSource(self._kv, self._pool))


def _stand_in_for(stream: Stream, blocks: int) -> Stream:
    """Makes a request whose transfer brings the stream's first blocks, and just those."""
    length = blocks * BLOCK_TOKENS + 1  # a transfer leaves out the last token
    return Stream(
        request_id=stream.request_id,
        tokens=stream.tokens[:length],
        max_length=length + 1,
        arrival=stream.arrival,
        priority=stream.priority,
        tenant=stream.tenant,
        salt=stream.salt,
        keys=stream.keys[:blocks],
        remote=True,
        fetch_end=length - 1,
        resumed=stream.resumed,
        expected_at=stream.expected_at,
        mailbox=Mailbox(),
        prompt_length=length,
        sampling=stream.sampling,
        top_logprobs=None,
        num_loaded=length,  # so that it counts no hit
    )
