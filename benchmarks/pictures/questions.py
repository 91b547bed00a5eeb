"""Questions about pictures that no cache has seen."""

import base64
import io
import random
from typing import Any, NamedTuple

from PIL import Image, ImageDraw

_SHAPES = 60


class Size(NamedTuple):
    width: int
    height: int

    @classmethod
    def parse(cls, text: str) -> "Size":
        return cls(*map(int, text.split("x")))

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


def new_question(size: Size) -> list[dict[str, Any]]:
    """Returns OpenAI's messages, with a JPEG of random discs on grain."""
    image = Image.effect_noise(size, 20).convert("RGB")
    for _ in range(_SHAPES):
        left, top, span = (random.randrange(max(size) // part) for part in (1, 1, 4))
        colour = "#" + random.randbytes(3).hex()
        ImageDraw.Draw(image).ellipse((left, top, left + span, top + span), colour)
    file = io.BytesIO()
    image.save(file, "JPEG", quality=90)
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    parts = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "What is in this picture?"},
    ]
    return [{"role": "user", "content": parts}]
