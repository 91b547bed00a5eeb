"""A model's last two minutes on this router, which GET /mesh gives for plots."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from router.mesh.dispatch.first_token import FirstToken
from router.requests.schema import Json

WINDOW_SECONDS = 120
MAX_FIRST_TOKENS = 100


@dataclass
class _Second:
    start: int
    prompt_tokens: int = 0
    output_tokens: int = 0
    num_gaps: int = 0
    gap_seconds: float = 0.0
    max_gap_seconds: float = 0.0


class Activity:
    """Times are given as ages, so that a reader needs no clock in common with the router."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._seconds: deque[_Second] = deque(maxlen=WINDOW_SECONDS + 1)
        self._first_tokens: deque[tuple[float, Json]] = deque(maxlen=MAX_FIRST_TOKENS)

    def add_prompt_tokens(self, count: int) -> None:
        self._this_second().prompt_tokens += count

    def add_output_tokens(self, count: int, pause_seconds: float | None) -> None:
        """Counts a message that came `pause_seconds` after its stream's last, if there was one."""
        second = self._this_second()
        second.output_tokens += count
        if pause_seconds is not None:
            second.num_gaps += count
            second.gap_seconds += pause_seconds
            second.max_gap_seconds = max(second.max_gap_seconds, pause_seconds)

    def add_first_token(self, first: FirstToken, ttft_seconds: float) -> None:
        if not first.route:
            return
        fields = {
            "ttft_seconds": ttft_seconds,
            "predicted_ttft_seconds": first.predicted_seconds,
            "prefill": [leg.node.address for leg in first.route.chain],
            "decode": first.route.decode.node.address,
        }
        self._first_tokens.append((self._clock(), fields))

    def timeline(self) -> list[Json]:
        """Describes each whole second of the window that had a token, oldest first."""
        now = int(self._clock())
        return [
            {
                "age_seconds": now - each.start,
                "prompt_tokens": each.prompt_tokens,
                "output_tokens": each.output_tokens,
                "mean_gap_seconds": each.gap_seconds / each.num_gaps if each.num_gaps else None,
                "max_gap_seconds": each.max_gap_seconds if each.num_gaps else None,
            }
            for each in self._seconds
            if 0 < now - each.start <= WINDOW_SECONDS
        ]

    def first_tokens(self) -> list[Json]:
        """Describes the window's latest first tokens, oldest first."""
        now = self._clock()
        return [
            {"age_seconds": now - at, **fields}
            for at, fields in self._first_tokens
            if now - at <= WINDOW_SECONDS
        ]

    def _this_second(self) -> _Second:
        now = int(self._clock())
        if not self._seconds or self._seconds[-1].start != now:
            self._seconds.append(_Second(now))
        return self._seconds[-1]
