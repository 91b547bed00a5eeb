"""The formats that weights are held in, and rounding to them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from engine.ops.program import Matrix

GROUP = 32  # inputs that share a scale and an offset
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
CODE_BITS = {"int8": 8, "int4": 4}


@dataclass(frozen=True)
class Precision:
    dtype: str  # of the KV, and of weights that are not quantised
    quantization: str | None = None

    def format_of(self, matrix: Matrix) -> str:
        if self.quantization and matrix.sensitive:
            return "int8"
        return self.quantization or self.dtype


class Quantized(NamedTuple):
    """A weight is scale * code + offset."""

    codes: Tensor  # uint8 [outputs, groups, GROUP]
    scales: Tensor  # float16 [outputs, groups, 1]
    offsets: Tensor  # float16 [outputs, groups, 1]


def quantize(weight: Tensor, bits: int) -> Quantized:
    padded = functional.pad(weight.float(), (0, -weight.shape[1] % GROUP))
    groups = padded.reshape(len(weight), -1, GROUP)
    top = 2**bits - 1

    def nearest_codes(scales: Tensor, offsets: Tensor) -> Tensor:
        return (groups - offsets).div_(scales.clamp(min=1e-30)).round_().clamp_(0, top)

    offsets = groups.amin(-1, keepdim=True)
    scales = (groups.amax(-1, keepdim=True) - offsets) / top
    # With few levels, it pays to clip the extremes a little: refit the line to the codes.
    for _ in range(3 if bits < 8 else 0):
        codes = nearest_codes(scales, offsets)
        mean_code = codes.mean(-1, keepdim=True)
        codes -= mean_code
        spread = codes.square().sum(-1, keepdim=True).clamp(min=1e-6)
        scales = (codes * groups).sum(-1, keepdim=True) / spread
        offsets = groups.mean(-1, keepdim=True) - scales * mean_code
    scales, offsets = scales.half(), offsets.half()
    return Quantized(nearest_codes(scales.float(), offsets.float()).byte(), scales, offsets)


def round_to(weight: Tensor, format: str) -> Tensor:
    """The float32 values that `weight` has once it is held in `format`."""
    if format in DTYPES:
        return weight.to(DTYPES[format]).float()
    codes, scales, offsets = quantize(weight, CODE_BITS[format])
    return (scales.float() * codes + offsets).flatten(1)[:, : weight.shape[1]].contiguous()
