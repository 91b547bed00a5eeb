"""A weight as a checkpoint stores it, which gives up some rows at a time in a held format."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from engine.weights.formats.format import WeightFormat
from engine.weights.formats.precision import GROUP, Held, Quantized, hold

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
