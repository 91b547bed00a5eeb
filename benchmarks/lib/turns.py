"""Times several contenders on one piece of work, in turns."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

Work = TypeVar("Work")

_SETTLE_SECONDS = 0.5  # some peers' threads go on spinning after their turn


class Contender(NamedTuple):
    engine: str
    variant: str = ""  # a peer's file and options, if it has a choice of them


def compare(
    work: Work, ours: str, contenders: Mapping[Contender, Callable[[Work], float]], turns: int
) -> dict[str, Any]:
    """Returns each engine's median, and the ratio of the engine `ours` to the fastest other.

    An engine's variants all run in the first turn, and only its fastest goes on.
    """
    fastest: dict[str, Contender] = {}
    runs: dict[str, list[float]] = {}
    for contender, measure in contenders.items():
        rate = _take_turn(measure, work)
        if rate > runs.get(contender.engine, [0.0])[0]:
            fastest[contender.engine] = contender
            runs[contender.engine] = [rate]
    for _ in range(turns - 1):
        for engine, contender in fastest.items():
            runs[engine].append(_take_turn(contenders[contender], work))

    medians = {engine: statistics.median(rates) for engine, rates in runs.items()}
    our_rate = medians.pop(ours)
    return {
        "work": str(work),
        "kvrelay": our_rate,
        **medians,
        "ratio": our_rate / max(medians.values()) if medians else None,
        "runs": runs,
        "variants": {engine: each.variant for engine, each in fastest.items() if each.variant},
    }


def _take_turn(measure: Callable[[Work], float], work: Work) -> float:
    time.sleep(_SETTLE_SECONDS)
    return measure(work)
