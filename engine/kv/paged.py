"""The decode node's cache: pages of BLOCK_TOKENS positions, which any sequence may hold."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.kv.spec import CacheSpec, to_rows
from engine.kv.states import reserve_states
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS


class PagedKv:
    def __init__(self, spec: CacheSpec, num_pages: int, state_slots: int = 0) -> None:
        self.spec = spec
        self.num_pages = num_pages
        self._memory = spec.reserve(num_pages * spec.page_bytes, huge_pages=True)
        self.tensor = spec.view(self._memory.bytes, BLOCK_TOKENS)
        self.states = reserve_states(spec, state_slots)

    def populate(self, pages: Sequence[int]) -> None:
        """Gives the pages memory, so that `write` need not wait for it. Safe on any thread."""
        size = self.spec.page_bytes
        for page in pages:  # one at a time, since each call blocks the process's mmap calls
            self._memory.populate(page * size, size)

    def write(self, table: Sequence[int], layer: int, head: int, first: int, kv: Tensor) -> None:
        """Stores [head, 2, position, dim] of a model's layer, from `head` and position `first` on.

        `table` is the sequence's block table, [block, column].
        """
        layout = self.spec.layout
        column = layout.cache_layer(layer) // layout.page_layers
        page_of = list(table[column :: layout.num_columns])  # by block
        # In NumPy, as bytes, since its indexed copy moves whole rows and torch's single elements.
        rows = to_rows(kv, self.spec.dtype).view(torch.uint8).numpy()
        units = self.spec.layer_view(self.tensor, layer)
        pages = units.view(torch.uint8).numpy()[:, head : head + len(rows)]
        while length := rows.shape[2]:
            index, offset = divmod(first, BLOCK_TOKENS)
            # All the whole pages at once, or else a part of one.
            whole = 0 if offset else length // BLOCK_TOKENS
            count = whole * BLOCK_TOKENS or min(BLOCK_TOKENS - offset, length)
            if whole:
                split = rows[:, :, :count].reshape(len(rows), 2, whole, BLOCK_TOKENS, -1)
                pages[page_of[index : index + whole]] = split.transpose(2, 0, 1, 3, 4)
            else:
                pages[page_of[index], :, :, offset : offset + count] = rows[:, :, :count]
            rows = rows[:, :, count:]
            first += count
