"""Swaps a model under load, times an unloaded model's return, and a chat beside a bulk ingest."""

import argparse
import json
import os
import random
import signal
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil

from benchmarks.lib import report
from benchmarks.lib.client import Server, kvrelay_server, random_prompt

EMBED = "sentence-transformers/all-MiniLM-L6-v2"
RERANK = "cross-encoder/ms-marco-MiniLM-L6-v2"

_WORDS = ("relay", "prompt", "the", "of", "memory", "answers", "a", "document", "long", "core")
_IDLE_SECONDS = 5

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

        configure(0)
        seconds = []
        with kvrelay_server(f"--config={file.name}") as server, _repeating(ask, 2) as answers:
            for turn in range(1, args.swaps + 1):
                old = {node["address"] for node in server.nodes()}
                configure(turn)
                started = time.perf_counter()
                os.kill(server.pid, signal.SIGHUP)
                _wait(lambda old=old: old.isdisjoint(n["address"] for n in server.nodes()))  # type: ignore[misc]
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


def ingest(args: argparse.Namespace) -> Row:
    """Times a chat's gaps alone and beside two clients that embed, and idle nodes' CPU."""

    def embed() -> int:
        texts = [" ".join(random.choices(_WORDS, k=random.randint(20, 200))) for _ in range(128)]
        return int(server.embed(texts).body["usage"]["prompt_tokens"])

    def gaps_ms() -> list[float]:
        arrivals = server.stream(random_prompt(16), args.tokens, [])
        return [1000 * (b - a) / (n - m) for (a, m), (b, n) in pairwise(arrivals) if n > m]

    with kvrelay_server(args.large_model, EMBED, RERANK) as server:
        idle = _idle_cores(server)
        quiet = gaps_ms()
        with _repeating(embed, 2) as tokens:
            started = time.perf_counter()
            _wait(lambda: bool(tokens))
            busy = gaps_ms()
        rate = sum(tokens) / (time.perf_counter() - started)
    row: Row = {"model": args.large_model, "idle_cores_per_node": idle, "ingest_tokens_s": rate}
    for name, gaps in (("quiet", quiet), ("ingest", busy)):
        row[f"{name}_median_gap_ms"] = statistics.median(gaps)
        row[f"{name}_p99_gap_ms"] = statistics.quantiles(gaps, n=100, method="inclusive")[-1]
    return row


def _idle_cores(server: Server) -> float:
    children = psutil.Process(server.pid).children()
    nodes = [child for child in children if "router" not in child.cmdline()]
    before = sum(sum(node.cpu_times()[:2]) for node in nodes)
    time.sleep(_IDLE_SECONDS)
    used = sum(sum(node.cpu_times()[:2]) for node in nodes) - before
    return float(used / _IDLE_SECONDS / len(nodes))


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
    parts = {part.__name__: part for part in (swaps, wake, ingest)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--model", default=report.SMOLLM2, help="the one that is swapped")
    parser.add_argument("--large-model", default=report.SMOLLM2_LARGE, help="for the other parts")
    parser.add_argument("--swaps", type=int, default=20)
    parser.add_argument("--wakes", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=120, help="of the chat beside the ingest")
    args = parser.parse_args()
    rows = [report.show({"part": name} | parts[name](args)) for name in args.parts]
    report.save("several_models", rows)


if __name__ == "__main__":
    main()
