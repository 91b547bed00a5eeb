"""Phi-4-multimodal: the picture scaled to fit a grid of tiles, whose rest is white padding."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import PIL.Image
from PIL.Image import Image, Resampling

from kvrelay.internal.pictures.processor import Layout, Normalization, Pixels, read_count

_MIN_EDGE = 10  # of the scaled picture
_POOLED = 2  # the side, in patches, of the square that becomes one token


class _Fit(NamedTuple):
    """Each field is a width and a height."""

    canvas: tuple[int, int]
    scaled: tuple[int, int]  # the picture, in the canvas's corner
    patches: tuple[int, int]  # that have any of the picture


@dataclass(frozen=True, kw_only=True)
class Phi4Processor:
    feature_token: str
    tile_edge: int
    patch_size: int
    max_tiles: int
    normalization: Normalization

    @classmethod
    def read(cls, config: dict[str, Any], settings: dict[str, Any]) -> Self:
        vision = config.get("vision_config") or {}
        return cls(
            # The first published tokenizer has no name for its token 200010.
            feature_token=settings.get("image_token", "<|endoftext10|>"),
            tile_edge=read_count(vision, "image_size", 448),
            patch_size=read_count(vision, "patch_size", 14),
            max_tiles=read_count(settings, "dynamic_hd", 36),
            normalization=Normalization.read(settings),
        )

    @property
    def placeholder(self) -> str:
        return self.feature_token

    def layout(self, width: int, height: int) -> Layout:
        fit = self._fit(width, height)
        if min(fit.scaled) < _MIN_EDGE:
            raise ValueError(f"Once it is scaled, one side has fewer than {_MIN_EDGE} pixels.")
        side = self.tile_edge // self.patch_size
        columns, rows = (math.ceil(patches / _POOLED) for patches in fit.patches)
        overview = side // _POOLED
        # Each line ends in one more token, and one separates the tiles from the overview.
        tokens = rows * (columns + 1) + 1 + overview * (overview + 1)
        tiles = math.prod(math.ceil(patches / side) for patches in fit.patches) + 1
        return Layout(self.feature_token * tokens, tokens, (side**2,) * tiles)

    def pixels(self, image: Image) -> Pixels:
        """Returns the canvas, as [channel, height, width]. A fourth channel is 0 in the padding."""
        fit = self._fit(*image.size)
        canvas = PIL.Image.new("RGB", fit.canvas, "white")
        canvas.paste(image.resize(fit.scaled, Resampling.BILINEAR))
        is_picture = np.zeros((1, canvas.height, canvas.width), np.float32)
        is_picture[:, : fit.scaled[1], : fit.scaled[0]] = 1
        return np.concatenate([self.normalization.apply(canvas), is_picture])

    def _fit(self, width: int, height: int) -> _Fit:
        room_x, room_y = (tiles * self.tile_edge for tiles in self._grid(width, height))
        if room_x / width < room_y / height:
            scaled = room_x, int(height * (room_x / width))
        else:
            scaled = int(width * (room_y / height)), room_y
        columns, rows = (math.ceil(side / self.patch_size) for side in scaled)
        return _Fit((room_x, room_y), scaled, (columns, rows))

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Returns the columns and rows of tiles that cover a size.

        If those are too many, it is a grid of the nearest shape: the largest that has less than
        twice the picture's area, or else the least.
        """
        columns, rows = (math.ceil(side / self.tile_edge) for side in (width, height))
        if columns * rows <= self.max_tiles:
            return columns, rows
        errors = {
            (columns, rows): abs(width / height - columns / rows)
            for columns in range(1, self.max_tiles + 1)
            for rows in range(1, self.max_tiles // columns + 1)
        }
        least = min(errors.values())
        nearest = sorted((grid for grid, error in errors.items() if error == least), key=math.prod)
        filled = [g for g in nearest if width * height > 0.5 * self.tile_edge**2 * math.prod(g)]
        return filled[-1] if filled else nearest[0]
