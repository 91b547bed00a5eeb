"""Which positions each layer must keep, and how the layers are dealt into pages. No tensors.

Layers that keep the same positions form a group. All pages have one size, so one pool serves every
group: a block, which is BLOCK_TOKENS positions of one group, takes one page or several. Gemma 3 12B
has 8 full layers and 40 with a window. Its pages hold 8 layers, and a block table looks like this:

               full | window
    block 0      17 |  -  -  -  -  -      freed, since the window has passed
    block 1       4 | 21  9 30  2 11
    block 2      12 |  5  6  7  8 13

A model with one group has pages of all its layers, and a table of one column.

Groups may differ in the shape of their heads. A cache then has a shape that divides both, and a
layer takes several cache layers in a row. With 8 heads of 256 in windows and 2 of 512 elsewhere,
the cache has 4 heads of 256, and each windowed layer takes two cache layers.

Recurrent layers have no pages. Their state lies end to end in one slot of a tensor of its own.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS
from kvrelay.internal.scheduling.windows import Windows

# Larger pages make shorter tables, but may leave a block's last page partly empty.
_MOST_PADDING = 1 / 8  # of the model's layers
# The state slot that is always zeros, from which a sequence starts. Nothing may write to it.
ZERO_STATE = 0


class KvShape(NamedTuple):
    """One position's keys, or values, in one layer."""

    heads: int
    dim: int

    @property
    def width(self) -> int:
        return self.heads * self.dim


@dataclass(frozen=True)
class Full:
    """A layer that attends to every position before it."""

    shape: KvShape | None = None  # by default the cache's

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
    shape: KvShape | None = None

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


@dataclass(frozen=True)
class State:
    """A recurrent layer, which keeps a state of a fixed size. Its ops say what size."""


CacheKind = Full | Window | State


@dataclass(frozen=True)
class CacheGroup:
    kind: Full | Window
    layers: tuple[int, ...]  # as the model numbers them
    columns: range  # of a block table; a block of this group has a page in each
    span: int = 1  # the cache layers that each of its layers takes

    @property
    def shape(self) -> KvShape | None:
        """The shape of its heads, or None if all groups have the cache's."""
        return self.kind.shape


class StateSlots(NamedTuple):
    """Where an entry's recurrent layers find their state, and where they leave it."""

    source: int  # has the state before its first token. It changes only if it is a target too.
    # By position, the slot that gets the state of the tokens before it. The entry's end must have
    # one, which also holds the state between tiles. The others are snapshots.
    targets: Mapping[int, int]


class Place(NamedTuple):
    """Where one layer's KV lies."""

    cache_layer: int
    shape: KvShape | None


