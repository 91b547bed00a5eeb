"""The engines under comparison, behind one function: work in, tokens per second out."""

import json
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks.lib.client import Arrivals, Server, random_prompt
from launcher.placement.nodes import place_node
from launcher.placement.topology import read_topology

# Of many streams, the first must still be running when the last has had its tokens.
_SPARE_TOKENS = 256
_LOOK_SECONDS = 0.25
# A prompt of so many tokens leads each turn, since the system may have paged idle weights out.
_WAKING_TOKENS = 8


class Work(NamedTuple):
    context: int  # the prompt's length
    streams: int = 0  # 0 times the prefill, and any other number the decoding of so many
    weights: str = "16-bit"
    steps: int = 0  # how many tokens of each stream are timed, if not the usual number

    def __str__(self) -> str:
        kind = f"decode {self.streams} x" if self.streams else "prefill"
        return f"{kind} {self.context}, {self.weights}"

    @property
    def new_tokens(self) -> int:
        return self.steps or {0: 1, 1: 128}.get(self.streams, 320)


Measure = Callable[[Work], float]


def compute_threads() -> int:
    """Returns the threads that kvrelay computes on, which is what a peer gets too."""
    return len(place_node(read_topology()).cpus)


def decode_rate(streams: Sequence[Arrivals]) -> float:
    """Tokens per second while every stream was running."""
    start, end = max(s[0][0] for s in streams), min(s[-1][0] for s in streams)
    rate = 0.0
    for arrivals in streams:
        shared = [each for each in arrivals if start <= each[0] <= end]
        if len(shared) < 2 or shared[-1][1] - shared[0][1] < 10:
            raise RuntimeError("The streams hardly ran at the same time.")
        (t0, n0), *_, (t1, n1) = shared
        rate += (n1 - n0) / (t1 - t0)
    return rate


@contextmanager
def over_http(started: AbstractContextManager[Server]) -> Iterator[Measure]:
    # The latest prompt of each length. One stream takes it up, and so skips a long prefill.
    prompts: dict[int, list[int]] = {}

    def measure(work: Work) -> float:
        server.first_token_seconds(_WAKING_TOKENS)
        if work.streams > 1:
            return decode_rate(_many_streams(server, work))
        if not work.streams or work.context not in prompts:
            prompts[work.context] = random_prompt(work.context)
        sent = time.perf_counter()
        arrivals = server.stream(prompts[work.context], work.new_tokens, [])
        return decode_rate([arrivals]) if work.streams else work.context / (arrivals[0][0] - sent)

    with started as server:
        server.stream(random_prompt(64), 8, [])
        yield measure


def _many_streams(server: Server, work: Work) -> list[Arrivals]:
    """Hangs up on all of them once the last has had its tokens."""
    streams: list[Arrivals] = [[] for _ in range(work.streams)]
    stop = threading.Event()
    most = work.new_tokens + _SPARE_TOKENS
    with ThreadPoolExecutor(work.streams) as pool:
        calls = [
            pool.submit(server.stream, random_prompt(work.context), most, arrivals, stop)
            for arrivals in streams
        ]
        while not wait(calls, _LOOK_SECONDS, FIRST_COMPLETED).done:
            if all(arrivals and arrivals[-1][1] >= work.new_tokens for arrivals in streams):
                break
        stop.set()
        return [call.result() for call in calls]


@contextmanager
def worker(python: str, script: str, *arguments: str) -> Iterator[Measure]:
    """A script in peers/. It reads [prompts, new tokens] and writes each stream's arrivals, counted
    from the start, as lines of JSON. It has no HTTP to pay for."""

    def ask(prompts: list[list[int]], tokens: int) -> list[Arrivals]:
        assert process.stdin and process.stdout
        print(json.dumps([prompts, tokens]), file=process.stdin, flush=True)
        return list(json.loads(process.stdout.readline()))

    def measure(work: Work) -> float:
        ask([random_prompt(_WAKING_TOKENS)], 1)
        prompts = [random_prompt(work.context) for _ in range(work.streams or 1)]
        streams = ask(prompts, work.new_tokens)
        return decode_rate(streams) if work.streams else work.context / streams[0][0][0]

    command = [python, str(Path(__file__).with_name("peers") / script), *arguments]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        ask([random_prompt(64)], 8)
        yield measure
