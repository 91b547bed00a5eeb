"""`kvrelay serve` with a burst that is mostly cancelled, and at ten times the rate it bears."""

import statistics
import time
import urllib.error
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from benchmarks.lib import report
from benchmarks.lib.client import Server, kvrelay_server, random_prompt

BURST, PROMPT, OUTPUT = 100, 64, 16
FLAGS = ["--kv-cache-memory-bytes=128M", "--max-model-len=2048", "--max-waiting-requests=128"]


def cancelled_burst(server: Server) -> dict[str, Any]:
    """The tenth that stay are still at work when a new request comes."""
    with ExitStack() as staying:
        for _ in range(BURST // 10):
            staying.enter_context(server.unread(random_prompt(PROMPT), 400))
        time.sleep(5)
        usual = statistics.median(server.first_token_seconds(PROMPT) for _ in range(3))
    time.sleep(1)
    with ExitStack() as staying:
        with ExitStack() as leaving:
            for index in range(BURST):
                stack = leaving if index >= BURST // 10 else staying
                stack.enter_context(server.unread(random_prompt(PROMPT), 400))
            time.sleep(5)
        began = time.perf_counter()
        while max(node["running"] + node["waiting"] for node in server.nodes()) > BURST // 10:
            time.sleep(0.01)
        freed = time.perf_counter() - began
        after = server.first_token_seconds(PROMPT)
    return {"freed_after_s": freed, "next_ttft_s": after, "ttft_without_the_burst_s": usual}


def flood(server: Server, seconds: int) -> dict[str, Any]:
    def send(_: object = None) -> tuple[int, float]:
        began, status = time.perf_counter(), 200
        try:
            server.complete(random_prompt(PROMPT), max_tokens=OUTPUT)
        except urllib.error.HTTPError as error:
            status = error.code
        return status, time.perf_counter() - began

    began = time.perf_counter()
    with ThreadPoolExecutor(32) as pool:
        rate = len(list(pool.map(send, range(128)))) / (time.perf_counter() - began)
    sent: list[Future[tuple[int, float]]] = []
    memory, began = [], time.perf_counter()
    with ThreadPoolExecutor(1024) as pool:
        for sixth in range(1, 7):
            while (elapsed := time.perf_counter() - began) < seconds * sixth / 6:
                time.sleep(max(0, len(sent) / (10 * rate) - elapsed))
                sent.append(pool.submit(send))
            memory.append(server.pss_mb())
    answers = [each.result() for each in sent]
    refusals = [taken for status, taken in answers if status == 429]
    return {
        "sustainable_per_s": rate,
        "sent": len(answers),
        "served": sum(status == 200 for status, _ in answers),
        "refused": len(refusals),
        "median_refusal_s": statistics.median(refusals),
        "pss_mb": memory,
    }


def measure(model: str, seconds: int) -> list[dict[str, Any]]:
    with kvrelay_server(model, *FLAGS) as server:
        return [report.show(cancelled_burst(server)), report.show(flood(server, seconds))]
