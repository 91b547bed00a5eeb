"""Makes picture and sound files."""

import base64
import io
import struct
import zlib

import av
import numpy as np
from PIL import Image


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def plain_picture(colour="red", size=(48, 32), format="PNG"):
    return saved(Image.new("RGB", size, colour), format)


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png_that_claims(width, height):
    """A PNG whose header has that size, and whose pixels would fail to decode."""
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + png_chunk(b"IHDR", header) + png_chunk(b"IDAT", b"broken")


def tone(seconds, rate, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def sound_file(channels, rate, format="wav", codec="pcm_s16le", **options):
    """Encodes one or two channels of samples from -1 to 1. `options` are the container's."""
    layout = "stereo" if len(channels) == 2 else "mono"
    file = io.BytesIO()
    with av.open(file, "w", format, options=options) as container:
        stream = container.add_stream(codec, rate, layout=layout)
        stream.codec_context.options = {"strict": "experimental"}
        frame = av.AudioFrame.from_ndarray(np.array(channels, np.float32), "fltp", layout)
        frame.sample_rate = rate
        frame.pts = 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()
