"""A live chat's token gaps, and the time to embed a query, while a bulk ingest runs."""

import argparse
import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.lib import report
from benchmarks.lib.client import Server, kvrelay_server
from benchmarks.lib.stall import measure_stall

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BATCH = 256
QUERY_PAUSE_SECONDS = 0.25
_WORDS = ["river", "engine", "quiet", "of", "market", "the", "winter", "report", "seven", "and"]


def texts(count: int) -> list[str]:
    return [" ".join(random.choices(_WORDS, k=random.randint(8, 200))) for _ in range(count)]


def query_seconds(server: Server) -> float:
    time.sleep(QUERY_PAUSE_SECONDS)
    return server.embed(["How long is the river in winter?"]).seconds


def ingest(server: Server, args: argparse.Namespace, figures: dict[str, float]) -> float:
    """Ingests for at least --seconds, with queries beside it. Returns how long it took."""
    stop = threading.Event()

    def write() -> int:
        tokens = 0
        while not stop.is_set():
            tokens += server.embed(texts(BATCH)).body["usage"]["prompt_tokens"]
        return tokens

    began = time.perf_counter()
    queries = []
    with ThreadPoolExecutor(args.writers) as pool:
        writers = [pool.submit(write) for _ in range(args.writers)]
        try:
            while time.perf_counter() - began < args.seconds:
                queries.append(query_seconds(server))
        finally:
            stop.set()
        tokens = sum(writer.result() for writer in writers)
    took = time.perf_counter() - began
    figures["ingest_tokens_per_s"] = tokens / took
    figures["median_query_ms"] = 1e3 * statistics.median(queries)
    figures["worst_query_ms"] = 1e3 * max(queries)
    return took


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=report.SMOLLM2_LARGE, help="of the chat")
    parser.add_argument("--embedder", default=MINILM)
    parser.add_argument("--seconds", type=float, default=30, help="of each ingest")
    parser.add_argument(
        "--writers", type=int, default=2, help="with one, the node idles between requests"
    )
    parser.add_argument("--runs", type=int, default=2)
    args, flags = parser.parse_known_args()  # the rest is for `kvrelay serve`

    rows = []
    with kvrelay_server(args.model, args.embedder, *flags) as server:
        server.complete([1000] * 8)
        server.embed(texts(8))
        for _ in range(args.runs):
            quiet = statistics.median(query_seconds(server) for _ in range(5))
            figures = {"quiet_query_ms": 1e3 * quiet}
            stall = measure_stall(server, partial(ingest, server, args, figures), chats=1)
            gaps = stall.figures()
            del gaps["ttft_s"]
            gaps["p99_over_quiet"] = gaps["p99_gap_ms"] / gaps["quiet_gap_ms"]
            setup = {"model": args.model, "flags": " ".join(flags), "writers": args.writers}
            rows.append(report.show(setup | gaps | figures))
    report.save("ingest", rows)


if __name__ == "__main__":
    main()
