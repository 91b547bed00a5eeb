"""The decode node's cache: pages of BLOCK_TOKENS positions, which any sequence may hold."""

from collections.abc import Sequence

from torch import Tensor

from engine.kv.shape import BLOCK_TOKENS, KvShape
from engine.memory import Reservation


class PagedKv:
    def __init__(self, shape: KvShape, blocks: int) -> None:
        self.shape = shape
        self.blocks = blocks
        memory = Reservation(blocks * BLOCK_TOKENS * shape.token_bytes, huge_pages=True)
        self.tensor = shape.view(memory.bytes, BLOCK_TOKENS)

    def write(self, table: Sequence[int], layer: int, head: int, first: int, kv: Tensor) -> None:
        """Stores [head, 2, position, dim], from `head` and position `first` of a sequence on."""
        pages = self.tensor[:, layer, head : head + len(kv)]
        position, end = first, first + kv.shape[2]
        while position < end:
            index, offset = divmod(position, BLOCK_TOKENS)
            count = min(BLOCK_TOKENS - offset, end - position)
            piece = kv.narrow(2, position - first, count)
            pages[table[index]].narrow(2, offset, count).copy_(piece)
            position += count
