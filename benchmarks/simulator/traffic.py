"""Made-up traffic of three kinds, with the targets that it is held to."""

import itertools
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchmarks.simulator.decode import OUTPUT_TOKEN

_Text = tuple[int, int]  # one token id, so many times


class Request(NamedTuple):
    at: float
    prompt: tuple[_Text, ...]
    output: int

    def tokens(self) -> list[int]:
        return list(itertools.chain.from_iterable([token] * count for token, count in self.prompt))


def _new_text(rng: random.Random, shortest: int, longest: int) -> _Text:
    return rng.randrange(10, 2**32), rng.randint(shortest, longest)


def _chat(rng: random.Random, at: float) -> Iterator[Request]:
    """One turn, after a system prompt that all share."""
    yield Request(at, ((1, 64), _new_text(rng, 50, 650)), rng.randint(100, 300))


def _rag(rng: random.Random, at: float) -> Iterator[Request]:
    """One to three questions about a document."""
    document = _new_text(rng, 1500, 4000)
    for _ in range(rng.randint(1, 3)):
        yield Request(at, ((2, 64), document, _new_text(rng, 20, 80)), rng.randint(50, 150))
        at += rng.uniform(5, 25)


def _agent(rng: random.Random, at: float) -> Iterator[Request]:
    """Four turns after shared tool definitions. Each adds its answer and a tool's result."""
    history: tuple[_Text, ...] = ((3, 1024),)
    for _ in range(4):
        history += (_new_text(rng, 100, 900),)
        yield (request := Request(at, history, rng.randint(30, 90)))
        history += ((OUTPUT_TOKEN, request.output),)
        at += rng.uniform(5, 9)


class Traffic(NamedTuple):
    user: Callable[[random.Random, float], Iterator[Request]]
    requests_per_user: int  # on average
    ttft_target: float
    gap_target: float  # for a request's mean gap between tokens
    warm_up_seconds: float  # until the load is steady

    def trace(self, rate: float, seconds: float) -> list[Request]:
        rng, at = random.Random(0), 0.0
        requests: list[Request] = []
        while (at := at + rng.expovariate(rate / self.requests_per_user)) < seconds:
            requests += [request for request in self.user(rng, at) if request.at < seconds]
        return sorted(requests)


# The slowest node can meet each target when it is idle, and has the earlier turns cached.
TRAFFIC = {
    "chat": Traffic(_chat, 1, ttft_target=3, gap_target=0.05, warm_up_seconds=12),
    "rag": Traffic(_rag, 2, ttft_target=25, gap_target=0.05, warm_up_seconds=50),
    "agent": Traffic(_agent, 4, ttft_target=8, gap_target=0.05, warm_up_seconds=25),
}
