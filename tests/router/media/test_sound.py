"""Sound files as people have them, and broken or costly ones."""

import io
import random
import select
import socket
import struct
import time
import tracemalloc
import wave

import av
import numpy as np
import pytest

from router.errors import InvalidMedia, MediaTooLarge
from router.media import sound
from router.media.caps import Caps
from router.media.sound import SAMPLE_RATE, Recording, read_sound
from tests.support.media import plain_picture, sound_file, tone

KINDS = [
    ("wav", "pcm_u8", 8000),
    ("wav", "pcm_s24le", 96_000),
    ("wav", "pcm_f32le", 44_100),
    ("wav", "pcm_mulaw", 8000),
    ("wav", "adpcm_ima_wav", 11_025),
    ("mp3", "libmp3lame", 44_100),
    ("ipod", "aac", 48_000),
    ("ipod", "alac", 22_050),
    ("flac", "flac", 192_000),
    ("ogg", "libopus", 48_000),
    ("webm", "libopus", 48_000),
    ("adts", "aac", 32_000),
    ("aiff", "pcm_s16be", 44_100),
    ("caf", "pcm_s16le", 44_100),
    ("mpeg", "mp2", 44_100),
]


def samples_of(file, max_seconds=60):
    return np.concatenate(list(read_sound(Recording(file), max_seconds)))


