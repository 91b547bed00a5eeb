"""Idefics3 and SmolVLM: a grid of square tiles, and then the whole picture as one more."""

import itertools
import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from PIL.Image import Image, Resampling

from kvrelay.internal.pictures.processor import Layout, Normalization, Pixels

_BORDER = "<fake_token_around_image>"
_LONGEST_EDGE = 4096  # whatever the settings say


@dataclass(frozen=True, kw_only=True)
class Idefics3Processor:
    placeholder: ClassVar[str] = "<image>"
    feature_token: ClassVar[str] = "<image>"

    longest_edge: int  # that a picture is scaled to, up or down. With 0 it keeps its size
    tile_edge: int
    splits: bool
    tile_patches: int
    tile_features: int
    resample: Resampling
    normalization: Normalization

    @classmethod
    def read(cls, config: dict[str, Any], settings: dict[str, Any]) -> Self:
        vision = config["vision_config"]
        tile_edge = int(settings.get("max_image_size", {}).get("longest_edge", 364))
        if tile_edge != vision.get("image_size", 224):
            raise ValueError("max_image_size must be the tower's image_size")
        patches = (tile_edge // vision.get("patch_size", 32)) ** 2
        longest_edge = int(settings.get("size", {"longest_edge": 4 * 364})["longest_edge"])
        return cls(
            longest_edge=longest_edge if settings.get("do_resize", True) else 0,
            tile_edge=tile_edge,
            splits=settings.get("do_image_splitting", True),
            tile_patches=patches,
            tile_features=patches // config.get("scale_factor", 2) ** 2,
            resample=Resampling(settings.get("resample", Resampling.LANCZOS)),
            normalization=Normalization.read(settings),
        )

    def layout(self, width: int, height: int) -> Layout:
        columns, rows = self._grid(*self._scaled(width, height))
        features = self.feature_token * self.tile_features
        text = f"{_BORDER}<global-img>{features}{_BORDER}"
        if columns * rows == 1:
            return Layout(text, self.tile_features, (self.tile_patches,))
        lines = (
            "".join(f"{_BORDER}<row_{row + 1}_col_{col + 1}>{features}" for col in range(columns))
            for row in range(rows)
        )
        tiles = columns * rows + 1
        text = "\n".join([*lines, "", text])
        return Layout(text, tiles * self.tile_features, (self.tile_patches,) * tiles)

    def pixels(self, image: Image) -> Pixels:
        """Returns [tile, channel, height, width]."""
        edge = self.tile_edge
        image = image.resize(self._scaled(*image.size), self.resample)
        columns, rows = self._grid(*image.size)
        image = image.resize((columns * edge, rows * edge), self.resample)
        corners = itertools.product(range(0, image.height, edge), range(0, image.width, edge))
        tiles = [image.crop((left, top, left + edge, top + edge)) for top, left in corners]
        if len(tiles) > 1:
            tiles.append(image.resize((edge, edge), self.resample))
        return np.stack([self.normalization.apply(tile) for tile in tiles])

    def _scaled(self, width: int, height: int) -> tuple[int, int]:
        """Returns the size whose longer side is `longest_edge`, and whose other one is even."""
        if not self.longest_edge:
            return width, height
        width, height = _with_longer_side(width, height, self.longest_edge, multiple=2)
        if self.longest_edge > _LONGEST_EDGE:
            return _with_longer_side(width, height, _LONGEST_EDGE)
        return width, height

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Returns the columns and rows of tiles that a scaled picture is stretched over."""
        if not self.splits:
            return 1, 1
        edge = self.tile_edge
        width, height = _with_longer_side(
            width, height, math.ceil(max(width, height) / edge) * edge
        )
        return math.ceil(width / edge), math.ceil(height / edge)


def _with_longer_side(width: int, height: int, longer: int, multiple: int = 1) -> tuple[int, int]:
    """Scales a size. Its shorter side is rounded down to a pixel, and then up to a multiple."""
    ratio = width / height
    shorter = int(longer / ratio) if width >= height else int(longer * ratio)
    shorter = max(math.ceil(shorter / multiple) * multiple, 1)
    return (longer, shorter) if width >= height else (shorter, longer)
