"""The precision that is asked for, and rounding to floats or to codes in small groups."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from engine.graph.program import Matrix
from engine.weights.formats.blocks import BLOCK_TYPES
from engine.weights.formats.format import WeightFormat

GROUP = 32  # inputs that share a scale and an offset
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_SMALLEST_SCALE = 2**-24  # that float16 holds


@dataclass(frozen=True)
class Precision:
    dtype: str  # of the KV, and of weights that are not quantised
    quantization: str | None = None
    rotated: bool = False  # whether the formats that only CPUs take are used: rotated, and blocks

    def on_cpu(self) -> Self:
        return replace(self, rotated=True)

    def format_of(self, matrix: Matrix, stored: WeightFormat | None = None) -> WeightFormat:
        """Returns the format to hold a matrix in.

        `stored` is the format that suits a quantised checkpoint's weight. Quantisation at load
        never widens that, and does not rotate it, since its codes are to be kept.
        """
        if stored and not self.rotated:
            stored = stored.without_blocks()
        if matrix.exact or not self.quantization:
            return WeightFormat(self.dtype) if matrix.exact or not stored else stored
        asked = WeightFormat(self.quantization)
        if matrix.sensitive and not asked.is_blocks:
            asked = WeightFormat.INT8
        if stored:
            return min(stored, asked, key=lambda format: format.bits)
        return asked.rotated() if self.rotated else asked

    def variants(self, formats: Iterable[WeightFormat]) -> list[Self]:
        """Returns a precision for each kind of kernel that `formats` need.

        A quantised checkpoint can need more kinds than the flags ask for.
        """
        return [self.holding(each) for each in dict.fromkeys(formats)]

    def holding(self, format: WeightFormat) -> Self:
        """Returns the precision that quantises floats to `format`, if that is a quantised one."""
        quantization = format.removeprefix("rotated_") if format.is_quantized else None
        return replace(self, quantization=quantization, rotated=format.is_rotated)


class Quantized(NamedTuple):
    """A weight is scale * code + offset."""

    codes: Tensor  # uint8 [outputs, groups, GROUP]
    scales: Tensor  # float16 [outputs, groups, 1]
    offsets: Tensor  # float16 [outputs, groups, 1]


Held = Tensor | Quantized


def bits_per_weight(format: WeightFormat) -> float:
    """Returns the size of a format that is not rotated, with its scales."""
    if format.is_blocks:
        return 8 * BLOCK_TYPES[format].bytes / BLOCK_TYPES[format].inputs
    return format.bits + format.is_quantized


def quantize(weight: Tensor, bits: int) -> Quantized:
    """Rounds [outputs, inputs] to codes, with a scale and an offset for each GROUP inputs.

    Zero is always one of the levels. The inputs with the largest values tend to meet weights near
    zero, so rounding those away from it costs more than a lower mean error gains.
    """
    padded = functional.pad(weight.float(), (0, -weight.shape[1] % GROUP))
    groups = padded.reshape(len(weight), -1, GROUP)
    top = 2**bits - 1  # the highest code
    low = groups.amin(-1, True).clamp(max=0)
    high = groups.amax(-1, True).clamp(min=0)
    scales = ((high - low) / top).clamp(min=_SMALLEST_SCALE)
    zeros = (-low / scales).round()

    def steps(scales: Tensor) -> Tensor:
        return (groups / scales).round_().clamp_(-zeros, top - zeros)

    # The scale that fits these steps best, as it will be stored.
    first = steps(scales)
    scales = (first * groups).sum(-1, True) / first.square().sum(-1, True).clamp(min=1)
    scales = scales.clamp(min=_SMALLEST_SCALE).half().float()
    return Quantized((steps(scales) + zeros).byte(), scales.half(), (-zeros * scales).half())


def hold(weight: Tensor, format: WeightFormat) -> Held:
    """Converts floats of [outputs, inputs] to other floats, or to codes in small groups."""
    return quantize(weight, format.bits) if format.is_quantized else weight.to(DTYPES[format])


def as_floats(held: Held, inputs: int) -> Tensor:
    """Dequantises to float32 [outputs, inputs]."""
    if isinstance(held, Tensor):
        return held.float()
    return (held.scales.float() * held.codes + held.offsets).flatten(1)[:, :inputs].contiguous()


def round_to(weight: Tensor, format: WeightFormat) -> Tensor:
    """Returns the float32 values that `weight` has once it is held in `format`."""
    return as_floats(hold(weight, format), weight.shape[1])
