"""Weights as small integers with one scale for 256 inputs, which CPUs multiply at their full rate.

One outlier would coarsen so wide a group. So a row is first divided by a scale for each input, and
each group is then turned by a Hadamard matrix, which spreads outliers over all of it. Kernels
multiply their inputs by the same scales and turn them alike, so the product is unchanged.

int8 stores the integers. int4 stores each as one of 16 levels, which 16 integers share.
"""

import functools
import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# These are in the kernels' types.h too.
WIDE_GROUP = 256  # inputs that share a scale. A row's last group may be shorter.
BLOCK = 64  # inputs are padded to this. A short group is rotated block by block.
BYTE_BIAS = 128  # what an integer is stored plus
# Without VNNI, kernels sum an octet of products in 16 bits. This limit on its norm makes that safe.
OCTET_NORM = 208
_LOWEST_TWICE_ZERO = 8  # a zero point is 4 to 11.5, in halves

_SMALLEST_SCALE = 1e-30
_MOST_SPREAD = 32  # of an input's scale, either way from the median


class Rotated(NamedTuple):
    """A row is rotate(scale * integers) * input_scales."""

    codes: Tensor  # uint8 [outputs, padded inputs]: integers plus BYTE_BIAS, or numbers of levels
    levels: Tensor | None  # for int4, uint8 [outputs, runs of 32, 2]: a step, a zero point above it
    scales: Tensor  # float32 [outputs, groups]
    input_scales: Tensor  # float32 [padded inputs]

    def integers(self) -> Tensor:
        """Returns the integers that the codes stand for, as floats."""
        if self.levels is None:
            return self.codes.float() - BYTE_BIAS
        levels = self.levels.flatten()
        step = (levels & 15).float()
        lowest = _lowest(step, (levels >> 4).float() + _LOWEST_TWICE_ZERO)
        return _join_halves(_halves(self.codes, 16) * step + lowest).view(self.codes.shape)

    def floats(self) -> Tensor:
        """Returns the weights, with the padding of their inputs."""
        scales = self.scales.repeat_interleave(WIDE_GROUP, 1)[:, : self.codes.shape[1]]
        return rotate(self.integers() * scales) * self.input_scales


def input_scales(spread_rows: Tensor, last_rows: Tensor) -> Tensor:
    """Estimates how to even out a matrix's columns, from some of its rows and no calibration data.

    An input that is always large tends to meet small weights, and its column needs fine steps. Of
    fused parts, the last (values, or `up`) shows that best. Rows from all over the matrix only
    keep a column that is empty there from swamping the others.
    """
    squares = _column_squares(last_rows) + _column_squares(spread_rows) / 64
    sizes = (squares / squares.median().clamp(min=_SMALLEST_SCALE)).sqrt()
    return sizes.clamp(1 / _MOST_SPREAD, _MOST_SPREAD)


def quantize_rotated(weight: Tensor, bits: int, input_scales: Tensor) -> Rotated:
    """Scales, rotates and rounds [outputs, inputs]."""
    padding = (0, -weight.shape[1] % BLOCK)
    width = weight.shape[1] + padding[1]
    input_scales = functional.pad(input_scales, padding, value=1) * _signs(width)
    turned = rotate(functional.pad(weight, padding) / input_scales)
    groups = functional.pad(turned, (0, -width % WIDE_GROUP)).view(len(weight), -1, WIDE_GROUP)
    scales = _group_scales(groups, bits)
    wanted = (groups / scales[..., None]).flatten(1)[:, :width]
    if bits == 8:
        return Rotated((wanted.round_() + BYTE_BIAS).byte(), None, scales, input_scales)
    codes, levels = _fit_levels(_halves(wanted, 16))
    codes = _join_halves(codes).view(wanted.shape)
    return Rotated(codes, levels.view(len(weight), -1, 2), scales, input_scales)


