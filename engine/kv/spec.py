"""What a model's KV cache holds, and how many bytes that takes."""

import bisect
import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from engine.graph.cache_layout import CacheLayout, KvShape
from engine.graph.program import Program
from engine.kv import int8_rows
from engine.memory import Reservation
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS


@dataclass(frozen=True)
class CacheSpec:
    """The groups of layers that a model declares, with the shape and type of their KV."""

    layout: CacheLayout
    heads: int  # of the cache's tensor, and of every layer without a shape of its own
    dim: int
    dtype: torch.dtype  # torch.int8 stands for the rows of int8_rows.py

    @staticmethod
    def of(program: Program, dtype: torch.dtype) -> "CacheSpec":
        return CacheSpec(program.cache, program.kv_heads, program.head_dim, dtype)

    @property
    def layers(self) -> int:
        """Counts the model's layers that keep KV or a state."""
        return self.layout.num_layers

    def shape_of(self, layer: int) -> KvShape:
        """Returns the shape of one of the model's layers that keep KV."""
        return self.layout.place_of(layer).shape or KvShape(self.heads, self.dim)

    def layer_token_bytes(self, layer: int) -> int:
        """Returns the size of one token's KV in one of the model's layers."""
        heads, dim = self.shape_of(layer)
        return heads * 2 * _row_width(dim, self.dtype) * self.dtype.itemsize

    @property
    def state_bytes(self) -> int:
        """One sequence's state in every recurrent layer. It is float32 in any cache."""
        return self.layout.state_floats * torch.float32.itemsize

    @property
    def state_tokens(self) -> float:
        """The same in tokens of KV on the wire."""
        return self.state_bytes / self.wire_token_bytes

    @property
    def full_token_bytes(self) -> int:
        """One token's KV in every layer, which is the unit of a cache's room."""
        return self._used_cache_layers * self._cache_layer_token_bytes

    @property
    def wire_token_bytes(self) -> int:
        """The same as a prefill node sends it by default, which is never narrower than 16 bits."""
        return self._used_cache_layers * self.heads * 2 * self.dim * max(self.dtype.itemsize, 2)

    @property
    def page_bytes(self) -> int:
        return self.layout.page_layers * BLOCK_TOKENS * self._cache_layer_token_bytes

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
        unit = (self.layout.page_layers, self.heads, 2, positions, _row_width(self.dim, self.dtype))
        return memory.view(self.dtype).view(-1, *unit)

    def layer_view(self, kv: Tensor, layer: int) -> Tensor:
        """Views one of the model's layers in a cache, as [unit, head, 2, position, dim]."""
        return layer_view(kv, *self.layout.place_of(layer))

    @property
    def _used_cache_layers(self) -> int:
        return sum(len(group.layers) * group.span for group in self.layout.groups)

    @property
    def _cache_layer_token_bytes(self) -> int:
        return self.heads * 2 * _row_width(self.dim, self.dtype) * self.dtype.itemsize


def layer_view(kv: Tensor, cache_layer: int, shape: KvShape | None) -> Tensor:
    """Views the layer that begins at a cache layer, as [unit, head, 2, position, dim]."""
    index = cache_layer % kv.shape[1]
    if shape is None:
        return kv[:, index]
    box = (shape.heads, 2, kv.shape[-2], _row_width(shape.dim, kv.dtype))
    return kv[:, index:].flatten(1)[:, : math.prod(box)].view(len(kv), *box)


def _row_width(dim: int, dtype: torch.dtype) -> int:
    return dim + int8_rows.SCALE_BYTES if dtype == torch.int8 else dim


def to_rows(kv: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts [..., 2, position, dim] to what a cache of `dtype` holds, unless it is that."""
    if dtype == torch.int8 and kv.is_floating_point():
        return int8_rows.quantize(kv)
    return kv.to(dtype)
