"""The prefill node's cache: a slot for each prompt, in which every head's KV is contiguous.

Each slot has room for the longest prompt, but only as address space. Memory follows the tokens.
A slot keeps every position of a windowed layer too, so that any prefix of it can be used again.
"""

import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

from engine.kv.spec import CacheSpec
from engine.kv.states import reserve_states
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS


class StaticKv:
    def __init__(
        self, spec: CacheSpec, max_positions: int, slots: int, state_slots: int = 0
    ) -> None:
        self.spec = spec
        whole = spec.without_windows()
        # Makes every head start on a page, so that it can be discarded alone.
        unit = mmap.PAGESIZE // 4
        positions = -(-max_positions // unit) * unit
        self._slot_bytes = positions // BLOCK_TOKENS * whole.page_bytes
        self._memory = whole.reserve(slots * self._slot_bytes, huge_pages=False)
        self.tensor = whole.view(self._memory.bytes, positions)
        self.states = reserve_states(spec, state_slots)

    def read(self, slot: int, layer: int, positions: range) -> Tensor:
        """Returns a view of one of the model's layers, [head, 2, position, dim]."""
        return self.spec.layer_view(self.tensor, layer)[
            slot, :, :, positions.start : positions.stop
        ]

    def read_state(self, state_slot: int, layer: int) -> Tensor:
        """Returns a view of a recurrent layer's floats in a state slot."""
        assert self.states is not None
        part = self.spec.layout.state_parts[layer]
        return self.states[state_slot, part.start : part.stop]

    def write(self, table: Sequence[int], layer: int, head: int, first: int, kv: Tensor) -> None:
        """Stores [head, 2, position, dim] in the table's one slot, from `head` and `first` on."""
        (slot,) = table
        box = self.read(slot, layer, range(first, first + kv.shape[2]))[head : head + len(kv)]
        # In NumPy, as bytes, since it copies each head's run in one go and starts no threads.
        box.view(torch.uint8).numpy()[:] = kv.to(self.spec.dtype).view(torch.uint8).numpy()

    def copy(self, source: int, slot: int, layer: int, positions: range) -> None:
        self.read(slot, layer, positions).copy_(self.read(source, layer, positions))

    def truncate(self, slot: int, positions: int) -> None:
        """Gives back the memory of all but a slot's first positions."""
        if not positions:
            self._memory.discard(slot * self._slot_bytes, self._slot_bytes)
            return
        for group in self.spec.layout.groups:
            heads = self.spec.layer_view(self.tensor, group.layers[0])[slot]
            run = heads[0, 0]  # one head's keys or values. The group's runs lie end to end.
            kept = -(-run[:positions].nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
            start = heads.data_ptr() - self.tensor.data_ptr()
            if kept < run.nbytes:
                for offset in range(start, start + len(group.layers) * heads.nbytes, run.nbytes):
                    self._memory.discard(offset + kept, run.nbytes - kept)
