"""A batch as the kernels read it: one copy to the card a step, to addresses that never change."""

import bisect
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine.backends.gpu.device import Device
from engine.graph.backend import Capacity
from engine.graph.batch import Batch

TILE_TOKENS = 16  # of a prompt, that attend together
_FEW_SAMPLES = 16  # cost as much as one, which is to read the output layer


class Shape(NamedTuple):
    """What a batch is padded to. Batches of one shape make the same launches, and share a graph."""

    rows: int
    samples: int
    has_prompts: bool  # sequences with more than one row


class Shapes:
    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        most = capacity.rows
        steps = (1, 2, 4, 8, 16, *range(32, 128, 32), *range(128, 512, 64), *range(512, most, 256))
        self._rows = [*(rows for rows in steps if rows < most), most]

    def of(self, rows: int, samples: int, has_prompts: bool) -> Shape:
        padded = self._rows[bisect.bisect_left(self._rows, rows)]
        room = min(padded, self._capacity.samples)
        few = has_prompts and samples <= _FEW_SAMPLES
        return Shape(padded, min(room, _FEW_SAMPLES) if few else room, has_prompts)

    def all(self) -> list[Shape]:
        """Returns every shape that a batch can have, the largest first."""
        sequences = self._capacity.sequences
        shapes = {self.of(min(rows, sequences), 0, False) for rows in self._rows}
        shapes |= {self.of(rows, n, True) for rows in self._rows[1:] for n in (0, rows)}
        return sorted(shapes, reverse=True)


class Inputs:
    """Each section is a slice of one int32 buffer, which has a twin in pinned host memory."""

    def __init__(
        self, device: Device, capacity: Capacity, table_entries: int, columns: int
    ) -> None:
        """`columns` is the most that a block table may have."""
        self.capacity = capacity
        self.table_entries = table_entries
        rows = capacity.rows
        samples = capacity.samples
        sizes = {
            "tokens": rows,
            "adapters": rows,
            "positions": rows,  # -1 in padding rows
            "rope_positions": rows,
            "pages": rows * columns,  # [row, column], that each row's KV goes to
            "sample_rows": samples,
            "temperatures": samples,
            "top_ps": samples,
            "noise_keys": 2 * samples,
            # Tiles of attention, of (row, count, position, start of its table). Unused ones are 0.
            "single_tiles": 4 * capacity.sequences,
            "prompt_tiles": 4 * self.most_prompt_tiles(rows),
            "tables": table_entries,  # last, so that only what is used of it is copied
        }
        self._slices = {}
        end = 0
        for name, size in sizes.items():
            self._slices[name] = slice(end, end + size)
            end += -(-size // 4) * 4  # Triton compiles anew for a pointer that is not aligned
        self._pinned = device.pinned(end, torch.int32)
        self._buffer = torch.zeros(end, dtype=torch.int32, device=device.torch)
        self._array = self._pinned.numpy()
        self._host = {name: self._array[part] for name, part in self._slices.items()}
        self._sections = {name: self._buffer[part] for name, part in self._slices.items()}
        for name in ("temperatures", "top_ps"):
            self._sections[name] = self._sections[name].view(torch.float32)

    def __getitem__(self, name: str) -> Tensor:
        return self._sections[name]

    def most_prompt_tiles(self, rows: int) -> int:
        return rows // TILE_TOKENS + min(self.capacity.sequences, rows // 2)

    def send(self, batch: Batch | None, page_tokens: int) -> None:
        """Queues a batch's copy, or all padding if None. The copy before must have ended."""
        used = self._slices["tables"].start
        self._array[:used] = 0
        self._host["positions"][:] = -1
        if batch is not None:
            for name, values in _sections(batch, page_tokens).items():
                self._host[name][: values.size] = values.ravel()
            used += batch.tables.size
        self._buffer[:used].copy_(self._pinned[:used], non_blocking=True)


def _sections(batch: Batch, page_tokens: int) -> dict[str, np.ndarray]:
    counts = np.diff(batch.starts)
    rows = np.arange(len(batch))
    sequences = np.repeat(np.arange(len(counts)), counts)
    places = rows - batch.starts[sequences]  # of each row in its sequence's share
    positions = batch.firsts[sequences] + places
    lengths = counts[sequences]
    tile_counts = np.minimum(lengths - places, TILE_TOKENS)
    tiles = np.stack([rows, tile_counts, positions, sequences * batch.tables.shape[1]], 1)
    tables = batch.tables.reshape(len(counts), -1, batch.table_columns)
    return {
        "tokens": batch.tokens,
        "adapters": batch.adapters,
        "positions": positions,
        "rope_positions": positions + batch.rope_shifts[sequences],
        "pages": tables[sequences, positions // page_tokens],
        "sample_rows": batch.sample_rows,
        "temperatures": batch.temperatures.view(np.int32),
        "top_ps": batch.top_ps.view(np.int32),
        "noise_keys": batch.noise_keys.view(np.int32),
        "single_tiles": tiles[lengths == 1],
        "prompt_tiles": tiles[(lengths > 1) & (places % TILE_TOKENS == 0)],
        "tables": batch.tables,
    }
