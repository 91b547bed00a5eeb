"""`kvrelay serve` as a whole: its start, its memory, and live chats while a long prompt arrives."""

import argparse
import itertools
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks import report
from benchmarks.client import Arrivals, Server, kvrelay_server, random_prompt

CHATS, LONG_PROMPT = 4, 4096


def stall(server: Server) -> dict[str, Any]:
    alone = server.first_token_seconds(LONG_PROMPT)
    chats: list[Arrivals] = [[] for _ in range(CHATS)]
    stop = threading.Event()
    with ThreadPoolExecutor(CHATS) as pool:
        running = [pool.submit(server.stream, random_prompt(32), 8000, c, stop) for c in chats]
        try:
            time.sleep(2)
            began = time.perf_counter()
            ttft = server.first_token_seconds(LONG_PROMPT)
            time.sleep(0.5)
        finally:
            stop.set()
        for chat in running:
            chat.result()
    gaps = [(a, b, n - m) for chat in chats for (a, m), (b, n) in itertools.pairwise(chat)]
    # A chunk can carry several tokens. The quiet gap is per token, and the loaded ones are whole.
    quiet = [(b - a) / tokens for a, b, tokens in gaps if began - 1 < b < began]
    loaded = [b - a for a, b, _ in gaps if b > began and a < began + ttft]
    return {
        "quiet_gap_ms": 1e3 * statistics.median(quiet),
        "median_gap_ms": 1e3 * statistics.median(loaded),
        "p99_gap_ms": 1e3 * statistics.quantiles(loaded, n=100)[-1],
        "worst_gap_ms": 1e3 * max(loaded),
        "ttft_s": ttft,
        "ttft_alone_s": alone,
    }


def memory(server: Server) -> dict[str, Any]:
    server.first_token_seconds(8000)
    return {"pss_mb_after_8000_tokens": server.pss_mb()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=report.SMOLLM2)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()

    results = []
    with tempfile.TemporaryDirectory() as cache:
        for start in ("first", "second"):  # the second finds the packed weights
            began = time.perf_counter()
            with kvrelay_server(args.model, f"--cache-dir={cache}") as server:
                results.append(report.show({f"{start}_start_s": time.perf_counter() - began}))
                if start == "first":  # before other requests have filled the prefix caches
                    results.append(report.show(memory(server)))
                else:
                    results += [report.show(stall(server)) for _ in range(args.runs)]
    report.save("serving", results)


if __name__ == "__main__":
    main()