@dataclass(frozen=True)
class CacheLayout:
    groups: tuple[CacheGroup, ...]  # the full layers first
    page_layers: int
    num_cache_layers: int
    places: tuple[Place | None, ...]  # for each of the model's layers; None if it is recurrent
    states: tuple[tuple[int, range], ...] = ()  # each recurrent layer, and its floats of a slot

    @classmethod
    def of(cls, kinds: Sequence[CacheKind]) -> Self:
        """Lays out a model from each layer's kind. Windows of several sizes all keep the widest.

        Either every layer with KV has a shape, or none has.
        """
        if not kinds:  # an encoder
            return cls((), 0, 0, ())
        members = _members(kinds)
        shapes = [kind.shape for kind in members if kind.shape]
        spans = [shape.width // common_shape(shapes).width for shape in shapes]
        spans = spans or [1] * len(members)
        counts = [len(layers) * span for layers, span in zip(members.values(), spans, strict=True)]
        unit = math.lcm(*spans)  # so that no layer lies across two pages
        page_layers = unit * _page_layers([-(-count // unit) for count in counts])

        groups = []
        places: list[Place | None] = [None] * len(kinds)
        start = 0
        for (kind, layers), span, count in zip(members.items(), spans, counts, strict=True):
            stop = start + -(-count // page_layers)
            groups.append(CacheGroup(kind, layers, range(start, stop), span))
            for index, layer in enumerate(layers):
                places[layer] = Place(start * page_layers + index * span, kind.shape)
            start = stop
        num_cache_layers = groups[-1].columns.start * page_layers + counts[-1]
        return cls(tuple(groups), page_layers, num_cache_layers, tuple(places))

    @classmethod
    def full(cls, layers: int) -> Self:
        return cls.of([Full()] * layers)

    @property
    def num_layers(self) -> int:
        """Counts the model's layers that keep KV or a state."""
        return len(self.places)

    @cached_property
    def shapes(self) -> dict[int, KvShape]:
        """The layers' shapes by their cache layer. It is empty if they all have the cache's."""
        return {place.cache_layer: place.shape for place in self.places if place and place.shape}

    @cached_property
    def state_parts(self) -> dict[int, range]:
        """Each recurrent layer's floats of a state slot."""
        return dict(self.states)

    @property
    def state_floats(self) -> int:
        """The size of a state slot, which is 0 for a model with no recurrent layer."""
        return self.states[-1][1].stop if self.states else 0

    @cached_property
    def num_columns(self) -> int:
        return self.groups[-1].columns.stop

    @cached_property
    def windows(self) -> Windows:
        """What routers are told."""
        if self.states:
            return Windows.of_state()
        last = self.groups[-1]
        if not isinstance(last.kind, Window):
            return Windows()
        return Windows(last.kind.size, len(last.columns) / self.num_columns)

    def cache_layer(self, layer: int) -> int:
        """Returns the number by which ops address one of the model's layers.

        In a cache whose units hold n layers, cache layer i is layer i % n of the unit in column
        i // n. So one program runs on these pages, and on units that hold every layer.
        """
        return self.place_of(layer).cache_layer

    def place_of(self, layer: int) -> Place:
        place = self.places[layer]
        if place is None:
            raise ValueError(f"Layer {layer} keeps no KV")
        return place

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
        layers = tuple(layer for group in self.groups for layer in group.layers)
        whole = CacheGroup(Full(), layers, range(1))
        return replace(self, groups=(whole,), page_layers=self.num_cache_layers)


def common_shape(shapes: Sequence[KvShape]) -> KvShape:
    """Returns the largest shape of a cache in which each of these takes whole cache layers.

    Its heads are no longer than any of theirs, so it has room for the scales of int8 rows too.
    """
    dim = math.gcd(*(shape.dim for shape in shapes))
    return KvShape(math.gcd(*(shape.width for shape in shapes)) // dim, dim)


def _members(kinds: Sequence[CacheKind]) -> dict[Full | Window, tuple[int, ...]]:
    """Returns each group's kind and layers."""
    full = {layer: kind for layer, kind in enumerate(kinds) if isinstance(kind, Full)}
    windows = {layer: kind for layer, kind in enumerate(kinds) if isinstance(kind, Window)}
    if State() in kinds and (windows or not full):
        raise ValueError("Recurrent layers need full attention beside them, and no windows")
    if any(len({kind.shape for kind in each.values()}) > 1 for each in (full, windows)):
        raise ValueError("The layers of a cache group must have heads of one shape")
    members: dict[Full | Window, tuple[int, ...]] = {}
    if full:
        members[full[min(full)]] = tuple(full)
    if windows:
        members[max(windows.values(), key=lambda kind: kind.size)] = tuple(windows)
    return members


def _page_layers(counts: list[int]) -> int:
    """Picks the largest page that fills every group but the last, and pads that one little."""
    *exact, last = counts
    most = math.gcd(*exact) or last
    padding = _MOST_PADDING * sum(counts)
    return max(n for n in range(1, most + 1) if most % n == 0 and -last % n <= padding)


def _blocks_of(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)
