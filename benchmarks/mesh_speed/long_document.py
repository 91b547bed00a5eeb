"""An 8,000-token document: short prompts during its prefill, and more questions about it."""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import Any

from benchmarks.lib import report
from benchmarks.lib.bare_stream import bare_stream
from benchmarks.lib.client import Server, kvrelay_node, kvrelay_router, random_prompt
from engine.graph.backend import Capacity, run_whole
from engine.graph.batch import Batch, Entry, SamplingParams
from engine.kv.paged import PagedKv
from engine.loading.loader import load_model
from engine.settings import EngineSettings
from kvrelay.internal.host.cpus import CpuList
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS

DOCUMENT, QUESTION, SHORT, RUNS = 8000, 100, 200, 7


def overtaking(router: Server, document: list[int]) -> dict[str, Any]:
    alone = statistics.median(router.first_token_seconds(SHORT) for _ in range(RUNS))
    with ThreadPoolExecutor(1) as pool:
        long, during = pool.submit(router.complete, document + random_prompt(QUESTION)), []
        while not wait([long], timeout=5 * alone).done:
            during.append(router.first_token_seconds(SHORT))
    return {
        "short_alone_s": alone,
        "during_median_s": statistics.median(during),
        "during_worst_s": max(during),
        "prompts": len(during),
        "first_question_s": long.result().seconds,
    }


def question_alone(model: str, cpu: int) -> tuple[Callable[[], float], int]:
    """A timer of the engine alone, on a question's tokens. And the bytes of the document's KV."""
    engine = load_model(EngineSettings(model=model, cpus=CpuList([cpu]), pin_threads=False))
    pages = -(-(DOCUMENT + QUESTION) // BLOCK_TOKENS)
    kv = PagedKv(engine.cache_spec.without_windows(), pages).tensor.normal_()
    workspace = engine.backend.workspace(Capacity(QUESTION, QUESTION, 1, 1))
    batch = Batch([Entry(random_prompt(QUESTION), DOCUMENT, range(pages), SamplingParams())])

    def seconds() -> float:
        started = time.perf_counter()
        run_whole(engine.backend, workspace, batch, kv)
        return time.perf_counter() - started

    return seconds, DOCUMENT * engine.cache_spec.full_token_bytes


def next_question(
    where: str, router: Server, document: list[int], least: Callable[[], float]
) -> dict[str, Any]:
    answers, floors = [], []
    for _ in range(RUNS):
        answers.append(router.complete(document + random_prompt(QUESTION)))
        floors.append(least())
    ttft, floor = statistics.median(a.seconds for a in answers), statistics.median(floors)
    return {
        "next_question_on": where,
        "cached_tokens": min(answer.cached_tokens for answer in answers),
        "first_ttft_s": answers[0].seconds,
        "ttft_s": ttft,
        "alone_s": floor,
        "ratio": ttft / floor,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=report.SMOLLM2)
    model = parser.parse_args().model

    first, second, *_ = sorted(os.sched_getaffinity(0))
    document = random_prompt(DOCUMENT)
    with ExitStack() as stack:
        start, always = stack.enter_context, "--disaggregate=always"
        prefill = [start(kvrelay_node("prefill", model, f"--cpus={first}"))]
        decode = start(kvrelay_node("decode", model, f"--cpus={second}"))
        # It forgets each time, so that every run finds it without the document.
        forgetful = f"--cpus={second}", "--no-enable-prefix-caching"
        other_decode = start(kvrelay_node("decode", model, *forgetful))
        same = start(kvrelay_router(model, prefill, decode, always))
        other = start(kvrelay_router(model, prefill, other_decode, always))
        send, (compute, size) = start(bare_stream()), question_alone(model, first)

        rows = [
            report.show(overtaking(same, document)),
            report.show(next_question("the same decode node", same, document, compute)),
            report.show(next_question("another", other, document, lambda: compute() + send(size))),
        ]
    report.save("long_document", rows)


if __name__ == "__main__":
    main()
