"""From a piece of sound to the encoder's states."""

from collections.abc import Generator

import torch
from torch import Tensor
from torch.nn import functional

from engine.encode_pass import no_cache
from engine.graph.backend import Backend
from engine.models.whisper import TAPS
from engine.speech.piece_pass import PiecePass
from engine.speech.spectrogram import log_mel
from kvrelay.internal.checkpoint.speech import PIECE_POSITIONS

_STRIDE = 2  # of the second convolution


class SpeechEncoder:
    """Encodes one piece at a time. Its 1,500 rows are enough to keep the kernels busy."""

    def __init__(self, stem: Backend, encode: Backend, dtype: torch.dtype, threads: int) -> None:
        """Attention's products are as exact as `dtype`."""
        self._stem = PiecePass(stem, _STRIDE * PIECE_POSITIONS, threads)
        self._encode = PiecePass(encode, PIECE_POSITIONS, threads)
        self._mel_bins = stem.program.inputs[0].width // TAPS
        self._states_dtype = torch.float32 if dtype == torch.float32 else torch.float16
        self._no_cache = no_cache(encode.program, dtype)

    def run(self, samples: Tensor) -> Generator[None, None, Tensor]:
        """Yields after each tile of work, and returns [position, width] as the wire has it."""
        frames = log_mel(samples, self._mel_bins)
        frames = yield from self._stem.run([_windows(frames, stride=1)], self._no_cache)
        inputs = [_windows(frames, _STRIDE), torch.arange(PIECE_POSITIONS)[:, None]]
        states = yield from self._encode.run(inputs, self._no_cache)
        return states.to(self._states_dtype, memory_format=torch.contiguous_format, copy=True)


def _windows(frames: Tensor, stride: int) -> Tensor:
    """Returns what a convolution sees of [frame, channel], as [row, channel, tap]."""
    return functional.pad(frames, (0, 0, TAPS // 2, TAPS // 2)).unfold(0, TAPS, stride)
