"""Gemma 4: the whole picture, scaled up or down to fill a budget of tokens."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from PIL.Image import Image, Resampling

from kvrelay.internal.pictures.processor import Layout, Normalization, Pixels, read_count

_UNNORMALIZED = {"do_normalize": False, "image_mean": 0.0, "image_std": 1.0}


@dataclass(frozen=True, kw_only=True)
class Gemma4Processor:
    placeholder: ClassVar[str] = "<|image|>"
    feature_token: ClassVar[str] = "<|image|>"

    token_edge: int  # in pixels
    token_patches: int
    max_tokens: int
    resample: Resampling
    normalization: Normalization

    @classmethod
    def read(cls, config: dict[str, Any], settings: dict[str, Any]) -> Self:
        vision = config["vision_config"]
        sizes = {"patch_size": 16, "pooling_kernel_size": 3}
        for key, default in sizes.items():
            if settings.get(key, default) != vision.get(key, default):
                raise ValueError(f"{key} must be the tower's")
        patch_size, pooled = (read_count(vision, key, default) for key, default in sizes.items())
        return cls(
            token_edge=patch_size * pooled,
            token_patches=1 if config["model_type"] == "gemma4_unified" else pooled**2,
            max_tokens=read_count(settings, "max_soft_tokens", 280),
            resample=Resampling(settings.get("resample", Resampling.BICUBIC)),
            normalization=Normalization.read(_UNNORMALIZED | settings),
        )

    def layout(self, width: int, height: int) -> Layout:
        tokens = math.prod(self._grid(width, height))
        text = f"<|image>{self.feature_token * tokens}<image|>"
        return Layout(text, tokens, (tokens * self.token_patches,))

    def pixels(self, image: Image) -> Pixels:
        """Returns [channel, height, width]."""
        columns, rows = self._grid(*image.size)
        size = (columns * self.token_edge, rows * self.token_edge)
        return self.normalization.apply(image.resize(size, self.resample))

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Returns the columns and rows of tokens."""
        edge = self.token_edge
        scale = math.sqrt(self.max_tokens * edge**2 / (width * height))
        columns, rows = (math.floor(scale * side / edge) for side in (width, height))
        if not rows:
            return min(width // height, self.max_tokens), 1
        if not columns:
            return 1, min(height // width, self.max_tokens)
        return columns, rows
