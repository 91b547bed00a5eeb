"""Decodes a picture's file."""

import io

from PIL import Image, ImageOps


def decode_picture(data: bytes) -> Image.Image:
    """Returns the picture upright, in RGB."""
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
