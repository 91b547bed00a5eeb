"""What became of each request, and the figures that sum up a run. Times are in seconds."""

import itertools
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from launcher.clients.api import Json

PERCENTILES = (50, 90, 99)


class Targets(NamedTuple):
    ttft: float
    gap: float


@dataclass(kw_only=True)
class Outcome:
    kind: str
    sent: float  # from the start of the run, as `arrivals` are
    arrivals: list[float] = field(default_factory=list)  # of the chunks that had tokens
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    error: str | None = None
    status: int | None = None  # of a refusal

    @property
    def ttft(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def gaps(self) -> list[float]:
        """The times between chunks, as a reader sees them. A chunk may have several tokens."""
        return [after - before for before, after in itertools.pairwise(self.arrivals)]

    @property
    def mean_gap(self) -> float:
        return (self.arrivals[-1] - self.arrivals[0]) / max(self.output_tokens - 1, 1)

    @property
    def worst_gap(self) -> float:
        return max(self.gaps, default=0)

    def meets(self, targets: Targets) -> bool:
        return not self.error and self.ttft <= targets.ttft and self.mean_gap <= targets.gap


def summarise(outcomes: Sequence[Outcome], seconds: float, targets: Targets) -> Json:
    served = [each for each in outcomes if not each.error]
    good = sum(each.meets(targets) for each in outcomes)
    return {
        "requests": len(outcomes),
        "served": len(served),
        "within_targets": good,
        "errors": dict(Counter(each.error for each in outcomes if each.error)),
        "served_per_second": len(served) / seconds,
        "goodput_per_second": good / seconds,
        "output_tokens_per_second": sum(each.output_tokens for each in served) / seconds,
        "prompt_tokens": sum(each.prompt_tokens for each in served),
        "cached_tokens": sum(each.cached_tokens for each in served),
        "ttft_seconds": spread([each.ttft for each in served]),
        "gap_seconds": spread([gap for each in served for gap in each.gaps]),
        "mean_gap_seconds": spread([each.mean_gap for each in served if each.gaps]),
    }


def spread(values: Sequence[float]) -> dict[str, float] | None:
    if not values:
        return None
    several = values if len(values) > 1 else [*values, *values]
    cuts = statistics.quantiles(several, n=100, method="inclusive")
    return {f"p{percent}": cuts[percent - 1] for percent in PERCENTILES} | {"max": max(values)}
