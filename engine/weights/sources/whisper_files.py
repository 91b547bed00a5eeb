"""Whisper's weights, in the shapes that its programs take."""

import torch
from torch import Tensor

from engine.weights.formats.stored import Floats, Stored
from engine.weights.sources.source import Safetensors

_CONVOLUTIONS = ("model.encoder.conv1.weight", "model.encoder.conv2.weight")
_TAPS = 3


class WhisperFiles(Safetensors):
    """Flattens the convolutions, and gives keys a bias of zeros, so that Q, K and V can fuse."""

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name.endswith(".k_proj.bias") and not self.has(name):
            return torch.zeros(shape)
        return super().read(name, shape)

    def open(self, name: str, shape: tuple[int, int], index: int | None = None) -> Stored:
        if name not in _CONVOLUTIONS:
            return super().open(name, shape, index)
        outputs, inputs = shape
        stored_shape = (outputs, inputs // _TAPS, _TAPS)
        return Floats(lambda rows: self.read(name, stored_shape).flatten(1)[rows])
