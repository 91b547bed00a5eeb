"""Times the token gaps of live chats while a long prompt arrives."""

import itertools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.lib.background import live_chats
from benchmarks.lib.client import Server, random_prompt

CHATS, LONG_PROMPT = 4, 4096


class Gap(NamedTuple):
    began: float  # from the long prompt's arrival
    seconds: float
    tokens: int  # in the chunk that ended it


class Stall(NamedTuple):
    ttft: float
    gaps: list[Gap]

    def figures(self) -> dict[str, float]:
        # The quiet gap is per token, and the loaded ones are whole.
        quiet = [g.seconds / g.tokens for g in self.gaps if -1 < g.began + g.seconds < 0]
        loaded = [g.seconds for g in self.gaps if -g.seconds < g.began < self.ttft]
        return {
            "quiet_gap_ms": 1e3 * statistics.median(quiet),
            "median_gap_ms": 1e3 * statistics.median(loaded),
            "p99_gap_ms": 1e3 * statistics.quantiles(loaded, n=100, method="inclusive")[-1],
            "worst_gap_ms": 1e3 * max(loaded),
            "ttft_s": self.ttft,
        }


def measure_stall(
    server: Server, load: Callable[[], float] | None = None, chats: int = CHATS
) -> Stall:
    """`load` takes the long prompt's place, and returns the seconds that it lasted."""
    with live_chats(server, [random_prompt(32) for _ in range(chats)], 8000) as live:
        time.sleep(3)
        began = time.perf_counter()
        ttft = load() if load else server.first_token_seconds(LONG_PROMPT)
        time.sleep(2)
    pairs = (pair for chat in live.arrivals for pair in itertools.pairwise(chat))
    return Stall(ttft, [Gap(a - began, b - a, n - m) for (a, m), (b, n) in pairs if n > m])
