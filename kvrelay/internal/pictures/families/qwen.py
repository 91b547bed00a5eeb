"""Qwen2.5-VL, Qwen3-VL and Qwen3.5: the whole picture, in about its own size."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from PIL.Image import Image, Resampling

from kvrelay.internal.pictures.processor import Layout, Normalization, Pixels, read_count

_MAX_ASPECT_RATIO = 200
_CLIP = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}


@dataclass(frozen=True, kw_only=True)
class QwenProcessor:
    placeholder: ClassVar[str] = "<|image_pad|>"
    feature_token: ClassVar[str] = "<|image_pad|>"

    token_edge: int  # in pixels
    token_patches: int
    min_pixels: int
    max_pixels: int
    resample: Resampling
    normalization: Normalization

    @classmethod
    def read(cls, config: dict[str, Any], settings: dict[str, Any]) -> Self:
        vision = config["vision_config"]
        patch_size = read_count(settings, "patch_size", 14)
        merged = read_count(settings, "merge_size", 2)
        if patch_size != vision.get("patch_size", patch_size):
            raise ValueError("patch_size must be the tower's")
        if merged != vision.get("spatial_merge_size", 2):
            raise ValueError("merge_size must be the tower's spatial_merge_size")
        # Despite their names, the two edges are areas.
        size = settings.get("size", {})
        return cls(
            token_edge=patch_size * merged,
            token_patches=merged**2,
            min_pixels=read_count(settings, "min_pixels", size.get("shortest_edge", 56 * 56)),
            max_pixels=read_count(settings, "max_pixels", size.get("longest_edge", 28 * 28 * 1280)),
            resample=Resampling(settings.get("resample", Resampling.BICUBIC)),
            normalization=Normalization.read(_CLIP | settings),
        )

    def layout(self, width: int, height: int) -> Layout:
        if max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
            raise ValueError(f"One side is more than {_MAX_ASPECT_RATIO} times the other.")
        columns, rows = self._grid(width, height)
        tokens = columns * rows
        patches = tokens * self.token_patches
        return Layout(self.feature_token * tokens, tokens, (patches,), max(columns, rows))

    def pixels(self, image: Image) -> Pixels:
        """Returns [channel, height, width]."""
        columns, rows = self._grid(*image.size)
        size = (columns * self.token_edge, rows * self.token_edge)
        return self.normalization.apply(image.resize(size, self.resample))

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Returns the columns and rows of tokens that are nearest a size, within the areas."""
        edge = self.token_edge
        columns, rows = (round(side / edge) for side in (width, height))
        area = columns * rows * edge**2
        if area > self.max_pixels:
            shrink = math.sqrt(width * height / self.max_pixels)
            columns, rows = (math.floor(side / shrink / edge) for side in (width, height))
        elif area < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (width * height))
            columns, rows = (math.ceil(side * grow / edge) for side in (width, height))
        return max(columns, 1), max(rows, 1)
