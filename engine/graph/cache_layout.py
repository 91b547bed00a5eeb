"""Which positions each layer must keep, and how the layers are dealt into pages. No tensors.

Layers that keep the same positions form a group. All pages have one size, so one pool serves every
group: a block, which is BLOCK_TOKENS positions of one group, takes one page or several. Gemma 3 12B
has 8 full layers and 40 with a window. Its pages hold 8 layers, and a block table looks like this:

               full | window
    block 0      17 |  -  -  -  -  -      freed, since the window has passed
    block 1       4 | 21  9 30  2 11
    block 2      12 |  5  6  7  8 13

A model with one group has pages of all its layers, and a table of one column.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS
from kvrelay.internal.scheduling.windows import Windows

# Larger pages make shorter tables, but may leave a block's last page partly empty.
_MOST_PADDING = 1 / 8  # of the model's layers


@dataclass(frozen=True)
class Full:
    """A layer that attends to every position before it."""

    def blocks(self, position: int, length: int, chunk: int) -> range:
        """Returns the blocks that a sequence must hold to go on from `position`.

        It has `length` tokens, and computes at most `chunk` of them in a step.
        """
        return range(_blocks_of(length))

    def first_block(self, position: int) -> int:
        """Returns the oldest block that the token at `position` attends to."""
        return 0

    def most_blocks(self, length: int, chunk: int) -> int:
        """Bounds the size of `blocks` at any position."""
        return _blocks_of(length)


@dataclass(frozen=True)
class Window:
    """A layer that attends to the last `size` positions, its own included."""

    size: int

    def blocks(self, position: int, length: int, chunk: int) -> range:
        # It spans as many positions at the start of a prompt as later on. So a prompt needs at most
        # one block more than it was admitted with, when the span does not begin on a boundary.
        # It also reaches at least a block ahead, since a transfer may end within that block.
        end = max(position + 1, self.size) + max(chunk, BLOCK_TOKENS) - 1
        return range(self.first_block(position), _blocks_of(min(end, length)))

    def first_block(self, position: int) -> int:
        return max(position + 1 - self.size, 0) // BLOCK_TOKENS

    def most_blocks(self, length: int, chunk: int) -> int:
        span = self.size + max(chunk, BLOCK_TOKENS) - 1
        return min(_blocks_of(length), _blocks_of(span - 1) + 1)


CacheKind = Full | Window


@dataclass(frozen=True)
class CacheGroup:
    kind: CacheKind
    layers: tuple[int, ...]  # as the model numbers them
    columns: range  # of a block table; a block of this group has a page in each


@dataclass(frozen=True)
class CacheLayout:
    groups: tuple[CacheGroup, ...]  # the full layers first
    page_layers: int

    @classmethod
    def of(cls, kinds: Sequence[CacheKind]) -> Self:
        """Lays out a model from each layer's kind. Windows of several sizes all keep the widest."""
        if not kinds:  # an encoder
            return cls((), 0)
        full = tuple(layer for layer, kind in enumerate(kinds) if isinstance(kind, Full))
        sizes = {layer: kind.size for layer, kind in enumerate(kinds) if isinstance(kind, Window)}
        members: dict[CacheKind, tuple[int, ...]] = {Full(): full} if full else {}
        if sizes:
            members[Window(max(sizes.values()))] = tuple(sizes)

        page_layers = _page_layers([len(layers) for layers in members.values()])
        groups = []
        start = 0
        for kind, layers in members.items():
            stop = start + -(-len(layers) // page_layers)
            groups.append(CacheGroup(kind, layers, range(start, stop)))
            start = stop
        return cls(tuple(groups), page_layers)

    @classmethod
    def full(cls, layers: int) -> Self:
        return cls.of([Full()] * layers)

    @cached_property
    def cache_order(self) -> tuple[int, ...]:
        """The model's layers in the order in which a cache holds them, group by group."""
        return tuple(layer for group in self.groups for layer in group.layers)

    @property
    def num_layers(self) -> int:
        return len(self.cache_order)

    @cached_property
    def num_columns(self) -> int:
        return self.groups[-1].columns.stop

    @cached_property
    def windows(self) -> Windows:
        """What routers are told."""
        last = self.groups[-1]
        if not isinstance(last.kind, Window):
            return Windows()
        return Windows(last.kind.size, len(last.columns) / self.num_columns)

    def cache_layer(self, layer: int) -> int:
        """Returns the number by which ops address one of the model's layers.

        In a cache whose units hold n layers, cache layer i is layer i % n of the unit in column
        i // n. So one program runs on these pages, and on units that hold every layer.
        """
        return self.cache_order.index(layer)

    def group_of(self, layer: int) -> int:
        return next(index for index, group in enumerate(self.groups) if layer in group.layers)

    def blocks(self, position: int, length: int, chunk: int) -> list[range]:
        """Returns, for each group, the blocks that a sequence must hold. See `Full.blocks`."""
        return [group.kind.blocks(position, length, chunk) for group in self.groups]

    def most_pages(self, length: int, chunk: int) -> int:
        """Bounds the pages that a sequence holds on its way to `length` tokens."""
        return sum(len(g.columns) * g.kind.most_blocks(length, chunk) for g in self.groups)

    def without_windows(self) -> Self:
        """Returns a layout for the same program, in which one unit keeps all of every layer."""
        return type(self)((CacheGroup(Full(), self.cache_order, range(1)),), self.num_layers)


def _page_layers(counts: list[int]) -> int:
    """Picks the largest page that fills every group but the last, and pads that one little."""
    *exact, last = counts
    most = math.gcd(*exact) or last
    padding = _MOST_PADDING * sum(counts)
    return max(n for n in range(1, most + 1) if most % n == 0 and -last % n <= padding)


def _blocks_of(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)
