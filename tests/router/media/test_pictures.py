"""The caps on a picture whose header is harmless."""

import zlib

import pytest

from router.errors import MediaTooLarge
from router.media import pictures
from router.media.pictures import PictureReader
from router.media.sources import PictureSource
from tests.support.media import plain_picture, png_chunk, png_that_claims

_HEADER_BYTES = 33


def read(file):
    return PictureReader(1 << 30, {}).read([PictureSource(file, "image", "input.0", True)])


def test_a_file_that_takes_too_long_is_refused(monkeypatch):
    monkeypatch.setattr(pictures, "_CPU_SECONDS", 0.1)
    file = plain_picture()
    profiles = 5000 * png_chunk(b"iCCP", b"a\0\0" + zlib.compress(bytes(1_000_000)))
    with pytest.raises(MediaTooLarge, match=r"over 0\.1 s"):
        read(file[:_HEADER_BYTES] + profiles + file[_HEADER_BYTES:])


def test_a_file_that_takes_too_much_memory_is_refused(monkeypatch):
    monkeypatch.setattr(pictures, "_MEMORY_BYTES", 16 << 20)
    with pytest.raises(MediaTooLarge, match="too much memory"):
        read(png_that_claims(8900, 8900))
    assert read(plain_picture())
