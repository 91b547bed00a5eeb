"""The log-mel spectrogram that Whisper was trained on."""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.internal.checkpoint.speech import PIECE_SAMPLES, SAMPLE_RATE

_WINDOW_SAMPLES = 400
_HOP_SAMPLES = 160
_DECADES = 8  # of power that are kept, below the loudest
# Slaney's mel scale is linear up to 1 kHz, which is mel 15, and logarithmic above.
_KNEE_HERTZ = 1000
_KNEE_MEL = 15
_LOG_STEP = math.log(6.4) / 27


def log_mel(samples: Tensor, bins: int) -> Tensor:
    """Pads a piece to 30 s, and returns [frame, bin], with a frame for each 10 ms."""
    padded = functional.pad(samples, (0, PIECE_SAMPLES - len(samples)))
    window = torch.hann_window(_WINDOW_SAMPLES)
    spectrum = torch.stft(padded, _WINDOW_SAMPLES, _HOP_SAMPLES, window=window, return_complex=True)
    frames = spectrum.T[:-1]
    power = frames.real.square() + frames.imag.square()
    levels = (power @ _mel_filters(bins)).clamp(min=1e-10).log10()
    return levels.clamp(min=levels.max() - _DECADES) / 4 + 1


@cache
def _mel_filters(bins: int) -> Tensor:
    """Returns [frequency, bin]: triangles of equal area, evenly spaced on the mel scale."""
    highest = SAMPLE_RATE / 2
    highest_mel = _KNEE_MEL + math.log(highest / _KNEE_HERTZ) / _LOG_STEP
    mels = torch.linspace(0, highest_mel, bins + 2, dtype=torch.float64)
    above_knee = (_LOG_STEP * (mels - _KNEE_MEL)).exp()
    corners = _KNEE_HERTZ * torch.where(mels < _KNEE_MEL, mels / _KNEE_MEL, above_knee)
    lows, peaks, highs = corners[:-2], corners[1:-1], corners[2:]
    hertz = torch.linspace(0, highest, _WINDOW_SAMPLES // 2 + 1, dtype=torch.float64)[:, None]
    triangles = torch.minimum((hertz - lows) / (peaks - lows), (highs - hertz) / (highs - peaks))
    return (triangles.clamp(min=0) * 2 / (highs - lows)).float()
