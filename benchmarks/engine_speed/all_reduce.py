"""The cost of a sum across tensor-parallel ranks, and what ranks do to a model's speed.

Each rank is a process on a CPU of its own, so this needs as many CPUs as ranks.
"""

import argparse
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.lib.client import kvrelay_server, random_prompt
from benchmarks.lib.report import save, show
from engine.backends.ranks.group import Group

ROWS = (1, 8, 32, 128, 384)  # from one stream's step to a prefill tile
PROMPT, OUTPUT = 512, 64


def time_sums(rank: int, ranks: int, store: str, width: int, repeats: int) -> list[dict[str, Any]]:
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
    torch.set_num_threads(1)
    group = Group(os.open(store, os.O_RDWR), rank, ranks)
    ways: dict[str, Callable[[torch.Tensor], object]] = {
        "sum": group.sum,
        "exchange": group.exchange,
        "ring": group.ring,
    }
    results = []
    for rows in ROWS:
        # As a workspace pads its rows. Only `sum` takes them so, and its time includes the copies.
        padded, dense = torch.zeros(rows, width + 16)[:, :width], torch.zeros(rows, width)
        row: dict[str, Any] = {"ranks": ranks, "rows": rows, "kib": dense.nbytes // 1024}
        for name, way in ways.items():
            times = []
            for _ in range(repeats):
                started = time.perf_counter()
                way(padded if name == "sum" else dense)
                times.append(1e6 * (time.perf_counter() - started))
            row[f"{name}_us"] = statistics.median(times)
            if name == "sum":
                row["sum_p99_us"] = statistics.quantiles(times, n=100)[-1]
        results.append(row)
    group.sum(torch.zeros(1))  # so that none leaves before the others are done
    return results


def time_model(model: str, ranks: int, runs: int, flags: list[str]) -> dict[str, Any]:
    """Times one decode node on all the CPUs, which also computes the prompt."""
    with kvrelay_server(
        model, "--prefill-nodes=0", "--decode-nodes=1", f"-tp={ranks}", *flags
    ) as server:
        firsts, gaps = [], []
        for _ in range(runs):
            started = time.perf_counter()
            (first, begun), *_, (last, ended) = server.stream(random_prompt(PROMPT), OUTPUT, [])
            firsts.append(first - started)
            gaps.append((last - first) / (ended - begun))
    return {
        "ranks": ranks,
        "ttft_ms": 1e3 * statistics.median(firsts),
        "token_ms": 1e3 * statistics.median(gaps),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--width", type=int, default=2048, help="the model's hidden size")
    parser.add_argument("--model", help="time this instead, whole and split. Other flags go to it")
    parser.add_argument("--repeats", type=int, default=300, help="of each sum")
    parser.add_argument("--runs", type=int, default=3, help="requests to the model")
    args, flags = parser.parse_known_args()
    if not 2 <= args.ranks <= (cpus := len(os.sched_getaffinity(0))):
        parser.error(f"--ranks must be at least 2, and at most the {cpus} CPUs")
    if args.repeats < 2 or args.runs < 1:
        parser.error("--repeats must be at least 2, and --runs at least 1")
    if args.model:
        sizes = (1, args.ranks)
        save("ranks", [show(time_model(args.model, ranks, args.runs, flags)) for ranks in sizes])
        return
    if flags:
        parser.error(f"{flags[0]} is unknown, or needs --model")
    store = f"/proc/{os.getpid()}/fd/{os.memfd_create('store')}"
    with multiprocessing.get_context("spawn").Pool(args.ranks) as pool:
        jobs = [(rank, args.ranks, store, args.width, args.repeats) for rank in range(args.ranks)]
        save("all_reduce", [show(row) for row in pool.starmap(time_sums, jobs, chunksize=1)[0]])


if __name__ == "__main__":
    main()
