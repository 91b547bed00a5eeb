"""What a model's KV cache holds, and how many bytes that takes."""

import bisect
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from engine.graph.cache_layout import CacheLayout
from engine.graph.program import Program
from engine.kv import int8_rows
from engine.memory import Reservation
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS


@dataclass(frozen=True)
class CacheSpec:
    """The groups of layers that a model declares, with the shape and type of their KV."""

    layout: CacheLayout
    heads: int
    dim: int
    dtype: torch.dtype  # torch.int8 stands for the rows of int8_rows.py

    @staticmethod
    def of(program: Program, dtype: torch.dtype) -> "CacheSpec":
        return CacheSpec(program.cache, program.kv_heads, program.head_dim, dtype)

    @property
    def layers(self) -> int:
        return self.layout.num_layers

    @property
    def full_token_bytes(self) -> int:
        """One token's KV in every layer, which is the unit of a cache's room."""
        return self.layers * self._layer_token_bytes

    @property
    def wire_token_bytes(self) -> int:
        """The same as a prefill node sends it by default, which is never narrower than 16 bits."""
        return self.layers * self.heads * 2 * self.dim * max(self.dtype.itemsize, 2)

    @property
    def page_bytes(self) -> int:
        return self.layout.page_layers * BLOCK_TOKENS * self._layer_token_bytes

    def bytes_for(self, tokens: int, chunk: int = 1) -> int:
        """Bounds the bytes of pages that a sequence of so many tokens holds.

        If it is computed in those pages, `chunk` is the most tokens of a step.
        """
        return self.layout.most_pages(tokens, chunk) * self.page_bytes

    def longest_within(self, size: int, chunk: int, limit: int) -> int:
        """Returns the most tokens, up to `limit`, for which `bytes_for` is at most `size`."""
        lengths = range(1, limit + 1)
        return bisect.bisect_right(lengths, size, key=lambda tokens: self.bytes_for(tokens, chunk))

    def pages_in(self, tokens: int) -> int:
        """Counts the pages that fit in the room of so many tokens with KV in every layer."""
        return tokens * self.full_token_bytes // self.page_bytes

    def without_windows(self) -> Self:
        """Returns the spec of a cache that keeps everything, with one unit for all the layers."""
        return replace(self, layout=self.layout.without_windows())

    def reserve(self, size: int, *, huge_pages: bool) -> Reservation:
        """Reserves host memory for a cache. With several ranks it is memory that they all map."""
        return Reservation(size, huge_pages=huge_pages)

    def view(self, memory: Tensor, positions: int) -> Tensor:
        """Views bytes as [unit, layer, head, 2, position, dim]. Axis 3 is keys, then values."""
        unit = (self.layout.page_layers, self.heads, 2, positions, self._row_width)
        return memory.view(self.dtype).view(-1, *unit)

    @property
    def _row_width(self) -> int:
        return self.dim + int8_rows.SCALE_BYTES if self.dtype == torch.int8 else self.dim

    @property
    def _layer_token_bytes(self) -> int:
        return self.heads * 2 * self._row_width * self.dtype.itemsize


def to_rows(kv: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts [..., 2, position, dim] to what a cache of `dtype` holds, unless it is that."""
    if dtype == torch.int8 and kv.is_floating_point():
        return int8_rows.quantize(kv)
    return kv.to(dtype)
