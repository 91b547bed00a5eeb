"""Speech to measure with."""

import math
import re
import subprocess
import wave
from pathlib import Path
from typing import IO

import numpy as np

from kvrelay.internal.checkpoint.speech import SAMPLE_RATE
from router.media.pauses import Samples
from router.media.sound import Recording, read_sound

_PAGE = Path(__file__).parents[2] / "docs/architecture.md"
_MOST_WORDS = 2000


def prose() -> str:
    """Returns the architecture's plain sentences, without tables, code or links."""
    lines = [line for line in _PAGE.read_text().splitlines() if not line.startswith(("|", "#"))]
    sentences = re.split(r"(?<=\.)\s+", " ".join(lines))
    plain = [each for each in sentences if re.fullmatch(r"[A-Za-z ,'-]{30,}\.", each)]
    return " ".join(" ".join(plain).split()[:_MOST_WORDS])


def speech_of(path: Path | None, seconds: float) -> Samples:
    if path:
        recording = Recording(path=path)
    else:
        command = ["espeak-ng", "--stdout", "--stdin", "-v", "en-us", "-s", "160"]
        recording = Recording(subprocess.check_output(command, input=prose().encode()))
    samples = np.concatenate(list(read_sound(recording, math.inf)))
    return np.resize((samples * (1 << 15)).astype(np.int16), round(seconds * SAMPLE_RATE))


def write_wav(file: IO[bytes], samples: Samples, repeats: int = 1) -> None:
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        for _ in range(repeats):
            sound.writeframes(samples.tobytes())
    file.seek(0)
