"""The paged cache on a GPU, and the host pages in which incoming KV waits for it."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from engine.backends.gpu.device import Device, Event
from engine.kv.paged import PagedKv
from engine.kv.spec import CacheSpec
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS

FP8 = torch.float8_e4m3fn
# A step's own small copies may queue behind a piece, which is a millisecond of PCIe 4.0 x16.
# And each page costs the stepping thread a call.
_PIECE_BYTES, _PIECE_PAGES = 32 << 20, 32


class StagingKv(PagedKv):
    """Pages, and slots for recurrent states, in pinned host memory."""

    def __init__(
        self, spec: CacheSpec, num_pages: int, device: Device, state_slots: int = 0
    ) -> None:
        self.spec = spec
        self.num_pages = num_pages
        memory = device.pinned(num_pages * spec.page_bytes, torch.uint8)
        self.tensor = spec.view(memory, BLOCK_TOKENS)
        self.states = None
        if floats := spec.layout.state_floats:
            self.states = device.pinned((1 + state_slots) * floats, torch.float32).view(-1, floats)

    def populate(self, pages: Sequence[int]) -> None:
        """Pinned pages have their memory from the start."""


class DeviceKv:
    def __init__(
        self, spec: CacheSpec, num_pages: int, device: Device, state_slots: int = 0
    ) -> None:
        self.spec = spec
        self.num_pages = num_pages
        self._device = device
        size = num_pages * spec.page_bytes
        memory = torch.empty(size, dtype=torch.uint8, device=device.torch)
        self.tensor = spec.view(memory, BLOCK_TOKENS)
        self.states = None
        if state_slots:
            self.states = torch.zeros(
                1 + state_slots, spec.layout.state_floats, device=device.torch
            )

    def upload(
        self,
        staging: StagingKv,
        sources: list[int],
        targets: list[int],
        state: tuple[int, int] | None = None,
    ) -> "Upload":
        """Begins to copy whole pages beside the steps. No step may be using the targets.

        `state` is the source and the target slot of a recurrent state, which goes last.
        """
        pairs = list(zip(sources, targets, strict=True))
        size = min(max(1, _PIECE_BYTES // staging.spec.page_bytes), _PIECE_PAGES)
        pieces = [
            _Piece(staging.tensor, self.tensor, pairs[start : start + size])
            for start in range(0, len(pairs), size)
        ]
        if state:
            assert staging.states is not None and self.states is not None
            pieces.append(_Piece(staging.states, self.states, [state]))
        return Upload(self._device, pieces)


class _Piece(NamedTuple):
    """Some pages or slots to copy, as pairs of indices."""

    source: Tensor
    target: Tensor
    pairs: list[tuple[int, int]]


class Upload:
    """Goes a piece at a time, as it is polled. Of all uploads, one piece is in flight."""

    def __init__(self, device: Device, pieces: list[_Piece]) -> None:
        self._device = device
        self._pieces = deque(pieces)
        self._sent: Event | None = None

    def poll(self) -> bool:
        """Sends the next piece if none is in flight, and says whether every page has arrived."""
        if self._pieces and not self._device.is_busy_aside():
            self._sent = self._device.aside(self._send_piece)
        return not self._pieces and (self._sent is None or self._sent.query())

    def cancel(self) -> None:
        """Waits for its piece in flight. After that it touches no page."""
        self._pieces.clear()
        if self._sent is not None:
            self._sent.synchronize()

    def _send_piece(self) -> None:
        piece = self._pieces.popleft()
        largest = torch.finfo(piece.target.dtype).max
        for source, target in piece.pairs:
            page = piece.source[source]
            if piece.target.dtype == FP8:  # which has no infinity, and would take NaN
                page = page.to(self._device.torch, non_blocking=True).clamp(-largest, largest)
            piece.target[target].copy_(page, non_blocking=True)
