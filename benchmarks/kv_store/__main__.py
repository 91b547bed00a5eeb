"""The KV store: the first token after a kill, the cost of writing, and a very large store.

Targets: a first token 20 times as soon as cold, or 80% of the disk's rate. Writing adds at most 5%
to a prefill, and 20% to the p99 gap. With 100 GB stored, a node is ready within 2 s more.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
import psutil

from benchmarks.lib import report
from benchmarks.lib.background import live_chats
from benchmarks.lib.client import Server, kvrelay_node, kvrelay_server, random_prompt
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS
from kvrelay.v1.node_pb2 import NodeStatus, WatchRequest
from kvrelay.v1.node_pb2_grpc import NodeStub

QUESTION, ANSWER, CHATS, PROMPTS_A_TURN = 20, 16, 4, 3
MADE_UP_FILE_BYTES = 741_376  # a block of SmolLM2-135M
MADE_UP_DOCUMENT_BLOCKS = 250
LINKS_A_FILE = 50_000  # ext4 allows 65,000

Row = dict[str, Any]


def restart(options: argparse.Namespace, folder: Path) -> Row:
    """Asks about a document, kills every process, and asks again with the files out of memory."""
    flags = f"--kv-store-dir={folder}", *options.serve_flags
    document = random_prompt(options.document_tokens)
    question = document + random_prompt(QUESTION)
    with kvrelay_server(options.model, *flags) as server:
        cold = server.complete(document + random_prompt(QUESTION))
        write_seconds = wait_for_writes(server)
        in_memory = server.complete(question)
        expected = answer_to(server, document)
        wait_for_writes(server)
        kill(server)

    files = list(folder.glob("v1/*/*/*.kv"))
    drop_from_page_cache(files)
    started = time.perf_counter()
    with ThreadPoolExecutor(4) as pool:
        size = sum(pool.map(lambda path: len(path.read_bytes()), files))
    disk_seconds = time.perf_counter() - started
    drop_from_page_cache(files)
    with kvrelay_server(options.model, *flags) as server:
        stored = server.complete(question)
        answer = answer_to(server, document)
    pairs = zip(answer["token_logprobs"], expected["token_logprobs"], strict=True)
    return {
        "cold_ttft_s": cold.seconds,
        "memory_ttft_s": in_memory.seconds,
        "disk_ttft_s": stored.seconds,
        "predicted_s": stored.predicted_seconds,
        "times_as_soon": cold.seconds / stored.seconds,
        "cached_tokens": stored.cached_tokens,
        "prefill": stored.headers["x-kvrelay-prefill"],
        "same_answer": answer["tokens"] == expected["tokens"],
        "logprob_difference": max(abs(one - other) for one, other in pairs),
        "stored_mb": size / 1e6,
        "written_within_s": write_seconds,
        "plain_read_s": disk_seconds,
        "share_of_disk_rate": disk_seconds / stored.seconds,
    }


def writing(options: argparse.Namespace, folder: Path) -> Row:
    """Sends prompts one after another beside live chats, to servers with and without a store."""
    flags = "--disaggregate=always", "--kv-cache-memory-bytes=1G", *options.serve_flags
    with (
        kvrelay_server(options.model, *flags) as plain,
        kvrelay_server(options.model, *flags, f"--kv-store-dir={folder}") as storing,
    ):
        turns: dict[Server, list[tuple[float, list[float]]]] = {plain: [], storing: []}
        for turn in range(options.turns):
            for server in [storing, plain] if turn % 2 else [plain, storing]:
                turns[server].append(prompts_beside_chats(server, options.prompt_tokens))
        stores = [node["store"] for node in storing.nodes()]
    prefill = {server: statistics.median(s for s, _ in each) for server, each in turns.items()}
    p99 = {
        server: statistics.quantiles(itertools.chain(*(gaps for _, gaps in each)), n=100)[-1]
        for server, each in turns.items()
    }
    return {
        "prefills_s": prefill[plain],
        "with_store_s": prefill[storing],
        "prefill_ratio": prefill[storing] / prefill[plain],
        "p99_gap_ms": 1e3 * p99[plain],
        "with_store_ms": 1e3 * p99[storing],
        "gap_ratio": p99[storing] / p99[plain],
        "written_mb": sum(store["written_bytes"] for store in stores) / 1e6,
        "dropped_writes": sum(store["dropped_writes"] for store in stores),
    }


def large(options: argparse.Namespace, folder: Path) -> Row:
    """Starts a node on an empty store and on made-up ones, and reads its statuses."""
    flags = f"--kv-store-dir={folder}", "--kv-store-bytes=100T"

    def seconds_to_ready(*more: str) -> float:
        started = time.perf_counter()
        with kvrelay_node("prefill", options.model, *flags, *more):
            return time.perf_counter() - started

    seconds_to_ready()  # makes the namespace's folder, and packs the weights
    [namespace] = (path.parent for path in folder.glob("v1/*/namespace.json"))
    num_files = int(options.gigabytes * 1e9 / MADE_UP_FILE_BYTES)
    make_up(namespace, range(num_files))
    turns = [
        (seconds_to_ready(f"--kv-store-dir={folder}/empty"), seconds_to_ready()) for _ in range(2)
    ]
    empty, full = map(min, zip(*turns, strict=True))

    make_up(namespace, range(num_files, options.blocks))
    with kvrelay_node("prefill", options.model, *flags) as address:
        started = time.perf_counter()
        statuses = list(statuses_until_announced(address))
        seconds = time.perf_counter() - started
    return {
        "empty_ready_s": empty,
        "stored_gb": options.gigabytes,
        "ready_s": full,
        "blocks": max(options.blocks, num_files),
        "largest_status_bytes": max(status.ByteSize() for status in statuses),
        "later_status_bytes": statuses[-1].ByteSize(),
        "announced_keys": sum(len(status.store.added) for status in statuses),
        "announced_after_s": seconds,
    }


def answer_to(server: Server, document: list[int]) -> Any:
    """Asks with just one more token, so that no choice of route can change the rounding."""
    prompt = [*document, 1000]
    return server.complete(prompt, max_tokens=ANSWER, logprobs=0).body["choices"][0]["logprobs"]


def wait_for_writes(server: Server) -> float:
    started = time.perf_counter()
    time.sleep(0.7)  # for a new status
    while any(node["store"] and node["store"]["pending_writes"] for node in server.nodes()):
        time.sleep(0.05)
    return time.perf_counter() - started


def kill(server: Server) -> None:
    parent = psutil.Process(server.pid)
    processes = [parent, *parent.children(recursive=True)]
    for process in processes:
        process.suspend()  # so that none sees another die
    for process in processes:
        process.kill()


def drop_from_page_cache(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def prompts_beside_chats(server: Server, tokens: int) -> tuple[float, list[float]]:
    """Returns the prompts' seconds, and the chats' gaps until the last prompt is written."""
    with live_chats(server, [random_prompt(32) for _ in range(CHATS)], 8000) as live:
        time.sleep(1)
        began = time.perf_counter()
        for _ in range(PROMPTS_A_TURN):
            server.complete(random_prompt(tokens))
        seconds = time.perf_counter() - began
        wait_for_writes(server)
    pairs = (pair for chat in live.arrivals for pair in itertools.pairwise(chat))
    return seconds, [later - at for (at, _), (later, _) in pairs if at > began]


def make_up(namespace: Path, numbers: range) -> None:
    """Adds entries that take no room on the disk: links to a few sparse files."""
    for number in numbers:
        key = os.urandom(16).hex()
        path = namespace / key[:2] / f"{key}-{number % MADE_UP_DOCUMENT_BLOCKS}-0.kv"
        sparse = namespace / f"sparse-{number // LINKS_A_FILE}"
        if number == numbers.start or not number % LINKS_A_FILE:
            sparse.touch()
            os.truncate(sparse, MADE_UP_FILE_BYTES)
            for shard in range(256):
                (namespace / f"{shard:02x}").mkdir(exist_ok=True)
        path.hardlink_to(sparse)


def statuses_until_announced(address: str) -> Iterator[NodeStatus]:
    """Yields a node's statuses, up to the first after those that have its stored keys."""
    has_begun = False
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        for status in NodeStub(channel).Watch(WatchRequest()):
            yield status
            if has_begun and not status.store.added:
                return
            has_begun = bool(status.store.added)


def main() -> None:
    parts = {part.__name__: part for part in (restart, writing, large)}
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `serve`.")
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", default=report.SMOLLM2)
    parser.add_argument("--folder", help="on the disk to measure. Default: the temporary one")
    parser.add_argument("--document-tokens", type=int, default=250 * BLOCK_TOKENS)
    parser.add_argument("--prompt-tokens", type=int, default=1024)
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--gigabytes", type=float, default=100)
    parser.add_argument("--blocks", type=int, default=1_000_000)
    options, serve_flags = parser.parse_known_args()
    options.serve_flags = serve_flags
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        row = parts[options.part](options, Path(folder))
    report.save(f"kv_store_{options.part}", [report.show({"model": options.model} | row)])


if __name__ == "__main__":
    main()
