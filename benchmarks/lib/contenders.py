"""The engines under comparison, behind one function: work in, tokens per second out."""

import json
import subprocess
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks.lib.client import Arrivals, Server, random_prompt
from launcher.placement.nodes import place_node
from launcher.placement.topology import read_topology


class Work(NamedTuple):
    context: int  # the prompt's length
    streams: int = 0  # 0 times the prefill, and any other number the decoding of so many
    weights: str = "16-bit"

    def __str__(self) -> str:
        kind = f"decode {self.streams} x" if self.streams else "prefill"
        return f"{kind} {self.context}, {self.weights}"

    @property
    def new_tokens(self) -> int:
        """Of many streams, the first must still be running well after the last has begun."""
        return {0: 1, 1: 128}.get(self.streams, 320)


Measure = Callable[[Work], float]


def decode_rate(streams: Sequence[Arrivals]) -> float:
    """Tokens per second while every stream was running."""
    start, end = max(s[0][0] for s in streams), min(s[-1][0] for s in streams)
    rate = 0.0
    for arrivals in streams:
        shared = [each for each in arrivals if start <= each[0] <= end]
        if len(shared) < 10:
            raise RuntimeError("The streams hardly ran at the same time.")
        (t0, n0), *_, (t1, n1) = shared
        rate += (n1 - n0) / (t1 - t0)
    return rate


@contextmanager
def over_http(started: AbstractContextManager[Server]) -> Iterator[Measure]:
    def measure(work: Work) -> float:
        if not work.streams:
            return work.context / server.first_token_seconds(work.context)
        prompts = [random_prompt(work.context) for _ in range(work.streams)]
        with ThreadPoolExecutor(work.streams) as pool:
            streams = pool.map(lambda prompt: server.stream(prompt, work.new_tokens, []), prompts)
            return decode_rate(list(streams))

    with started as server:
        server.stream(random_prompt(64), 8, [])
        yield measure


@contextmanager
def worker(python: str, script: str, *arguments: str) -> Iterator[Measure]:
    """A script in peers/. It reads [prompts, new tokens] and writes each stream's arrivals, counted
    from the start, as lines of JSON. It has no HTTP to pay for."""

    def ask(prompts: list[list[int]], tokens: int) -> list[Arrivals]:
        assert process.stdin and process.stdout
        print(json.dumps([prompts, tokens]), file=process.stdin, flush=True)
        return list(json.loads(process.stdout.readline()))

    def measure(work: Work) -> float:
        prompts = [random_prompt(work.context) for _ in range(work.streams or 1)]
        streams = ask(prompts, work.new_tokens)
        return decode_rate(streams) if work.streams else work.context / streams[0][0][0]

    command = [python, str(Path(__file__).with_name("peers") / script), *arguments]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        ask([random_prompt(64)], 8)
        yield measure


@contextmanager
def llama_bench(program: str, gguf: str) -> Iterator[Measure]:
    """llama.cpp's own timer, which pays for neither HTTP nor sampling."""

    def measure(work: Work) -> float:
        # The short prompt is the warm-up.
        sizes = {"-p": f"64,{work.context}", "-n": 0}
        if work.streams:
            sizes = {"-p": 0, "-n": work.new_tokens, "-d": work.context}
        # Flash attention is tried on and off where that is cheap. It wins on long prompts.
        options = sizes | {
            "-fa": "0,1" if work.streams else "1",
            "-t": len(place_node(read_topology()).cpus),
        }
        command = [program, "-m", gguf, "-r", "1", "-o", "json"]
        command += [] if work.streams else ["--no-warmup"]  # which is the whole prompt again
        command += [str(word) for option in options.items() for word in option]
        output = subprocess.run(command, check=True, capture_output=True).stdout
        return max(float(r["avg_ts"]) for r in json.loads(output) if r["n_prompt"] != 64)

    yield measure
