"""What a family does to a picture before its tower: the tokens that it takes, and its pixels."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

Pixels = NDArray[np.float32]


class Layout(NamedTuple):
    """A picture's place in a prompt. It follows from the picture's size alone."""

    text: str  # replaces the placeholder, before the prompt is tokenised
    features: int  # the feature tokens in that text
    tiles: tuple[int, ...]  # the patches of each sequence that the tower attends over
    rope_positions: int = 0  # from the first feature token to the last, or 0 for one each


class Processor(Protocol):
    """A checkpoint's preprocessing. A router calls `layout`, and a prefill node `pixels`."""

    @property
    def placeholder(self) -> str:
        """What the chat template writes for a picture."""

    @property
    def feature_token(self) -> str:
        """The token whose embedding a row of the tower's output replaces."""

    def layout(self, width: int, height: int) -> Layout:
        """Raises ValueError, with a message for the client, if the family takes no such size."""

    def pixels(self, image: Image) -> Pixels:
        """Resizes, cuts and normalises an RGB image into what the family's tower takes."""


def read_count(settings: dict[str, Any], key: str, default: int) -> int:
    """Reads a setting that must be a positive whole number."""
    value = settings.get(key, default)
    if type(value) is not int or value < 1:
        raise ValueError(f"{key} must be a positive whole number")
    return value


@dataclass(frozen=True)
class Normalization:
    """Turns bytes into the floats that a tower was trained on."""

    scale: float
    mean: tuple[float, ...]  # of each channel, or one for all
    std: tuple[float, ...]

    @classmethod
    def read(cls, settings: dict[str, Any]) -> Self:
        """Reads an image processor's settings. What they leave out maps bytes to [-1, 1]."""
        rescales = settings.get("do_rescale", True)
        scale = float(settings.get("rescale_factor", 1 / 255)) if rescales else 1.0
        if not settings.get("do_normalize", True):
            return cls(scale, (0.0,), (1.0,))
        mean, std = (np.ravel(settings.get(key, 0.5)) for key in ("image_mean", "image_std"))
        return cls(scale, tuple(map(float, mean)), tuple(map(float, std)))

    def apply(self, image: Image) -> Pixels:
        """Returns [channel, height, width]."""
        scaled = self.round((np.arange(256) * self.scale).astype(np.float32))
        mean, std = (np.resize(each, (3, 1)).astype(np.float32) for each in (self.mean, self.std))
        tables = self.round(self.round(scaled - mean) / std)  # [channel, byte]
        channels = zip(tables, image.split(), strict=True)
        return np.stack([table.take(np.asarray(channel)) for table, channel in channels])

    def round(self, values: Pixels) -> Pixels:
        """Rounds the result of a step to the type that the family computes in."""
        return values
