"""Swaps a model under load, times an unloaded model's return, and measures idle models' CPU."""

import argparse
import json
import os
import signal
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from benchmarks.lib import report
from benchmarks.lib.client import kvrelay_server, random_prompt

EMBED = "sentence-transformers/all-MiniLM-L6-v2"
RERANK = "cross-encoder/ms-marco-MiniLM-L6-v2"

_IDLE_SECONDS = 10

Row = dict[str, Any]


def swaps(args: argparse.Namespace) -> Row:
    """Gives the name to two formats of the model in turn, while two clients stream."""
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:

        def configure(turn: int) -> None:
            entry = {"model": args.model, "quantization": ("int8", "int4")[turn % 2]}
            Path(file.name).write_text(json.dumps({"models": [entry], "prefill-nodes": 0}))

        def ask() -> float | None:
            started = time.perf_counter()
            try:
                server.stream(random_prompt(16), 16, [])  # it raises if a token is missing
            except (OSError, RuntimeError, LookupError):
                return None
            finally:
                time.sleep(0.05)
            return time.perf_counter() - started

        def has_replaced(addresses: set[str]) -> bool:
            return addresses.isdisjoint(node["address"] for node in server.nodes())

        configure(0)
        seconds = []
        with kvrelay_server(f"--config={file.name}") as server, _repeating(ask, 2) as answers:
            for turn in range(1, args.swaps + 1):
                old = {node["address"] for node in server.nodes()}
                configure(turn)
                started = time.perf_counter()
                os.kill(server.pid, signal.SIGHUP)
                _wait(partial(has_replaced, old))
                seconds.append(time.perf_counter() - started)
    return {
        "swaps": len(seconds),
        "requests": len(answers),
        "lost": answers.count(None),
        "slowest_request_seconds": max(filter(None, answers)),
        "median_swap_seconds": statistics.median(seconds),
    }


def wake(args: argparse.Namespace) -> Row:
    """Times the first token of a request for a model that --idle-unload has unloaded."""
    seconds = []
    with kvrelay_server(args.large_model, "--idle-unload=1s") as server:
        for _ in range(args.wakes):
            _wait(lambda: len(psutil.Process(server.pid).children()) == 1)  # the router
            seconds.append(server.first_token_seconds(16))
    return {"model": args.large_model, "first_token_seconds": seconds}


def idle(args: argparse.Namespace) -> Row:
    """Measures the CPU that a chat model, an embedder and a reranker take without requests."""
    with kvrelay_server(args.model, EMBED, RERANK) as server:
        serve = psutil.Process(server.pid)
        processes = [serve, *serve.children()]
        time.sleep(1)
        before = [_cpu_seconds(process) for process in processes]
        time.sleep(_IDLE_SECONDS)
        cores = defaultdict(list)
        for process, seconds in zip(processes, before, strict=True):
            command = process.cmdline()
            role = command[command.index("launcher") + 1]
            cores[role].append((_cpu_seconds(process) - seconds) / _IDLE_SECONDS)
    return {f"{role}_idle_cores": statistics.mean(each) for role, each in cores.items()}


def _cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return float(times.user + times.system)


@contextmanager
def _repeating(work: Callable[[], Any], clients: int) -> Iterator[list[Any]]:
    """Does the work over and over for the block, and yields the growing list of its results."""
    stop = threading.Event()
    results = []

    def repeat() -> None:
        while not stop.is_set():
            results.append(work())

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(repeat) for _ in range(clients)]
        try:
            yield results
        finally:
            stop.set()
    for client in running:
        client.result()


def _wait(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("The server has not got there in two minutes.")
        time.sleep(0.1)


def main() -> None:
    parts = {part.__name__: part for part in (swaps, wake, idle)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--model", default=report.SMOLLM2, help="it is swapped, or idles")
    parser.add_argument("--large-model", default=report.SMOLLM2_LARGE, help="it is woken")
    parser.add_argument("--swaps", type=int, default=20)
    parser.add_argument("--wakes", type=int, default=3)
    args = parser.parse_args()
    rows = [report.show({"part": name} | parts[name](args)) for name in args.parts]
    report.save("several_models", rows)


if __name__ == "__main__":
    main()
