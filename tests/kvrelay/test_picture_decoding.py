"""Picture files as people have them, and broken or costly ones."""

import random

import numpy as np
import pytest
from PIL import ExifTags, Image

from kvrelay.internal.pictures.decoding import (
    OversizedPicture,
    UnreadablePicture,
    check_picture,
    decode_picture,
)
from tests.support.media import plain_picture, png_chunk, png_that_claims, saved

pytestmark = pytest.mark.filterwarnings("ignore:::PIL.Image", "ignore:::PIL.TiffImagePlugin")

Turn = Image.Transpose
# What a camera did to the scene, by the orientation that it wrote.
STORED = {
    2: Turn.FLIP_LEFT_RIGHT,
    3: Turn.ROTATE_180,
    4: Turn.FLIP_TOP_BOTTOM,
    5: Turn.TRANSPOSE,
    6: Turn.ROTATE_90,
    7: Turn.TRANSVERSE,
    8: Turn.ROTATE_270,
}
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF")


def scene():
    image = Image.new("RGB", (96, 64), "white")
    image.paste("red", (0, 0, 48, 32))
    image.paste("blue", (48, 0, 96, 32))
    image.paste("black", (0, 32, 48, 64))
    return image


def assert_shows(file, expected):
    image = decode_picture(file)
    checked = check_picture(file)
    assert (image.mode, image.size) == ("RGB", expected.size)
    assert (checked.width, checked.height) == expected.size
    assert np.abs(np.asarray(image, int) - np.asarray(expected.convert("RGB"))).mean() < 4


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_read(format):
    assert_shows(saved(scene(), format), scene())


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
def test_a_picture_is_turned_upright(format):
    for orientation, turn in STORED.items():
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        assert_shows(saved(scene().transpose(turn), format, exif=exif), scene())


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_broken_exif_data_are_passed_over(format):
    assert_shows(saved(scene(), format, exif=b"Exif\0\0nonsense"), scene())


def test_inks_palettes_greys_and_progressive_scans_are_read():
    assert_shows(saved(scene().convert("CMYK"), "JPEG", progressive=True), scene())
    assert_shows(saved(scene().convert("CMYK"), "TIFF"), scene())
    assert_shows(saved(scene().convert("P")), scene())
    assert_shows(saved(scene().convert("L"), "JPEG"), scene().convert("L"))
    fax = scene().convert("1")
    assert_shows(saved(fax, "TIFF", compression="group4"), fax)


@pytest.mark.parametrize(
    ("format", "dtype", "white"),
    [("PNG", "<u2", 65535), ("TIFF", ">u2", 65535), ("TIFF", "i4", 10**6), ("TIFF", "f4", 1)],
)
def test_deep_greys_are_scaled_and_not_clipped(format, dtype, white):
    grey = scene().convert("L")
    deep = Image.fromarray((np.asarray(grey) / 255 * white).astype(dtype))
    assert_shows(saved(deep, format), grey)


def test_what_is_transparent_is_white():
    text = Image.new("RGBA", (32, 32), (0, 0, 0, 0))
    text.paste((0, 0, 0, 255), (0, 0, 16, 32))
    page = Image.new("RGB", (32, 32), "white")
    page.paste("black", (0, 0, 16, 32))
    for file in (saved(text), saved(text.convert("LA")), saved(text, "WEBP"), saved(text, "GIF")):
        assert_shows(file, page)
    assert_shows(saved(Image.new("RGBA", (8, 8), (0, 0, 0, 128))), Image.new("L", (8, 8), 127))


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG", "TIFF", "MPO"])
def test_the_first_of_several_frames_is_taken(format):
    later = [Image.new("RGB", scene().size, "green")]
    assert_shows(saved(scene(), format, save_all=True, append_images=later), scene())


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (b"", "is not JPEG"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "is not JPEG"),
        (saved(scene(), "EPS"), "is not JPEG"),  # for which Pillow would run Ghostscript
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        (saved(scene(), "JPEG")[:-100], "damaged"),
        (saved(scene())[:-60], "damaged"),
        (png_that_claims(100, 100), "damaged"),
    ],
    ids=range(7),
)
def test_an_unreadable_file_is_explained(file, words):
    for read in (check_picture, decode_picture):
        with pytest.raises(UnreadablePicture, match=words):
            read(file)


@pytest.mark.parametrize("side", [9000, 10_000, 60_000])
def test_too_many_pixels_are_refused_from_the_header(side):
    with pytest.raises(OversizedPicture, match="80,000,000 pixels"):
        check_picture(png_that_claims(side, side))


def test_an_endless_line_of_pixels_is_refused():
    with pytest.raises(OversizedPicture, match="a side"):
        check_picture(png_that_claims(1, 70_000))


def test_a_jpeg_of_endless_scans_is_refused():
    file = plain_picture(format="JPEG")
    scan = file[file.index(b"\xff\xda") : -2]
    with pytest.raises(OversizedPicture, match="100 scans"):
        check_picture(file[:-2] + 100 * scan + file[-2:])


def test_an_orientation_after_a_pngs_pixels_counts():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    file = saved(scene().transpose(STORED[6]))
    assert_shows(file[:-12] + png_chunk(b"eXIf", exif.tobytes()[6:]) + file[-12:], scene())


@pytest.mark.parametrize("format", FORMATS)
def test_a_damaged_file_that_passes_the_check_decodes_to_the_checked_size(format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    whole = saved(scene().resize((24, 16)), format, exif=exif)
    chance = random.Random(0)
    passed = 0
    for _ in range(100):
        file = bytearray(whole)
        file[chance.randrange(len(file))] = chance.randrange(256)
        try:
            checked = check_picture(bytes(file))
        except UnreadablePicture:
            continue
        assert decode_picture(bytes(file)).size == (checked.width, checked.height)
        passed += 1
    assert passed
