"""The decoder's KV: a fixed set of pages for each piece that it can hold.

A block table has two columns, one for each cache group. Every piece needs the same pages, so none
is ever shared or preempted.
"""

import torch

from engine.graph.cache_layout import CacheLayout
from engine.graph.program import Program
from engine.kv.paged import PagedKv
from engine.kv.spec import CacheSpec
from kvrelay.internal.checkpoint.speech import PIECE_POSITIONS
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS

TABLE_COLUMNS = 2
_CROSS_BLOCKS = -(-PIECE_POSITIONS // BLOCK_TOKENS)

Table = list[int]


class SlotShape:
    """The pages of one piece."""

    def __init__(self, decode: Program, max_tokens: int, dtype: torch.dtype) -> None:
        layout = CacheLayout.full(decode.layers // TABLE_COLUMNS)
        self._spec = CacheSpec(layout, decode.kv_heads, decode.head_dim, dtype)
        self._own_blocks = -(-max_tokens // BLOCK_TOKENS)
        self._pages = self._own_blocks + _CROSS_BLOCKS
        self.bytes = self._pages * self._spec.page_bytes

    def allocate(self, slots: int) -> tuple[torch.Tensor, list[Table]]:
        """Returns a cache, which is touched on demand, and each slot's block table."""
        kv = PagedKv(self._spec, slots * self._pages).tensor
        return kv, [self._table(slot * self._pages) for slot in range(slots)]

    def _table(self, first_page: int) -> Table:
        """The shorter column repeats its last page, which no position reaches."""
        table = []
        for block in range(max(self._own_blocks, _CROSS_BLOCKS)):
            table.append(first_page + _CROSS_BLOCKS + min(block, self._own_blocks - 1))
            table.append(first_page + min(block, _CROSS_BLOCKS - 1))
        return table
