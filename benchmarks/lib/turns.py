"""Times several contenders on one piece of work, in turns."""

import statistics
import time
from typing import Any, NamedTuple

from benchmarks.lib.contenders import Measure, Work


class Row(NamedTuple):
    work: Work
    peers: tuple[str, ...]
    target: float  # times the fastest of them
    ours: str = "serve"  # or "one node"


def compare(row: Row, contenders: dict[str, Measure], runs: int) -> dict[str, Any]:
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(runs):
        for name, measure in contenders.items():
            time.sleep(2)  # some peers' threads go on spinning after their turn
            rates[name].append(measure(row.work))
    medians = {name: statistics.median(values) for name, values in rates.items()}
    ours = medians.pop(row.ours)
    ratio = ours / max(medians.values()) if medians else None
    return {"work": str(row.work), "kvrelay": ours, **medians, "ratio": ratio, "runs": rates}
