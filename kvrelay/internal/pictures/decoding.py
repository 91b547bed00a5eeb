"""Decodes a picture's file with Pillow. A router checks it first, so no node meets a broken one."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from kvrelay.internal.pictures.picture import Picture

MAX_PIXELS = 80_000_000  # an A3 page at 600 dpi has 70 million
MAX_SIDE = 65_535  # as in JPEG. Resizing a longer line of pixels would take gigabytes

# Never all of Pillow's formats: for some it runs other programs, such as Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF")
# Each scan of a progressive JPEG is a pass over all its pixels, and can be as short as 20 bytes.
_MAX_SCANS = 100
_START_OF_SCAN = re.compile(rb"\xff\xda\x00(?:\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)")
_SIDEWAYS = (5, 6, 7, 8)  # EXIF's orientations that swap width and height

Image.init()  # once, and not in each helper that a router forks
warnings.filterwarnings("ignore", module=r"PIL\.")  # a client's odd file is nothing for the log


class UnreadablePicture(Exception):
    """Its message goes on from a subject such as "Picture 2"."""


class OversizedPicture(UnreadablePicture):
    pass


def decode_picture(data: bytes) -> Image.Image:
    """Returns the picture upright, in RGB, and on white. Of several frames it takes the first."""
    with _explaining_faults():
        image = _open(data)
        image.load()
        with suppress(Exception):  # broken EXIF data do not spoil the pixels
            ImageOps.exif_transpose(image, in_place=True)
        return _as_rgb(image)


def stated_pixels(data: bytes) -> int:
    """Returns the number of pixels in the file's header, and decodes none."""
    with _explaining_faults():
        image = _open(data)
        return image.width * image.height


def check_picture(data: bytes) -> Picture:
    """Returns the file with the size that `decode_picture` will give, or raises as that would."""
    with _explaining_faults():
        image = _open(data)
        width, height = image.size
        image.draft(None, (1, 1))  # all of a JPEG is still read, but at an eighth of its size
        image.load()
        _as_rgb(image.crop((0, 0, 1, 1)))
    with suppress(Exception):
        if image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS:
            return Picture(data, height, width)
    return Picture(data, width, height)


def _open(data: bytes) -> Image.Image:
    """Reads the header, and refuses a file that would be too costly to decode."""
    try:
        image = Image.open(io.BytesIO(data), formats=[f for f in _FORMATS if f in Image.OPEN])
    except UnidentifiedImageError:
        if data[4:8] == b"ftyp" and data[8:11] in (b"hei", b"hev"):
            raise UnreadablePicture("is HEIC, which is not supported. Save it as JPEG") from None
        raise UnreadablePicture("is not JPEG, PNG, WebP, GIF, AVIF, BMP or TIFF") from None
    except Image.DecompressionBombError:
        raise OversizedPicture(f"has more than the limit of {MAX_PIXELS:,} pixels") from None
    size = f"{image.width} x {image.height}"
    if max(image.size) > MAX_SIDE:
        raise OversizedPicture(f"is {size}, and the limit for a side is {MAX_SIDE:,} pixels")
    if image.width * image.height > MAX_PIXELS:
        raise OversizedPicture(f"is {size}, which is more than the limit of {MAX_PIXELS:,} pixels")
    if image.format in ("JPEG", "MPO") and len(_START_OF_SCAN.findall(data)) > _MAX_SCANS:
        raise OversizedPicture(f"is a JPEG with more than the limit of {_MAX_SCANS} scans")
    return image


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _as_8_bit_grey(image)
    if image.has_transparency_data:  # without its alpha, black text would be on black
        image = image.convert("RGBA")
        page = Image.new("RGB", image.size, "white")
        page.paste(image, mask=image)
        return page
    return image if image.mode == "RGB" else image.convert("RGB")


def _as_8_bit_grey(image: Image.Image) -> Image.Image:
    """Scales deep greys down. Pillow's own conversion would make all from 255 up white."""
    values = np.asarray(image)
    if image.mode.startswith("I;16"):
        return Image.fromarray((values >> 8).astype(np.uint8))
    values = np.nan_to_num(values, posinf=0, neginf=0)  # 32 bits have no agreed black and white
    darkest = float(values.min())
    span = float(values.max()) - darkest or 1
    return Image.fromarray(((values - darkest) * (255 / span)).round().astype(np.uint8))


@contextmanager
def _explaining_faults() -> Iterator[None]:
    try:
        yield
    except (UnreadablePicture, MemoryError):
        raise
    except Exception as error:  # Pillow's plugins raise errors of many kinds
        raise UnreadablePicture(f"is damaged: {str(error)[:100]}") from error
