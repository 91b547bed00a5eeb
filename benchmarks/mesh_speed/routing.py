"""The routing policies on real processes, with one prefill node a third as fast as the other.

The slow node shares its core with two busy loops. Each run is also simulated, as a check.
"""

import argparse
import itertools
import os
import random
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, get_args

from benchmarks.lib import report
from benchmarks.lib.background import busy_loop
from benchmarks.lib.client import Answer, Server, kvrelay_node, kvrelay_router, random_prompt
from benchmarks.simulator.costs import Speeds, Wire, fit_prompt_cost
from benchmarks.simulator.mesh import Mesh, simulate
from benchmarks.simulator.traffic import Request
from router.mesh.routing.candidate import Rules
from router.mesh.routing.estimate import HANDOVER_SECONDS
from router.settings import Policy

LENGTHS = [64] * 4 + [256] * 3 + [768] * 2 + [2048]
LOAD = 0.7  # of the two nodes' capacity
ALWAYS = "--disaggregate=always"


def times_alone(router: Server) -> dict[int, list[float]]:
    times: dict[int, list[float]] = {length: [] for length in LENGTHS}
    for _, length in itertools.product(range(3), times):
        times[length].append(router.complete(random_prompt(length)).seconds)
    return times


def make_trace(rate: float, count: int, seed: int) -> list[Request]:
    """Poisson arrivals, given that there are exactly so many of each length in the time."""
    rng = random.Random(seed)
    lengths = itertools.islice(itertools.cycle(LENGTHS), count)
    return sorted(
        Request(rng.uniform(0, count / rate), ((1 + i, length),), output=1)
        for i, length in enumerate(lengths)
    )


def play(router: Server, trace: Sequence[Request]) -> list[Answer]:
    def send(request: Request) -> Answer:
        time.sleep(max(0, started + request.at - time.perf_counter()))
        return router.complete(random_prompt(len(request.tokens())))

    started = time.perf_counter()
    with ThreadPoolExecutor(len(trace)) as pool:
        return list(pool.map(send, trace))


def spread(name: str, values: Sequence[float]) -> dict[str, float]:
    deciles = statistics.quantiles(values, n=10, method="inclusive")
    return {
        f"{name}_mean": statistics.mean(values),
        f"{name}_p50": deciles[4],
        f"{name}_p90": deciles[8],
    }


def compare(
    model: str, prefills: list[str], decode: str, count: int, seed: int
) -> list[dict[str, Any]]:
    speeds, means, noise = [], [], []
    for prefill in prefills:
        with kvrelay_router(model, [prefill], decode, ALWAYS) as router:
            times = times_alone(router)
            step = router.nodes()[-1]["cost"]["fixed_seconds"]
        rest = step + HANDOVER_SECONDS  # of the time to first token, beside the prefill
        medians = {length: statistics.median(values) - rest for length, values in times.items()}
        noise += [
            abs(a - b) / b for each in times.values() for a, b in itertools.permutations(each, 2)
        ]
        means.append(statistics.mean(medians[length] for length in LENGTHS))
        cost = fit_prompt_cost(medians, fixed=step)
        speeds.append(Speeds(cost, step, cost.linear, 0))
    rate = LOAD * sum(1 / mean for mean in means)
    setting = {"slowdown": means[1] / means[0], "requests_per_s": rate, **spread("noise", noise)}
    rows, trace = [report.show(setting)], make_trace(rate, count, seed)

    for policy in get_args(Policy):
        with kvrelay_router(model, prefills, decode, ALWAYS, f"--policy={policy}") as router:
            answers = play(router, trace)
        mesh = Mesh(speeds, speeds[:1], Wire.of(model), Rules("always", policy), routers=1)
        row: dict[str, Any] = {"policy": policy}
        row |= spread("ttft_s", [a.seconds for a in answers])
        row |= spread("error", [abs(a.predicted_seconds - a.seconds) / a.seconds for a in answers])
        row |= spread("simulated_ttft_s", [each.ttft for each in simulate(mesh, trace, 3600)])
        rows.append(report.show(row))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=report.SMOLLM2)
    parser.add_argument("--requests", type=int, default=120)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    fast, slow, *spare = sorted(os.sched_getaffinity(0))
    with ExitStack() as stack:

        def node(role: str, cpu: int) -> str:
            return stack.enter_context(kvrelay_node(role, args.model, f"--cpus={cpu}"))

        decode, prefills = node("decode", [*spare, fast][0]), [node("prefill", fast)]
        prefills.append(node("prefill", slow))  # before the loops, so it must learn that it is slow
        for _ in range(2):
            stack.enter_context(busy_loop(slow))
        report.save("routing", compare(args.model, prefills, decode, args.requests, args.seed))


if __name__ == "__main__":
    main()
