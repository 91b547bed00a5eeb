"""Gemma 3: the picture squeezed into one square, and with pan and scan some crops of it too."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from PIL.Image import Image, Resampling

from kvrelay.internal.pictures.processor import Layout, Normalization, Pixels, read_count

Box = tuple[int, int, int, int]  # left, top, right, bottom


@dataclass(frozen=True)
class PanAndScan:
    """Cuts a long picture across its longer side, into crops that are about square."""

    min_ratio: float
    min_edge: int
    max_crops: int

    def crops(self, width: int, height: int) -> list[Box]:
        shorter, longer = sorted((width, height))
        if longer / shorter < self.min_ratio:
            return []
        count = min(math.floor(longer / shorter + 0.5), longer // self.min_edge)
        count = min(max(count, 2), self.max_crops)
        step = math.ceil(longer / count)
        if min(step, shorter) < self.min_edge:
            return []
        spans = ((i * step, min((i + 1) * step, longer)) for i in range(count))
        return [(a, 0, b, height) if width >= height else (0, a, width, b) for a, b in spans]


@dataclass(frozen=True, kw_only=True)
class Gemma3Processor:
    placeholder: ClassVar[str] = "<start_of_image>"
    feature_token: ClassVar[str] = "<image_soft_token>"

    tile_edge: int
    tile_patches: int
    tile_features: int
    pan_and_scan: PanAndScan | None
    resample: Resampling
    normalization: Normalization

    @classmethod
    def read(cls, config: dict[str, Any], settings: dict[str, Any]) -> Self:
        vision = config["vision_config"]
        edge = vision.get("image_size", 224)
        if settings.get("size", {"height": 224, "width": 224}) != {"height": edge, "width": edge}:
            raise ValueError("size must be the tower's image_size")
        pan_and_scan = PanAndScan(
            float(settings.get("pan_and_scan_min_ratio_to_activate", 1.2)),
            read_count(settings, "pan_and_scan_min_crop_size", 256),
            read_count(settings, "pan_and_scan_max_num_crops", 4),
        )
        return cls(
            tile_edge=edge,
            tile_patches=(edge // vision.get("patch_size", 16)) ** 2,
            tile_features=read_count(config, "mm_tokens_per_image", 256),
            pan_and_scan=pan_and_scan if settings.get("do_pan_and_scan") else None,
            resample=Resampling(settings.get("resample", Resampling.BILINEAR)),
            normalization=Normalization.read(settings),
        )

    def layout(self, width: int, height: int) -> Layout:
        text = f"\n\n{self.placeholder}{self.feature_token * self.tile_features}<end_of_image>\n\n"
        if crops := len(self._crops(width, height)):
            whole = f"Here is the original image {text}"
            text = f"{whole} and here are some crops to help you see better" + f" {text}" * crops
        tiles = 1 + crops
        return Layout(text, tiles * self.tile_features, (self.tile_patches,) * tiles)

    def pixels(self, image: Image) -> Pixels:
        """Returns [tile, channel, height, width]."""
        tiles = [image, *map(image.crop, self._crops(*image.size))]
        size = (self.tile_edge, self.tile_edge)
        return np.stack([self.normalization.apply(t.resize(size, self.resample)) for t in tiles])

    def _crops(self, width: int, height: int) -> list[Box]:
        return self.pan_and_scan.crops(width, height) if self.pan_and_scan else []
