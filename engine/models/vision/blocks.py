"""What towers are built from, beside the blocks of engine/models/encoders/blocks.py.

A grid is a tensor of [row, column, ...] with an entry for each patch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engine.graph.program import Program, Value
from engine.graph.recorder import Ops
from engine.models.config_file import ConfigFile
from engine.models.rope import Rope
from kvrelay.internal.checkpoint.limits import text_model
from kvrelay.internal.errors import SetupError

CHANNELS = 3


@dataclass(frozen=True)
class RowWise:
    """A network without attention, such as a projector. It has one input."""

    width: int  # of that input
    body: Callable[[Ops, Value], Value]

    def record(self) -> Program:
        ops = Ops.without_attention()
        return ops.finish(self.body(ops, ops.input(self.width)))


def vision_file(raw: dict[str, Any]) -> ConfigFile:
    """Returns the vision_config of config.json."""
    if raw.get("vision_config") is None:
        raise SetupError("config.json has no vision_config.")
    return ConfigFile(ConfigFile(raw).section("vision_config"), "config.json's vision_config")


def text_file(raw: dict[str, Any]) -> ConfigFile:
    """Returns the language model's settings."""
    return ConfigFile(text_model(raw).config)


def patches_of(pixels: Tensor, size: int) -> Tensor:
    """Cuts [channel, height, width] into a grid of [channel, y, x]."""
    return pixels.unfold(1, size, size).unfold(2, size, size).permute(1, 2, 0, 3, 4)


def squares_of(grid: Tensor, side: int) -> Tensor:
    """Cuts a grid into squares, as [square, patch, ...]. Both are in reading order."""
    rows, columns, *entry = grid.shape
    squares = grid.reshape(rows // side, side, columns // side, side, *entry).transpose(1, 2)
    return squares.reshape(-1, side**2, *entry)


def coordinates(rows: int, columns: int) -> Tensor:
    """Returns the grid of each patch's own row and column."""
    return torch.stack(torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij"), -1)


def read_axial_rope(file: ConfigFile, head_dim: int, default_theta: float = 10_000) -> Rope:
    """Reads a RoPE that turns half of a head's pairs by each of a patch's two coordinates.

    Its frequencies are those of one axis.
    """
    if head_dim % 4:
        file.lacks("hidden_size", "a size that gives each head a multiple of 4 channels")
    settings = ConfigFile(file.section("rope_parameters"), "The tower's rope_parameters")
    settings.expect("rope_type", "axial", "default")
    theta = settings.number("rope_theta", file.number("rope_theta", default_theta))
    dim = head_dim // 2
    frequencies = 1.0 / theta ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
    return Rope(tuple(frequencies.tolist()))


def axial_angles(rope: Rope, positions: Tensor) -> Tensor:
    """Returns the angles, as the op `rope` takes them, of patches at [patch, axis]."""
    angles = (positions[..., None] * torch.tensor(rope.frequencies)).flatten(1)
    return torch.cat([angles.cos(), angles.sin()], 1)
