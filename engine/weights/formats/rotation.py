"""int8 with one scale for hundreds of inputs, which is what matrix tiles need to run at full rate.

One outlier would coarsen so wide a group. So each group is first turned by a Hadamard matrix, which
spreads the outlier over all of it. Kernels turn their inputs alike, and the product is unchanged.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

ROTATED_INT8 = "rotated_int8"
ROTATED_GROUP = 256  # inputs that share a scale
_FACTOR = 32  # a large Hadamard matrix is applied as the Kronecker product of this size and another


class Rotated(NamedTuple):
    """A group of weights is the rotation of scale * codes."""

    codes: Tensor  # int8 [outputs, groups, group]
    scales: Tensor  # float32 [outputs, groups, 1]

    def floats(self) -> Tensor:
        return rotate(self.scales * self.codes).flatten(1)


def quantize_rotated(weight: Tensor) -> Rotated:
    """Rotates each group of [outputs, inputs], and rounds it to symmetric int8."""
    groups = rotate(weight.float().reshape(len(weight), -1, ROTATED_GROUP))
    scales = groups.abs().amax(-1, True).clamp(min=1e-30) / 127
    return Rotated((groups / scales).round_().to(torch.int8), scales)


def rotate(groups: Tensor) -> Tensor:
    """Multiplies the last axis by a Hadamard matrix, which is its own inverse."""
    squares = groups.unflatten(-1, (-1, _FACTOR))
    turned: Tensor = _hadamard(squares.shape[-2]) @ (squares @ _hadamard(_FACTOR))
    return turned.flatten(-2)


@functools.cache
def _hadamard(size: int) -> Tensor:
    """Returns Sylvester's Hadamard matrix, scaled to keep lengths."""
    if size == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), _hadamard(size // 2)) / math.sqrt(2)
