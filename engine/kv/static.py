"""The prefill node's cache: a slot for each prompt, in which every head's KV is contiguous.

Each slot has room for the longest prompt, but only as address space. Memory follows the tokens.
"""

import mmap

from torch import Tensor

from engine.kv.shape import KvShape
from engine.memory import Reservation


class StaticKv:
    def __init__(self, shape: KvShape, max_positions: int, budget_tokens: int, slots: int) -> None:
        # Makes every head start on a page, so that a slot can be discarded alone.
        unit = mmap.PAGESIZE // 4
        positions = -(-max_positions // unit) * unit
        self._slot_bytes = positions * shape.token_bytes
        self._memory = Reservation(slots * self._slot_bytes, huge_pages=False)
        self.tensor = shape.view(self._memory.bytes, positions)
        self.total_tokens = budget_tokens
        self._slots = slots
        self._lengths: dict[int, int] = {}

    @property
    def held_tokens(self) -> int:
        return sum(self._lengths.copy().values())  # copied, since other threads ask too

    def acquire(self, tokens: int) -> int | None:
        """A slot for `tokens` positions, or None if there is no room now."""
        if len(self._lengths) == self._slots or self.held_tokens + tokens > self.total_tokens:
            return None
        slot = next(slot for slot in range(self._slots) if slot not in self._lengths)
        self._lengths[slot] = tokens
        return slot

    def release(self, slot: int) -> None:
        self._memory.discard(slot * self._slot_bytes, self._slot_bytes)
        del self._lengths[slot]

    def read(self, slot: int, layer: int, positions: range) -> Tensor:
        """A view of [head, 2, position, dim]."""
        return self.tensor[slot, layer, :, :, positions.start : positions.stop]
