"""The decode node's cache: pages of BLOCK_TOKENS positions, which any sequence may hold."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.kv.shape import KvShape
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS


class PagedKv:
    def __init__(self, shape: KvShape, blocks: int) -> None:
        self.shape = shape
        self.blocks = blocks
        self._memory = shape.reserve(blocks * BLOCK_TOKENS * shape.token_bytes, huge_pages=True)
        self.tensor = shape.view(self._memory.bytes, BLOCK_TOKENS)

    def populate(self, blocks: Sequence[int]) -> None:
        """Gives them memory, so that `write` need not wait for it. Safe on any thread."""
        size = BLOCK_TOKENS * self.shape.token_bytes
        for block in blocks:  # one at a time, since each call blocks the process's mmap calls
            self._memory.populate(block * size, size)

    def write(self, table: Sequence[int], layer: int, head: int, first: int, kv: Tensor) -> None:
        """Stores [head, 2, position, dim], from `head` and position `first` of a sequence on."""
        # In NumPy, as bytes, since its indexed copy moves whole rows and torch's single elements.
        rows = kv.to(self.shape.dtype).view(torch.uint8).numpy()
        pages = self.tensor.view(torch.uint8).numpy()[:, layer, head : head + len(rows)]
        while length := rows.shape[2]:
            index, offset = divmod(first, BLOCK_TOKENS)
            # All the whole pages at once, or else a part of one.
            whole = 0 if offset else length // BLOCK_TOKENS
            count = whole * BLOCK_TOKENS or min(BLOCK_TOKENS - offset, length)
            if whole:
                split = rows[:, :, :count].reshape(len(rows), 2, whole, BLOCK_TOKENS, -1)
                pages[list(table[index : index + whole])] = split.transpose(2, 0, 1, 3, 4)
            else:
                pages[table[index], :, :, offset : offset + count] = rows[:, :, :count]
            rows, first = rows[:, :, count:], first + count
