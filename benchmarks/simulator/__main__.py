"""Simulation: the request rate at which 90% of requests meet their TTFT and token-gap targets."""

import argparse
import itertools
import math
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from benchmarks.lib import report
from benchmarks.simulator.costs import Speeds, Wire, measure_speeds
from benchmarks.simulator.mesh import Mesh, Outcome, simulate
from benchmarks.simulator.traffic import TRAFFIC, Traffic
from router.mesh.routing.candidate import Rules

SIZES = (8, 64, 256)
SPEEDS = (1.5, 0.5, 1.25, 0.75)  # of the nodes in turn, as multiples of the measured one
_ATTAINMENT = 0.9
_LEAST_REQUESTS = 400  # that are judged in a run
_PRECISION = 1.06  # of the search


class Setup(NamedTuple):
    rules: Rules
    prefill_share: float


_SHARES, _STALLS = (0.25, 0.5, 0.75), (0.025, 0.1)
# Each is run with every setup at the smallest size, and with its best one at the others.
CONTENDERS = {
    "ttft": [Setup(Rules("auto", "ttft", t), share) for share in _SHARES for t in _STALLS],
    "round-robin": [Setup(Rules("auto", "round-robin", 0.05), share) for share in _SHARES],
    "not disaggregated": [Setup(Rules("never", "ttft", t), 0) for t in _STALLS],
}


def build(setup: Setup, nodes: int, speeds: Speeds, wire: Wire) -> Mesh:
    each = [speeds.times(factor) for factor in itertools.islice(itertools.cycle(SPEEDS), nodes)]
    split = round(nodes * setup.prefill_share)
    return Mesh(each[:split], each[split:], wire, setup.rules, routers=2)


def served(mesh: Mesh, traffic: Traffic, rate: float) -> list[Outcome] | None:
    """Runs the traffic at one rate. Returns None if too many requests miss a target."""
    warm_up = traffic.warm_up_seconds
    trace = traffic.trace(rate, warm_up + max(warm_up, _LEAST_REQUESTS / rate))
    drain = traffic.ttft_target + traffic.gap_target * max(request.output for request in trace)
    judged = [each for each in simulate(mesh, trace, drain) if each.request.at > warm_up]
    met = sum(o.ttft <= traffic.ttft_target and o.mean_gap <= traffic.gap_target for o in judged)
    return judged if met >= _ATTAINMENT * len(judged) else None


def best_rate(
    mesh: Mesh, traffic: Traffic, guess: float, stride: float
) -> tuple[float, list[Outcome]]:
    """Strides from the guess until it has passed the limit, then bisects. 0 if no rate will do."""
    low, high, rate = 0.0, math.inf, guess
    kept: list[Outcome] = []
    while high > low * _PRECISION and rate > guess / stride**6:
        if outcomes := served(mesh, traffic, rate):
            low, kept = rate, outcomes
        else:
            high = rate
        rate = low * stride if high == math.inf else math.sqrt(low * high) or high / stride
    return low, kept


def contend(speeds: Speeds, wire: Wire, kind: str, name: str) -> list[dict[str, Any]]:
    traffic, setups, rows = TRAFFIC[kind], CONTENDERS[name], []
    per_node, stride = 0.3, 2.0
    for nodes in SIZES:
        tried = {
            setup: best_rate(build(setup, nodes, speeds, wire), traffic, per_node * nodes, stride)
            for setup in setups
        }
        setup, (rate, outcomes) = max(tried.items(), key=lambda item: item[1][0])
        row = {"simulation": kind, "nodes": nodes, "routing": name, "requests_per_s": rate}
        row |= {"prefill_share": setup.prefill_share, "max_stall_s": setup.rules.max_stall_seconds}
        if outcomes:
            decisions = statistics.quantiles([1e3 * o.decision_seconds for o in outcomes], n=100)
            row |= {"decision_median_ms": decisions[49], "decision_p99_ms": decisions[98]}
        rows.append(report.show(row))
        setups, per_node, stride = [setup], rate / nodes or per_node / 8, 1.25
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=report.SMOLLM2)
    args = parser.parse_args()

    speeds = measure_speeds(args.model)
    rows = [report.show({"measured": speeds._asdict() | {"prompt": speeds.prompt._asdict()}})]
    kinds, names = zip(*itertools.product(TRAFFIC, CONTENDERS), strict=True)
    with ProcessPoolExecutor() as pool:
        for more in pool.map(partial(contend, speeds, Wire.of(args.model)), kinds, names):
            rows += more
    report.save("simulation", rows)


if __name__ == "__main__":
    main()
