"""Text for a terminal."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Removes control characters, so that what a server sends cannot drive the terminal."""
    return _CONTROL.sub("", text)
