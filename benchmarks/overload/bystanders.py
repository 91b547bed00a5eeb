"""Watches three bystanders while a greedy client sends a row: a stream, another key, and /live."""

import http.client
import json
import multiprocessing
import resource
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.lib import report
from benchmarks.lib.client import Server, kvrelay_node, kvrelay_router, server
from benchmarks.overload import greedy
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from launcher.processes.ports import reserved_port
from router.model.tokenizer import Tokenizer

# Each figure must stay under its target.
TARGETS = {
    "worst_gap_s": 0.25,
    "added_ttft_s": 1,
    "added_live_s": 1,
    "peak_mib": 1024,
    "refused": 1,
}

_PAUSE_SECONDS = 0.2  # between two probes
_AFTER_SECONDS = 1.0  # in which work that outlives its client would show


class Token(NamedTuple):
    at: float
    loop_cpu_seconds: float  # that the router's event loop has used so far


class Bystanders:
    def __init__(self, router: Server, *, scripted: bool) -> None:
        self.refused = 0
        self.stop = threading.Event()
        self.streaming = threading.Event()
        self._router = router
        self._priority = 20 if scripted else 0  # a scripted node takes it for ms between tokens

    def stream(self) -> list[Token]:
        tokens = []
        schedstat = Path(f"/proc/{self._router.pid}/schedstat")  # of the main thread alone
        while True:  # on a slow machine, a row can outlast a stream
            with self._generate("streamer", 8000) as reply:
                for line in reply:
                    if line.startswith(b'data: {"error"'):
                        raise RuntimeError(f"The bystander's stream failed: {line!r}")
                    if line.startswith(b"data: {"):
                        cpu_seconds = int(schedstat.read_text().split()[0]) / 1e9
                        tokens.append(Token(time.perf_counter(), cpu_seconds))
                        self.streaming.set()
                    if self.stop.is_set():
                        return tokens

    def first_token_seconds(self) -> float:
        started = time.perf_counter()
        with self._generate("other", 1) as reply:
            reply.readline()
            self.refused += reply.status != 200
            return time.perf_counter() - started

    def live_seconds(self) -> float:
        started = time.perf_counter()
        with closing(http.client.HTTPConnection(self._router.address)) as connection:
            connection.request("GET", "/live")
            connection.getresponse().read()
        return time.perf_counter() - started

    def memory_mib(self) -> float:
        """Returns the memory of the router and its helpers."""
        with suppress(psutil.NoSuchProcess):  # a helper has just ended
            return self._router.pss_mb() * 1e6 / greedy.MIB
        return 0

    def worst(self, probe: Callable[[], float]) -> float:
        worst = probe()
        while not self.stop.wait(_PAUSE_SECONDS):
            worst = max(worst, probe())
        return worst

    @contextmanager
    def _generate(self, key: str, tokens: int) -> Iterator[http.client.HTTPResponse]:
        body = {"prompt": "Hello", "max_tokens": tokens, "priority": self._priority}
        content = json.dumps(body | {"stream": True, "ignore_eos": True})
        with closing(http.client.HTTPConnection(self._router.address)) as connection:
            connection.request("POST", "/v1/completions", content, {"x-api-key": key})
            with connection.getresponse() as reply:
                yield reply


def measure(model: str, names: Sequence[str]) -> list[dict[str, Any]]:
    """Runs each row against a router of its own."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    tokenizer = Tokenizer.load(Checkpoint.find(model, weights=False))
    longest_token = max(range(tokenizer.size), key=lambda id_: len(tokenizer.decode([id_])))
    rows = []
    with ExitStack() as stack:
        sender = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        stack.enter_context(sender)
        nodes: dict[bool, str] = {}
        for name in names:
            is_real = greedy.ROWS[name].needs_real_node
            if is_real not in nodes:
                nodes[is_real] = stack.enter_context(_node(model, is_real))
            with reserved_port("127.0.0.1") as grpc_port:
                flags = ["--load-format=dummy", "--max-model-len=8192", f"--grpc-port={grpc_port}"]
                with kvrelay_router(model, [], nodes[is_real], *flags) as router:
                    target = (name, router.address, f"127.0.0.1:{grpc_port}", longest_token)
                    figures = _watch(Bystanders(router, scripted=not is_real), sender, target)
            missed = [figure for figure, limit in TARGETS.items() if figures[figure] >= limit]
            rows.append(report.show({"row": name, **figures, "missed": missed}))
    return rows


@contextmanager
def _node(model: str, is_real: bool) -> Iterator[str]:
    if is_real:
        flags = ["--load-format=dummy", f"--max-num-seqs={greedy.SLOTS}"]
        with kvrelay_node("decode", model, *flags) as address:
            yield address
    else:
        command = [sys.executable, "-m", "benchmarks.router_cost.scripted_node", model]
        with server(command, "Ready") as node:
            yield node.address


def _watch(
    bystanders: Bystanders, sender: ProcessPoolExecutor, target: tuple[str, str, str, int]
) -> dict[str, Any]:
    with ThreadPoolExecutor(4) as threads:
        try:
            stream = threads.submit(bystanders.stream)
            bystanders.streaming.wait(60)
            quiet_ttft = statistics.median(bystanders.first_token_seconds() for _ in range(3))
            quiet_live = statistics.median(bystanders.live_seconds() for _ in range(3))
            started = time.perf_counter()
            ttft = threads.submit(bystanders.worst, bystanders.first_token_seconds)
            live = threads.submit(bystanders.worst, bystanders.live_seconds)
            memory = threads.submit(bystanders.worst, bystanders.memory_mib)
            outcomes = sender.submit(greedy.run, *target).result()
            time.sleep(_AFTER_SECONDS)
        finally:
            bystanders.stop.set()
    gaps = [(a, b) for a, b in pairwise(stream.result()) if b.at > started]
    return {
        "worst_gap_s": max(b.at - a.at for a, b in gaps),
        # Unlike the gap, these two hardly depend on what else the machine runs.
        "loop_cpu_in_a_gap_s": max(b.loop_cpu_seconds - a.loop_cpu_seconds for a, b in gaps),
        "loop_cpu_s": gaps[-1][1].loop_cpu_seconds - gaps[0][0].loop_cpu_seconds,
        "added_ttft_s": ttft.result() - quiet_ttft,
        "added_live_s": live.result() - quiet_live,
        "peak_mib": memory.result(),
        "refused": bystanders.refused,
        "greedy_got": outcomes,
        "seconds": time.perf_counter() - started,
    }