def loudness(samples, hertz):
    """The amplitude of a tone in the second that starts a quarter of a second in."""
    second = samples[SAMPLE_RATE // 4 :][:SAMPLE_RATE]
    return 2 * np.abs(np.fft.rfft(second))[hertz] / SAMPLE_RATE


@pytest.mark.parametrize(("format", "codec", "rate"), KINDS)
def test_stereo_at_any_rate_becomes_the_mean_at_16_khz(format, codec, rate):
    samples = samples_of(
        sound_file([tone(1.5, rate, 440), tone(1.5, rate, 1000)], rate, format, codec)
    )
    assert samples.dtype == np.float32
    assert len(samples) / SAMPLE_RATE == pytest.approx(1.5, abs=0.1)
    assert [loudness(samples, hertz) for hertz in (440, 700, 1000)] == pytest.approx(
        [0.25, 0, 0.25], abs=0.03
    )


@pytest.mark.parametrize("channels", [3, 6, 9])
def test_every_channel_of_a_multitrack_recording_is_heard(channels):
    pitches = [300 * (1 + channel) for channel in range(channels)]
    tracks = np.stack([tone(1.5, 22_050, hertz) for hertz in pitches], axis=1)
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((channels, 2, 22_050, 0, "NONE", ""))
        writer.writeframes((tracks * 2**15).astype("<i2").tobytes())
    samples = samples_of(file.getvalue())
    heard = [loudness(samples, hertz) for hertz in pitches]
    assert heard == pytest.approx([0.5 / channels] * channels, rel=0.05)


def test_ogg_vorbis_is_read():
    # FFmpeg's own encoder blurs two channels that differ.
    file = sound_file([tone(1.5, 44_100)] * 2, 44_100, "ogg", "vorbis")
    assert loudness(samples_of(file), 440) == pytest.approx(0.5, abs=0.03)


def test_16_khz_mono_is_read_exactly():
    samples = np.random.default_rng(0).integers(-(2**15), 2**15, 20_001) / 2**15
    assert np.array_equal(samples_of(sound_file([samples], SAMPLE_RATE)), samples)


def test_floats_that_are_no_samples_stay_in_range():
    file = sound_file([[np.nan, np.inf, -1e30, 0] * 500], 44_100, codec="pcm_f32le")
    assert np.abs(samples_of(file)).max() <= 1


def test_joined_files_may_change_their_rate_and_channels():
    first = sound_file([tone(1.5, 44_100, 440)] * 2, 44_100, "mp3", "libmp3lame", write_xing="0")
    second = sound_file([tone(1.5, 22_050, 1000)], 22_050, "mp3", "libmp3lame", write_xing="0")
    samples = samples_of(first + second)
    assert loudness(samples, 440) == pytest.approx(0.5, abs=0.05)
    assert loudness(samples[-24_000:], 1000) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("format", "codec"),
    [("wav", "pcm_s16le"), ("mp3", "libmp3lame"), ("flac", "flac"), ("webm", "libopus")],
)
def test_a_file_that_is_cut_short_is_read_as_far_as_it_goes(format, codec):
    file = sound_file([tone(4, 48_000)], 48_000, format, codec)
    assert 2 < len(samples_of(file[: len(file) * 3 // 4 | 1])) / SAMPLE_RATE < 3.5


def test_a_mostly_damaged_file_is_refused():
    file = bytearray(sound_file([tone(4, 48_000)], 48_000, "ipod", "aac"))
    end = file.index(b"moov") - 4
    file[end // 4 : end] = random.Random(0).randbytes(end - end // 4)
    with pytest.raises(InvalidMedia, match="too damaged"):
        samples_of(bytes(file))


def test_what_has_no_usable_sound_is_explained():
    wav = sound_file([tone(0.1, 8000)], 8000)
    for file, words in [
        (b"", "is not WAV"),
        (b"Dear diary," * 100, "is not WAV"),
        (plain_picture(), "is not WAV"),
        (wav[: wav.index(b"data") + 8], "no sound that can be decoded"),
        (wav[:24] + struct.pack("<I", 100) + wav[28:], "100 samples a second"),
        (sound_file([tone(0.1, 8000)], 8000, "matroska", "tta"), "codec that is not supported"),
        (film(with_sound=False), "no sound track"),
    ]:
        with pytest.raises(InvalidMedia, match=words):
            samples_of(file)


def test_a_films_sound_is_read():
    assert loudness(samples_of(film(with_sound=True)), 440) == pytest.approx(0.5, abs=0.05)


def film(with_sound):
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        video = container.add_stream("mpeg4", 1, width=32, height=32)
        packets = []
        if with_sound:
            audio = container.add_stream("aac", SAMPLE_RATE, layout="mono")
            samples = tone(2, SAMPLE_RATE)[None].astype(np.float32)
            frame = av.AudioFrame.from_ndarray(samples, "fltp", "mono")
            frame.sample_rate = SAMPLE_RATE
            frame.pts = 0
            container.start_encoding()
            packets += [*audio.encode(frame), *audio.encode(None)]
        packets += [*video.encode(av.VideoFrame(32, 32)), *video.encode(None)]
        container.mux(packets)
    return file.getvalue()


@pytest.mark.parametrize("kind", [("flac", "flac", {}), ("webm", "libopus", {"live": "1"})])
def test_a_long_recording_is_refused_before_any_is_decoded(kind, monkeypatch):
    format, codec, options = kind  # a live WebM, as a browser records it, states no duration
    file = sound_file([np.zeros(12 * 8000)], 8000, format, codec, **options)
    assert len(samples_of(file, 13)) == pytest.approx(12 * SAMPLE_RATE, abs=500)
    monkeypatch.delattr(sound, "_blocks")
    with pytest.raises(MediaTooLarge, match=r"11 s \(--max-audio-duration\)"):
        samples_of(file, 11)


def test_the_duration_is_checked_again_while_decoding(monkeypatch):
    monkeypatch.setattr(sound, "_check_packets", lambda *_: None)
    with pytest.raises(MediaTooLarge):
        samples_of(sound_file([tone(3, 8000)], 8000), 2)


def test_a_recording_is_never_in_memory_whole(tmp_path):
    with (tmp_path / "upload").open("wb") as file:
        file.write(sound_file([np.zeros(200 * SAMPLE_RATE)], SAMPLE_RATE))
        (tmp_path / "upload").unlink()
        tracemalloc.start()
        try:
            assert sum(map(len, read_sound(Recording.in_file(file), 200))) == 200 * SAMPLE_RATE
            assert tracemalloc.get_traced_memory()[1] < 1 << 20
        finally:
            tracemalloc.stop()


def test_a_playlist_opens_neither_a_file_nor_a_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.mp3").write_bytes(sound_file([tone(1, 8000)], 8000, "mp3", "libmp3lame"))
    concat = b"ffconcat version 1.0\nfile private.mp3\n"
    with av.open(io.BytesIO(concat)) as unguarded:
        assert list(unguarded.decode(audio=0))
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.mp3"
        hls = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        for playlist in (concat, hls.format(url).encode(), hls.format("private.mp3").encode()):
            with pytest.raises(InvalidMedia, match="is not WAV"):
                samples_of(playlist)
        assert not select.select([server], [], [], 0)[0]


def test_caps_end_work_that_takes_too_much_memory_or_time():
    caps = Caps("It", memory_bytes=64 << 20, cpu_seconds=0.2)
    with pytest.raises(MediaTooLarge, match="too much memory"), caps.enforced():
        np.empty(1 << 30, np.uint8)
    with pytest.raises(MediaTooLarge, match=r"over 0\.2 s"), caps.enforced():
        while True:
            time.monotonic()
    np.empty(1 << 30, np.uint8)
