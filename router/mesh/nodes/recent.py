"""The first tokens of the latest requests that a router sent through one node, for GET /mesh."""

from collections import deque
from statistics import fmean
from typing import NamedTuple

_KEPT = 20


class TtftSample(NamedTuple):
    ttft_seconds: float
    predicted_ttft_seconds: float
    prompt_tokens: int
    cached_tokens: int


class RecentRequests:
    def __init__(self) -> None:
        self._samples: deque[TtftSample] = deque(maxlen=_KEPT)

    def add(self, sample: TtftSample) -> None:
        self._samples.append(sample)

    def means(self) -> dict[str, float] | None:
        """Returns the mean of each field of the samples, or None before the first request."""
        if not self._samples:
            return None
        columns = zip(*self._samples, strict=True)
        return dict(zip(TtftSample._fields, map(fmean, columns), strict=True))
