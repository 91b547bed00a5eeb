"""What incoming KV does to the token gaps of live streams, as their clients see them.

Streams run while a new prompt is prefilled on the CPU, sent and uploaded. Then the same streams run
alone for as long, so that their contexts grow alike. A slow prefill makes the upload rare enough to
hide from a percentile, so the worst gaps are given too.
"""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.gpu.setup import Row, Setup, model_folder, random_prompt
from benchmarks.lib.background import live_chats
from benchmarks.lib.client import Server, kvrelay_server
from engine.backends.gpu.device import Device
from kvrelay.internal.host.cgroup import free_memory_bytes

_STREAMS, _CONTEXT, _MOST_TOKENS = 4, 2048, 12000
_TARGET_RISE = 0.25
_MOST_ROUNDS, _SECONDS = 5, 30  # after which no round begins
_MEMORY = 30 << 30


def measure(setup: Setup) -> Iterator[Row]:
    if not setup.is_trial and min(Device(setup.device).memory()[1], free_memory_bytes()) < _MEMORY:
        yield {"what": "gaps is skipped: the card and the host each need 30 GiB"}
        return
    config = setup.config("8b")
    context, rounds = (256, 1) if setup.is_trial else (_CONTEXT, _MOST_ROUNDS)
    shared = random_prompt(config, context, seed=0)  # prefilled once, and then cached
    loaded: list[float] = []
    quiet: list[float] = []
    with model_folder(config) as folder:
        kernels = "--kernels=torch" if setup.is_trial else "--kernels=triton"
        pool = f"--kv-cache-memory-bytes={'64MiB' if setup.is_trial else '10GiB'}"
        flags = (*setup.serve_flags(), kernels, pool, "--max-num-batched-tokens=128")
        with kvrelay_server(str(folder), *flags) as server:
            server.complete(shared)
            setup.wait_until_alone()
            deadline = time.perf_counter() + _SECONDS
            seconds: list[float] = []
            while len(seconds) < rounds and time.perf_counter() < deadline:
                prompt = random_prompt(config, context, seed=1 + len(seconds))
                gaps, took = _gaps_during(server, shared, partial(_prefill, server, prompt))
                loaded += gaps
                quiet += _gaps_during(server, shared, partial(time.sleep, took))[0]
                seconds.append(took)

    yield {"what": "incoming prompts", "count": len(seconds), "tokens": context, "s": max(seconds)}
    p99s = []
    for name, gaps in (("quiet", quiet), ("with incoming KV", loaded)):
        p99s.append(statistics.quantiles(gaps, n=100, method="inclusive")[-1])
        figures = {"median_ms": statistics.median(gaps), "p99_ms": p99s[-1], "worst_ms": max(gaps)}
        yield {"what": f"gaps, {name}", "count": len(gaps), **figures}
    rise = p99s[1] / p99s[0] - 1
    met = setup.judge(rise <= _TARGET_RISE)
    yield {"what": "rise of the p99 gap", "rise": rise, "target": _TARGET_RISE, "met": met}


def _prefill(server: Server, prompt: list[int]) -> None:
    if server.complete(prompt).headers["x-kvrelay-prefill"] == "local":
        raise RuntimeError("the decode node computed the prompt itself")


def _gaps_during(
    server: Server, prompt: list[int], event: Callable[[], None]
) -> tuple[list[float], float]:
    """Returns the token gaps during the event, in milliseconds, and its length in seconds."""
    with live_chats(server, [prompt] * _STREAMS, _MOST_TOKENS) as live:
        while min(map(len, live.arrivals)) < 10 and not live.any_has_ended():
            time.sleep(0.05)
        began = time.perf_counter()
        event()
        ended = time.perf_counter()
        time.sleep(0.2)  # for the gaps that span its end
        outlasted = not live.any_has_ended()
    if not outlasted:
        raise RuntimeError("the streams ended before the prompt was prefilled")
    pairs = (pair for chat in live.arrivals for pair in itertools.pairwise(chat))
    return [1e3 * (b - a) for (a, _), (b, _) in pairs if began < b and a < ended], ended - began