def rotate(rows: Tensor) -> Tensor:
    """Multiplies each group of [rows, inputs] by a Hadamard matrix, which is its own inverse."""
    blocks: Tensor = rows.unflatten(1, (-1, BLOCK)) @ hadamard(BLOCK)
    per_group = WIDE_GROUP // BLOCK
    whole = blocks[:, : rows.shape[1] // WIDE_GROUP * per_group]
    whole.copy_((hadamard(per_group) @ whole.unflatten(1, (-1, per_group))).flatten(1, 2))
    return blocks.flatten(1)


def _group_scales(groups: Tensor, bits: int) -> Tensor:
    """Returns the finest scales at which integers fit a byte, and octets keep their limit."""
    error = 0.5 if bits == 8 else 7.5  # the most that rounding adds to an integer's size
    largest = groups.abs().amax(-1) / (127.5 - error)
    octets = _halves(groups, 8).square_().sum(0).view(*largest.shape, -1)
    longest = octets.amax(-1).sqrt() / (OCTET_NORM - error * math.sqrt(8))
    return torch.maximum(largest, longest).clamp(min=_SMALLEST_SCALE)


def _fit_levels(wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Gives each column of [16, columns] the best of four sets of levels. Returns codes, levels."""
    low = wanted.amin(0)
    high = wanted.amax(0)
    # The second term is for values of one sign, since a zero point cannot be at either end.
    ideal_step = torch.maximum((high - low) / 15, torch.maximum(high, -low) / 11)
    best = torch.full((3, len(low)), torch.inf)  # error, step and twice the zero point
    for coarser, higher in itertools.product((0, 1), repeat=2):
        step = (ideal_step.floor() + coarser).clamp_(1, 15)
        twice_zero = (15 - (high + low) / step).floor_() + higher
        twice_zero.clamp_(_LOWEST_TWICE_ZERO, _LOWEST_TWICE_ZERO + 15)
        places = _places(wanted, step, twice_zero)
        error = places.round().clamp_(0, 15).sub_(places).square_().sum(0) * step.square()
        best = torch.where(error < best[0], torch.stack([error, step, twice_zero]), best)
    _, step, twice_zero = best
    codes = _places(wanted, step, twice_zero).round_().clamp_(0, 15)
    return codes.byte(), (step + 16 * (twice_zero - _LOWEST_TWICE_ZERO)).byte()


def _places(wanted: Tensor, step: Tensor, twice_zero: Tensor) -> Tensor:
    """Returns where values lie among their levels, which are numbered from 0."""
    return (wanted - _lowest(step, twice_zero)).div_(step)


def _lowest(step: Tensor, twice_zero: Tensor) -> Tensor:
    return -(step * twice_zero / 2).floor()


def _halves(values: Tensor, size: int) -> Tensor:
    """Regroups each run of 2 * size values as two columns of `size`, as kernels sum them.

    One has the first two values of every four, and the other the last two.
    """
    return values.reshape(-1, size // 2, 2, 2).permute(1, 3, 0, 2).reshape(size, -1)


def _join_halves(columns: Tensor) -> Tensor:
    return columns.view(len(columns) // 2, 2, -1, 2).permute(2, 0, 3, 1).flatten()


def _column_squares(rows: Tensor) -> Tensor:
    """Returns each column's mean square, with no row counting for more than an average one."""
    rows = rows.double()  # Dead rows can be as small as 1e-25, whose square float32 cannot hold.
    lengths = rows.norm(dim=1, keepdim=True)
    average = lengths.square().mean().sqrt().clamp(min=_SMALLEST_SCALE)
    squares: Tensor = (rows / lengths.maximum(average)).square().mean(0)
    return squares.float()


@functools.cache
def _signs(count: int) -> Tensor:
    """Returns random signs. Without them the rotation would gather a common mean into one value."""
    return torch.randint(2, (count,), generator=torch.Generator().manual_seed(0)) * 2.0 - 1


@functools.cache
def hadamard(size: int) -> Tensor:
    """Returns Sylvester's Hadamard matrix, scaled to keep lengths."""
    if size == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), hadamard(size // 2)) / math.sqrt(2)
