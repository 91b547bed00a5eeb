"""Who holds which page of the paged cache, and which prefixes the pages are. No tensors."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

from engine.graph.cache_layout import CacheLayout
from engine.kv.block_table import Block, BlockTable
from engine.kv.state_pool import StatePool
from kvrelay.internal.scheduling.prefix_cache import CachedKeys, PrefixCache
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS, Keys, held_blocks

Spans = Sequence[range]  # for each cache group, some of a sequence's blocks


class BlockPool(PrefixCache[BlockTable]):
    """Its room is counted in pages.

    A complete block can be inserted under its key. Then it is read-only, any sequence may share it,
    and it stays after the last has gone, until its pages are needed.
    """

    def __init__(self, num_pages: int, layout: CacheLayout, state_slots: int = 0) -> None:
        self.num_pages = num_pages
        self.layout = layout
        self.states = StatePool(state_slots) if layout.states else None
        self.num_held = 0
        self.num_cached = 0  # pages of the prefix cache that nobody holds
        self._untouched = 0  # the pages from here on have never been used, and cost no memory
        self._empty: list[int] = []
        self._idle: OrderedDict[Block, None] = OrderedDict()  # the least recently used first
        self._block_of: list[dict[bytes, Block]] = [{} for _ in layout.groups]
        self.cached_keys = [CachedKeys() for _ in layout.groups]
        # Told of a table's cached prefix when the table finds it, and whenever it grows.
        self.on_use: Callable[[BlockTable, Keys], None] = lambda table, keys: None

    @property
    def num_free(self) -> int:
        """The cached pages included."""
        return self.num_pages - self.num_held

    @property
    def cached_window_keys(self) -> CachedKeys:
        """The keys of the windowed group, or of the snapshots. A model may have neither."""
        if self.states:
            return self.states.cached_keys
        return self.cached_keys[-1] if self.layout.windows.size else CachedKeys()

    def tokens_in(self, pages: int) -> int:
        """Converts pages to tokens that have KV in every layer."""
        return pages * BLOCK_TOKENS // self.layout.num_columns

    def match_prefix(self, keys: Keys) -> int:
        """A prefix counts only if every group can resume after it."""
        resumable = self.states.cached_keys if self.states else self._block_of[-1]
        return self.layout.windows.usable_blocks(keys, self._block_of[0], resumable)

    def cached_block(self, group: int, key: bytes) -> Block | None:
        """Any thread may ask. A block's pages do not change for as long as this returns it."""
        return self._block_of[group].get(key)

    def match_full_layers(self, keys: Keys) -> int:
        """Counts the leading blocks that the layers without a window have cached, if any do."""
        return held_blocks(keys, self._block_of[0]) if self.layout.windows.share < 1 else 0

    def insert_prefix(self, holding: BlockTable, keys: Keys) -> None:
        """Where another sequence has inserted a block first, the table takes that one instead."""
        for group, block_of in enumerate(self._block_of):
            for index in range(max(holding.num_cached_blocks, holding.starts[group]), len(keys)):
                key = keys[index]
                block = holding.get(group, index)
                if key in block_of:
                    self._release(block)
                    holding.replace(index, self._hold(block_of[key]))
                    holding.foreign |= block_of[key].foreign
                else:
                    block.key = key
                    block.foreign = holding.foreign
                    block_of[key] = block
                    self.cached_keys[group].add([key])
        holding.num_cached_blocks = len(keys)
        self.on_use(holding, keys)

    def evict(self, room: int) -> bool:
        if room > self.num_free:
            return False
        while self.num_free - self.num_cached < room:
            block, _ = self._idle.popitem(last=False)
            assert block.key is not None
            del self._block_of[block.group][block.key]
            self.cached_keys[block.group].remove([block.key])
            self.num_cached -= len(block.pages)
            self._empty += block.pages
        return True

    def count_new(self, spans: Spans, cached_blocks: int) -> int:
        """Counts the pages of the blocks in `spans` that come after a cached prefix."""
        return sum(
            len(group.columns) * len(range(max(span.start, cached_blocks), span.stop))
            for group, span in zip(self.layout.groups, spans, strict=True)
        )

    def count_idle(self, spans: Spans, prefix: Keys) -> int:
        """Counts the free pages that `pin` would take."""
        return sum(
            len(block_of[key].pages)
            for block_of, span in zip(self._block_of, spans, strict=True)
            for key in prefix[span.start :]
            if not block_of[key].holders
        )

    def count_missing(self, table: BlockTable, spans: Spans) -> int:
        """Counts the free pages that `allocate` would take."""
        return sum(
            len(group.columns) * max(span.stop - table.span(index).stop, 0)
            for index, (group, span) in enumerate(zip(self.layout.groups, spans, strict=True))
        )

    def pin(self, table: BlockTable, spans: Spans, prefix: Keys) -> None:
        """Starts an empty table at `spans`, with those blocks of a cached prefix that lie there."""
        table.starts = [span.start for span in spans]
        for block_of, span in zip(self._block_of, spans, strict=True):
            for key in prefix[span.start :]:
                table.append(self._hold(block_of[key]))
                table.foreign |= block_of[key].foreign
        table.num_cached_blocks = len(prefix)
        self.on_use(table, prefix)

    def allocate(self, table: BlockTable, spans: Spans) -> None:
        """Extends the table to the end of `spans`, with blocks of its own. It may evict."""
        missing = self.count_missing(table, spans)
        if not self.evict(missing):
            raise ValueError(f"{missing} pages wanted, and {self.num_free} free")
        self.num_held += missing
        for index, (group, span) in enumerate(zip(self.layout.groups, spans, strict=True)):
            for _ in range(table.span(index).stop, span.stop):
                table.append(Block(index, [self._take_vacant() for _ in group.columns]))

    def free_passed(self, table: BlockTable, position: int) -> bool:
        """Frees the blocks that no token from `position` on attends to. Says if there were any."""
        freed = False
        for index, group in enumerate(self.layout.groups):
            first = group.kind.first_block(position)
            if first > table.starts[index]:
                for block in table.drop_before(index, first):
                    self._release(block)
                freed = True
        return freed

    def free(self, table: BlockTable) -> None:
        """Empties the table. What it has inserted stays cached."""
        if not all(block.holders for blocks in table.blocks for block in blocks):
            raise ValueError("a block was freed that is not held")
        # So a prefix is evicted from its end, and first its windows, which a transfer can replace.
        for blocks in reversed(table.blocks):
            for block in reversed(blocks):
                self._release(block)
        table.clear()

    def _hold(self, block: Block) -> Block:
        if not block.holders:
            del self._idle[block]
            self.num_cached -= len(block.pages)
            self.num_held += len(block.pages)
        block.holders += 1
        return block

    def _release(self, block: Block) -> None:
        block.holders -= 1
        if block.holders:
            return
        self.num_held -= len(block.pages)
        if block.key is None:
            self._empty += block.pages
        else:
            self._idle[block] = None
            self.num_cached += len(block.pages)

    def _take_vacant(self) -> int:
        if self._empty:
            return self._empty.pop()
        self._untouched += 1
        return self._untouched - 1
