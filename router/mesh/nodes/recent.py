"""How the latest requests that a router sent through one node began."""

from collections import deque
from statistics import fmean
from typing import NamedTuple

_KEPT = 20


class Start(NamedTuple):
    ttft_seconds: float
    predicted_ttft_seconds: float
    prompt_tokens: int
    cached_tokens: int


class Recent:
    def __init__(self) -> None:
        self._starts: deque[Start] = deque(maxlen=_KEPT)

    def add(self, start: Start) -> None:
        self._starts.append(start)

    def means(self) -> dict[str, float] | None:
        """By the names of Start's fields. None before the first request."""
        columns = zip(*self._starts, strict=True)
        return dict(zip(Start._fields, map(fmean, columns), strict=False)) or None
