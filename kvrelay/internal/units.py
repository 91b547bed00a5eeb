"""Reads and prints sizes and times, for flags and messages.

A parser raises ValueError with what it expected, and takes back str() of its own result.
"""

import math
import re

_DECIMAL_SUFFIXES = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_SUFFIXES = {"": 1, **_DECIMAL_SUFFIXES, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_MILLISECONDS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000}


def parse_size(text: str) -> int:
    """Reads a positive count as vLLM does: 32k is 32,000 and 32K is 32,768. 4GiB and 4GB work."""
    text = text.strip()
    if text.endswith("iB"):
        text = text[:-2].upper()
    elif text.endswith("B"):
        text = text[:-1].lower()
    number = text.rstrip("".join(_SUFFIXES))
    try:
        size = int(float(number) * _SUFFIXES[text[len(number) :]])
    except (ValueError, KeyError, OverflowError):
        size = 0
    if size < 1:
        raise ValueError("expected a positive number, such as 8192, 32k or 4GiB")
    return size


def parse_seconds(text: str) -> float:
    """Reads a time such as 2, 2.5s, 500ms, 10m or 1h. It may be 0."""
    number, unit = re.findall(r"^(.*?)(ms|s|m|h|)$", text.strip(), re.DOTALL)[0]
    try:
        seconds = float(number) * _MILLISECONDS[unit] / 1000 if unit else float(number)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise ValueError("expected a time, such as 2, 2.5s or 500ms")
    return seconds


def parse_positive_seconds(text: str) -> float:
    if seconds := parse_seconds(text):
        return seconds
    raise ValueError("expected a positive time")


def format_size(count: int) -> str:
    """Prints a number of bytes in the largest unit that it fills, such as 1.5 GiB."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} bytes"


def format_seconds(seconds: float) -> str:
    """Prints a time in a few characters, such as 250ms, 2.5s or 120s."""
    if seconds < 0.9995:  # or it would round to 1000ms
        return f"{1000 * seconds:.0f}ms"
    return f"{seconds:.1f}s" if seconds < 100 else f"{seconds:.0f}s"
