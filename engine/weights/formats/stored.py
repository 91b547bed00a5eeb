"""A weight as a checkpoint stores it, which gives up some rows at a time in a held format."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from engine.weights.formats.blocks import BLOCK_TYPES, Blocks
from engine.weights.formats.format import WeightFormat
from engine.weights.formats.precision import GROUP, Held, Quantized, as_floats, hold

Rows = Callable[[Tensor], Tensor]  # from ascending output numbers to a row for each


class Stored(Protocol):
    @property
    def format(self) -> WeightFormat | None:
        """The quantised format that suits it. None for plain floats."""

    def read(self, rows: Tensor, format: WeightFormat) -> Held:
        """Converts some outputs, which ascend, to `format`."""


@dataclass
class Floats:
    values: Rows
    format: WeightFormat | None = None

    def read(self, rows: Tensor, format: WeightFormat) -> Held:
        return hold(self.values(rows), format)


@dataclass
class Codes:
    """A weight is scale * (code - zero), with the scale and the zero of its input's group."""

    bits: int
    codes: Rows  # [outputs, inputs], unsigned
    scales: Rows  # [outputs, groups]
    zeros: Rows  # [outputs, groups]
    groups: Tensor  # [inputs]

    @cached_property
    def _fits(self) -> bool:
        """Whether each of our groups lies within one of the checkpoint's."""
        firsts = self.groups[::GROUP].repeat_interleave(GROUP)
        return torch.equal(firsts[: len(self.groups)], self.groups)

    @property
    def format(self) -> WeightFormat:
        return WeightFormat(f"int{self.bits}") if self._fits else WeightFormat.INT8

    def read(self, rows: Tensor, format: WeightFormat) -> Held:
        """Keeps the checkpoint's codes if `format` can hold them, and else rounds them again."""
        codes = self.codes(rows)
        scales = self.scales(rows).float()
        zeros = self.zeros(rows).float()
        if not self._fits or not format.is_quantized or self.bits > format.bits:
            scales, zeros = (each.index_select(1, self.groups) for each in (scales, zeros))
            return hold(scales * (codes - zeros), format)
        ours = self.groups[::GROUP]
        scales = scales[:, ours, None].half()
        codes = functional.pad(codes.byte(), (0, -codes.shape[1] % GROUP))
        offsets = (-zeros[:, ours, None] * scales).half()
        return Quantized(codes.reshape(len(rows), -1, GROUP), scales, offsets)


@dataclass
class StoredGroups:
    """Codes that have a scale and an offset for each GROUP inputs already."""

    format: WeightFormat
    groups: Callable[[Tensor], Quantized]

    def read(self, rows: Tensor, format: WeightFormat) -> Held:
        groups = self.groups(rows)
        if format.is_quantized and format.bits >= self.format.bits:
            return groups
        return hold(as_floats(groups, groups.codes.shape[1] * GROUP), format)


@dataclass
class StoredBlocks:
    """Codes in one of the formats of blocks.py. To hold them in that, `blocks` is called."""

    format: WeightFormat
    blocks: Callable[[Tensor], Blocks]
    inputs: int

    def read(self, rows: Tensor, format: WeightFormat) -> Held:
        """Keeps the levels if `format` can hold them, and else rounds them again."""
        kind = BLOCK_TYPES[self.format]
        blocks = self.blocks(rows)
        fits = kind.run == GROUP and format.bits >= self.format.without_blocks().bits
        if not format.is_quantized or not fits:
            return hold(blocks.floats(kind)[:, : self.inputs], format)
        levels, scales, offsets = (each[:, : self.inputs // GROUP] for each in blocks.runs(kind))
        zero = 0 if kind.has_minimums else 2 ** (format.bits - 1)
        scales = scales.half()
        return Quantized((levels + zero).byte(), scales, (offsets - zero * scales).half())
