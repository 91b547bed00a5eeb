"""Decodes a recording with FFmpeg, as a stream of 16 kHz mono samples."""

import io
import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import chain, groupby
from pathlib import Path
from typing import IO, Self

import av
import numpy as np
from numpy.typing import NDArray

from kvrelay.internal.checkpoint.speech import SAMPLE_RATE
from router.errors import InvalidMedia, MediaTooLarge
from router.media.caps import Caps

_SOURCE_RATES = range(1_000, 768_001)  # from 1 Hz, each sample would become 16,000
_MEMORY_BYTES = 512 << 20
_CPU_SECONDS = 30  # to measure a recording, and then for each block of it

# Only containers that hold their own sound. A playlist would have FFmpeg open files and URLs.
_CONTAINERS = "wav w64 aiff caf mp3 aac amr flac ogg mov matroska asf mpeg"
_DECODERS = """
    pcm_u8 pcm_s8 pcm_s16le pcm_s16be pcm_s24le pcm_s24be pcm_s32le pcm_s32be pcm_f32le pcm_f32be
    pcm_f64le pcm_f64be pcm_alaw pcm_mulaw adpcm_ms adpcm_ima_wav adpcm_ima_qt gsm_ms g722 g726
    mp2 mp2float mp3 mp3float aac ac3 eac3 alac flac vorbis opus libopus speex amrnb amrwb
    wmav1 wmav2 wmapro wmavoice""".split()  # noqa: SIM905
_OPTIONS = {
    "format_whitelist": ",".join(_CONTAINERS.split()),
    "codec_whitelist": ",".join(_DECODERS),  # or opening a film would decode its first frames
    "protocol_whitelist": "none",
}


@dataclass(frozen=True)
class Recording:
    """A sound file that a helper can open: its bytes, or else the path of the router's copy."""

    data: bytes = field(default=b"", repr=False)
    path: Path | None = None

    @classmethod
    def in_file(cls, file: IO[bytes]) -> Self:
        """Refers to a file that has no name, for as long as this process keeps it open."""
        file.flush()
        return cls(path=Path(f"/proc/{os.getpid()}/fd/{file.fileno()}"))

    @property
    def size(self) -> int:
        return self.path.stat().st_size if self.path else len(self.data)

    def open(self) -> IO[bytes]:
        return self.path.open("rb") if self.path else io.BytesIO(self.data)


def read_sound(recording: Recording, max_seconds: float) -> Iterator[NDArray[np.float32]]:
    """Yields the first sound track, a second at a time, as samples from -1 to 1.

    Raises InvalidMedia or MediaTooLarge. Call it in a helper, where its caps hold.
    """
    caps = Caps("The recording", memory_bytes=_MEMORY_BYTES, cpu_seconds=_CPU_SECONDS)
    with caps.enforced():
        _check_packets(recording, max_seconds)
    samples = 0
    with closing(_blocks(recording)) as blocks:
        while True:
            with caps.enforced():
                block = next(blocks, None)
            if block is None:
                break
            samples += len(block)
            _check_duration(samples / SAMPLE_RATE, max_seconds)  # packets can understate it
            yield block
    if not samples:
        raise _invalid("has no sound that can be decoded")


def _check_packets(recording: Recording, max_seconds: float) -> None:
    """Adds up the packets' durations, without decoding. A browser's recording states no total."""
    with _track_of(recording) as track:
        tick_seconds = float(track.time_base or 0)
        ticks = 0
        for packet in _packets(track):
            ticks += packet.duration or 0
            _check_duration(ticks * tick_seconds, max_seconds)


def _check_duration(seconds: float, max_seconds: float) -> None:
    if seconds > max_seconds:
        raise MediaTooLarge(
            f"The recording is longer than this server's limit of {max_seconds:g} s "
            "(--max-audio-duration).",
            param="file",
        )


def _blocks(recording: Recording) -> Generator[NDArray[np.float32], None, None]:
    with _track_of(recording) as track:
        # Recordings that were joined can change their rate or their channels on the way.
        runs = groupby(_frames(track), lambda f: (f.sample_rate, f.layout.name, f.format.name))
        for (rate, _, _), frames in runs:
            if rate not in _SOURCE_RATES:
                raise _invalid(f"has {rate} samples a second, which should be 1,000 to 768,000")
            yield from _resampled(frames)


def _resampled(frames: Iterable[av.AudioFrame]) -> Iterator[NDArray[np.float32]]:
    # To 16 bits, as Whisper's own loader does, so that no NaN survives.
    resampler = av.AudioResampler("s16", rate=SAMPLE_RATE, frame_size=SAMPLE_RATE)
    for frame in chain(frames, [None]):
        for block in resampler.resample(frame):
            # FFmpeg's own mix would drop a channel that it takes for a subwoofer's.
            channels = block.to_ndarray().reshape(block.samples, -1)
            yield channels.mean(axis=1, dtype=np.float32) / np.float32(1 << 15)


def _frames(track: av.AudioStream) -> Iterator[av.AudioFrame]:
    """Decodes the track. As in a player, a few damaged packets are passed over."""
    damaged = 0
    for count, packet in enumerate(_packets(track)):
        try:
            frames = track.decode(packet)
        except av.InvalidDataError:
            damaged += 1
            if damaged > 8 + count // 100:
                raise _invalid("is too damaged to decode") from None
            continue
        for frame in frames:
            frame.pts = None  # or the resampler would act on the file's timestamps
            yield frame


def _packets(track: av.AudioStream) -> "Iterator[av.Packet[av.AudioStream]]":
    assert isinstance(track.container, av.container.InputContainer)
    return track.container.demux(track)


@contextmanager
def _track_of(recording: Recording) -> Iterator[av.AudioStream]:
    """Opens the first sound track for the block, in which FFmpeg's errors become InvalidMedia."""
    container = None
    try:
        with (
            recording.open() as file,
            av.open(file, "r", container_options=_OPTIONS, metadata_errors="ignore") as container,
        ):
            if not container.streams.audio:
                raise _invalid("has no sound track")
            track = container.streams.audio[0]
            if not track.codec_context or track.codec_context.name not in _DECODERS:
                raise _invalid("has sound in a codec that is not supported")
            yield track
    except MemoryError:  # some of FFmpeg's errors are this too
        raise
    except (av.FFmpegError, ValueError) as error:
        if container is None:
            raise _invalid("is not WAV, MP3, M4A, FLAC, Ogg or WebM, or it is damaged") from error
        raise _invalid("is too damaged to decode") from error


def _invalid(problem: str) -> InvalidMedia:
    return InvalidMedia(f"The file {problem}.", param="file")
