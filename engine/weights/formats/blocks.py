"""GGUF's quantised types, whose codes and scales a CPU keeps exactly as the file has them.

A code stands for one of its type's levels, and a run of 16 or 32 inputs shares a scale. A block of
64 inputs has a float16 scale for each of its two runs. A block of 256 has one float16 scale and a
small multiplier of it for each run. It may subtract a minimum, which is stored in the same way.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from engine.weights.formats.format import WeightFormat

_SMALLEST_SCALE = 2**-24  # that float16 holds
_MOST_MULTIPLIER = 63


class BlockType(NamedTuple):
    levels: tuple[int, ...]  # that the codes stand for
    inputs: int = 64  # in a block
    run: int = 32  # inputs that share a scale
    has_minimums: bool = False

    @property
    def code_bits(self) -> int:
        """The bits that a code takes in memory, which are at least 4."""
        return max(4, (len(self.levels) - 1).bit_length())

    @property
    def multipliers(self) -> int:
        """How many bytes of multipliers a block has."""
        return 0 if self.inputs == 64 else self.inputs // self.run * (1 + self.has_minimums)

    @property
    def bytes(self) -> int:
        """The size of one output's block."""
        return 4 + self.multipliers + self.inputs * self.code_bits // 8


def _centred(bits: int) -> tuple[int, ...]:
    return tuple(range(-(2 ** (bits - 1)), 2 ** (bits - 1)))


# These are in the kernels' code_formats.h too.
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # twice E2M1's values
BLOCK_TYPES = {
    WeightFormat.Q8_0: BlockType(_centred(8)),
    WeightFormat.Q5_0: BlockType(_centred(5)),
    WeightFormat.Q4_0: BlockType(_centred(4)),
    WeightFormat.IQ4_NL: BlockType(_IQ4_LEVELS),
    WeightFormat.MXFP4: BlockType(_FP4_LEVELS),
    WeightFormat.IQ4_XS: BlockType(_IQ4_LEVELS, 256),
    WeightFormat.Q3_K: BlockType(_centred(3), 256, run=16),
    WeightFormat.Q4_K: BlockType(tuple(range(16)), 256, has_minimums=True),
    WeightFormat.Q5_K: BlockType(tuple(range(32)), 256, has_minimums=True),
    WeightFormat.Q6_K: BlockType(_centred(6), 256, run=16),
}


class Blocks(NamedTuple):
    """A weight is its run's scale times its code's level, plus its run's offset."""

    codes: Tensor  # uint8 [outputs, blocks, inputs of a block]
    scales: Tensor  # float16 [outputs, blocks, 2]: of the two runs, or of the block and its minimum
    multipliers: Tensor  # int8 [outputs, blocks, n]: of the runs' scales, then of their minimums

    @classmethod
    def of_runs(cls, codes: Tensor, scales: Tensor) -> "Blocks":
        """Pairs up runs of 32. `codes` is [outputs, inputs], and `scales` is [outputs, runs]."""
        codes = functional.pad(codes, (0, -codes.shape[1] % 64)).unflatten(1, (-1, 64))
        scales = functional.pad(scales.half(), (0, scales.shape[1] % 2)).unflatten(1, (-1, 2))
        return cls(codes, scales, torch.empty(*codes.shape[:2], 0, dtype=torch.int8))

    def runs(self, kind: BlockType) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the levels as [outputs, runs, inputs of a run], and the scales and offsets."""
        scales = self.scales.float()
        offsets = torch.zeros(len(scales), scales.shape[1], kind.inputs // kind.run)
        if kind.has_minimums:
            multipliers, of_minimums = self.multipliers.chunk(2, -1)
            offsets = -scales[..., 1:] * of_minimums
            scales = scales[..., :1] * multipliers
        elif kind.multipliers:
            scales = scales[..., :1] * self.multipliers
        levels = torch.tensor(kind.levels).float().index_select(0, self.codes.flatten().int())
        shape = (len(scales), -1, 1)
        return levels.view(len(scales), -1, kind.run), scales.reshape(shape), offsets.reshape(shape)

    def floats(self, kind: BlockType) -> Tensor:
        """Returns the weights, with the padding of their inputs."""
        levels, scales, offsets = self.runs(kind)
        return (scales * levels + offsets).flatten(1)


def quantize_blocks(weight: Tensor, kind: BlockType) -> Blocks:
    """Rounds [outputs, inputs] plainly, for padding and for checks of the kernels."""
    padded = functional.pad(weight.float(), (0, -weight.shape[1] % kind.inputs))
    runs = padded.view(len(weight), -1, kind.inputs // kind.run, kind.run)
    minimums = -runs.amin(-1).clamp(max=0) * kind.has_minimums
    wanted = (runs + minimums[..., None]).abs().amax(-1) / max(kind.levels)
    blocks = Blocks(
        torch.zeros_like(runs, dtype=torch.uint8).flatten(2), *_scales(wanted, minimums)
    )
    blocks = blocks._replace(multipliers=blocks.multipliers[..., : kind.multipliers])

    _, scales, offsets = blocks.runs(kind)
    places = (runs.flatten(1, 2) - offsets) / scales.clamp(min=_SMALLEST_SCALE)
    levels, codes = torch.tensor(kind.levels).sort()
    nearest = torch.bucketize(places, (levels[1:] + levels[:-1]) / 2)
    return blocks._replace(codes=codes[nearest].byte().view(blocks.codes.shape))


def _scales(wanted: Tensor, minimums: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a Blocks' scales and multipliers, given each run's as [outputs, blocks, runs]."""
    both = torch.stack([wanted, minimums], 2)
    units = (both.amax(-1, True) / _MOST_MULTIPLIER).clamp(min=_SMALLEST_SCALE).half()
    multipliers = (both / units).round().clamp(max=_MOST_MULTIPLIER).flatten(2).char()
    return wanted.half() if wanted.shape[2] == 2 else units.flatten(2), multipliers
