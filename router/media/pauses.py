"""Cuts sound into pieces that a model can take, at its pauses, and leaves out silence."""

from collections.abc import Generator, Iterable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from kvrelay.internal.checkpoint.speech import PIECE_SAMPLES, SAMPLE_RATE
from router.media.sound import Recording, read_sound

Samples = NDArray[np.int16]

_FRAME = SAMPLE_RATE // 20  # samples whose power is measured together
_WINDOW = np.hanning(_FRAME).astype(np.float32)
_VOICE_BINS = slice(10, 200)  # 200 Hz to 4 kHz
_SYLLABLE_FRAMES = 3
_BACKGROUND_FRAMES = 40  # over which noise keeps its level
_BACKGROUND_SHARE = 0.2  # of those, the quietest, in which nobody is taken to speak
_PAUSE_FRAMES = 6  # longer than the gaps within a phrase
_PAUSE_SHARE = 0.005  # of the usual power, below which so many frames are surely a pause
_EARLIEST_CUT = 20 * SAMPLE_RATE
_LEAD = SAMPLE_RATE // 2  # of a pause, that is kept before a piece's first sound
_FLOOR = 1.0  # about 80 dB below full scale. Added to every power, it hides rounding
_ALIKE = 2.0  # the ratio of two powers that sound equally loud


class Piece(NamedTuple):
    begin: int  # its first sample's place in the recording
    samples: Samples

    @property
    def end(self) -> int:
        return self.begin + len(self.samples)

    def after(self, count: int) -> "Piece":
        return Piece(self.begin + count, self.samples[count:])


def read_pieces(recording: Recording, max_seconds: float) -> Generator[Piece, None, None]:
    """Decodes a recording and cuts it. Call it in a helper."""
    return cut_at_pauses(read_sound(recording, max_seconds))


def cut_at_pauses(blocks: Iterable[NDArray[np.float32]]) -> Generator[Piece, None, None]:
    """Yields the pieces that are not silent, and last an empty one at the recording's end.

    It holds about one piece at a time. A recording that fits in one piece is left whole.
    """
    rest = Piece(0, np.empty(0, np.int16))
    for block in blocks:
        rounded = (block * (1 << 15)).clip(-(1 << 15), (1 << 15) - 1).astype(np.int16)
        rest = Piece(rest.begin, np.concatenate([rest.samples, rounded]))
        while len(rest.samples) > PIECE_SAMPLES:
            if pause := _leading_pause(rest.samples[:PIECE_SAMPLES]):
                rest = rest.after(pause)
                continue
            cut = _last_deep_pause(rest.samples[:PIECE_SAMPLES])
            if not is_silent(rest.samples[:cut]):
                yield Piece(rest.begin, rest.samples[:cut])
            rest = rest.after(cut)
    if not is_silent(rest.samples):
        yield rest.after(_leading_pause(rest.samples)) if rest.begin else rest
    yield rest.after(len(rest.samples))


def is_silent(samples: Samples) -> bool:
    """Whether nothing stands out from the sound around it for a syllable's length.

    That holds for hiss, hum, rumble and clicks too, however loud they are.
    """
    powers = _frame_powers(samples)
    if len(powers) < _SYLLABLE_FRAMES:
        return True
    stretches = sliding_window_view(powers, min(len(powers), _BACKGROUND_FRAMES))
    sustained = sliding_window_view(stretches, _SYLLABLE_FRAMES, axis=1).min(axis=2)
    backgrounds = np.quantile(stretches, _BACKGROUND_SHARE, axis=1)
    return bool(np.all(sustained.max(axis=1) < _ALIKE * backgrounds))


def _leading_pause(samples: Samples) -> int:
    """Counts the samples of a pause to skip. The model takes speech to begin within a second."""
    powers = _frame_powers(samples)
    if len(powers) < _PAUSE_FRAMES:
        return 0
    is_loud = powers > _ALIKE * _pause_powers(powers).min()
    quiet = _FRAME * (int(is_loud.argmax()) if is_loud.any() else len(powers))
    return quiet - _LEAD if quiet >= 2 * _LEAD else 0


def _last_deep_pause(samples: Samples) -> int:
    """Returns the middle of the last pause, or else of the last stretch as quiet as any."""
    powers = _pause_powers(_frame_powers(samples[_EARLIEST_CUT:]))
    threshold = max(_PAUSE_SHARE * np.median(powers), _ALIKE * powers.min())
    frame = int(np.flatnonzero(powers <= threshold)[-1])
    return _EARLIEST_CUT + _FRAME * (frame + _PAUSE_FRAMES // 2)


def _frame_powers(samples: Samples) -> NDArray[np.float32]:
    """Returns each frame's power at the frequencies of a voice."""
    frames = samples[: len(samples) // _FRAME * _FRAME].reshape(-1, _FRAME)
    spectra = np.fft.rfft(frames * _WINDOW, norm="forward")[:, _VOICE_BINS]
    return np.asarray(np.square(np.abs(spectra)).sum(axis=1) + _FLOOR)


def _pause_powers(powers: NDArray[np.float32]) -> NDArray[np.floating]:
    """Returns the mean power of each stretch of a pause's length, by its first frame."""
    return np.convolve(powers, np.full(_PAUSE_FRAMES, 1 / _PAUSE_FRAMES), "valid")
