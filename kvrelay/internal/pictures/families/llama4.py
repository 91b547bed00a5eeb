"""Llama 4: tiles of a canvas with the picture in its corner, and then the whole as one more."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from PIL.Image import Image, Resampling

from kvrelay.internal.pictures.processor import Layout, Normalization, Pixels, read_count


class Bfloat16Normalization(Normalization):
    """Rounds after each step, as Meta's own preprocessing does."""

    def round(self, values: Pixels) -> Pixels:
        bits = values.view(np.uint32)
        nearest_even: Pixels = (bits + 0x7FFF + (bits >> 16 & 1) >> 16 << 16).view(np.float32)
        return nearest_even


@dataclass(frozen=True, kw_only=True)
class Llama4Processor:
    placeholder: ClassVar[str] = "<|image|>"
    feature_token: ClassVar[str] = "<|patch|>"

    tile_edge: int
    tile_patches: int
    tile_features: int
    max_tiles: int
    fills_largest_canvas: bool
    resample: Resampling
    normalization: Normalization

    @classmethod
    def read(cls, config: dict[str, Any], settings: dict[str, Any]) -> Self:
        vision = config["vision_config"]
        edge = vision.get("image_size", 448)
        if settings.get("size", {"height": 336, "width": 336}) != {"height": edge, "width": edge}:
            raise ValueError("size must be the tower's image_size")
        patches = (edge // vision.get("patch_size", 14)) ** 2
        return cls(
            tile_edge=edge,
            tile_patches=patches + 1,  # with the class token
            tile_features=round(patches * vision.get("pixel_shuffle_ratio", 0.5) ** 2),
            max_tiles=read_count(settings, "max_patches", 16),
            fills_largest_canvas=settings.get("resize_to_max_canvas", False),
            resample=Resampling(settings.get("resample", Resampling.BILINEAR)),
            normalization=Bfloat16Normalization.read(settings),
        )

    def layout(self, width: int, height: int) -> Layout:
        columns, rows = self._grid(width, height)
        features = self.feature_token * self.tile_features
        line = "<|tile_x_separator|>".join([features] * columns) + "<|tile_y_separator|>"
        lines = rows if columns * rows > 1 else 0
        text = f"<|image_start|>{line * lines}{self.placeholder}{features}<|image_end|>"
        tiles = columns * lines + 1
        return Layout(text, tiles * self.tile_features, (self.tile_patches,) * tiles)

    def pixels(self, image: Image) -> Pixels:
        """Returns [tile, channel, height, width]."""
        edge = self.tile_edge
        columns, rows = self._grid(*image.size)
        size = self._scaled(*image.size, canvas=(columns * edge, rows * edge))
        scaled = image.resize(size, self.resample)
        corners = ((x * edge, y * edge) for y in range(rows) for x in range(columns))
        # What a crop takes from beyond the picture is black.
        tiles = [scaled.crop((left, top, left + edge, top + edge)) for left, top in corners]
        if len(tiles) > 1:
            tiles.append(image.resize((edge, edge), self.resample))
        return np.stack([self.normalization.apply(tile) for tile in tiles])

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Returns the columns and rows of the canvas: the least that the picture fits unshrunk.

        If there is none, it is the least of those that shrink it least.
        """
        scales = {
            (columns, rows): min(columns * self.tile_edge / width, rows * self.tile_edge / height)
            for columns in range(1, self.max_tiles + 1)
            for rows in range(1, self.max_tiles // columns + 1)
        }
        best = max(scales.values())
        if not self.fills_largest_canvas:
            best = min((scale for scale in scales.values() if scale >= 1), default=best)
        return min((grid for grid, scale in scales.items() if scale == best), key=math.prod)

    def _scaled(self, width: int, height: int, canvas: tuple[int, int]) -> tuple[int, int]:
        """Fits a size into the canvas. Unless it is to fill that, it grows only up to a tile."""
        room_x, room_y = canvas
        if not self.fills_largest_canvas:
            room_x = min(max(width, self.tile_edge), room_x)
            room_y = min(max(height, self.tile_edge), room_y)
        if room_x / width < room_y / height:
            return room_x, max(1, min(math.floor(height * (room_x / width)), room_y))
        return max(1, min(math.floor(width * (room_y / height)), room_x)), room_y
