"""The speeds that simulated nodes run at, fitted to timings of real ones."""

import statistics
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from benchmarks.lib.client import kvrelay_server
from benchmarks.lib.contenders import Work, over_http
from engine.graph.cache_layout import CacheLayout
from engine.models import record_model
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.scheduling.cost import Cost


class Speeds(NamedTuple):
    prompt: Cost
    step: float  # seconds for a decode step of one row, with no context
    row: float  # for each further row
    context: float  # for each token in the context of a row
    relayed_byte: float = 0.0  # that a link of a chain loses for each byte to or from another
    error: float = 1.0  # a prefill node's real time, over what it predicts

    def times(self, factor: float) -> Self:
        """A node that is so many times as fast."""
        prompt = Cost(*(term / factor for term in self.prompt))
        step, row, context = (term / factor for term in (self.step, self.row, self.context))
        return self._replace(prompt=prompt, step=step, row=row, context=context)


class Wire(NamedTuple):
    layout: CacheLayout
    token_bytes: int  # of one token in every layer
    bytes_per_second: float = 1e9

    @property
    def token_seconds(self) -> float:
        return self.token_bytes / self.bytes_per_second

    @classmethod
    def of(cls, model: str) -> Self:
        _, program = record_model(Checkpoint.find(model, weights=False).config)
        return cls(program.cache, program.layers * program.kv_heads * program.head_dim * 2 * 2)


def fit_prompt_cost(seconds: Mapping[int, float], fixed: float) -> Cost:
    """Fits a cost to the times of prompts of several lengths, with the least relative error."""
    rows = [[n / t, n * n / t] for n, t in seconds.items()]
    linear, squared = np.linalg.lstsq(rows, [1 - fixed / t for t in seconds.values()])[0]
    return Cost(fixed, float(linear), max(float(squared), 0.0))


def measure_speeds(model: str) -> Speeds:
    """Times one node on all of this machine's cores."""
    with over_http(kvrelay_server(model, "--prefill-nodes=0")) as measure:

        def seconds(work: Work) -> float:
            rate = statistics.median(measure(work) for _ in range(3))
            return (work.streams or work.context) / rate

        short, long, many = (seconds(Work(*size)) for size in [(128, 1), (4096, 1), (32, 16)])
        prompts = {length: seconds(Work(length)) for length in (256, 1024, 4096)}
    context, mean_context = (long - short) / (4096 - 128), 128 + 64  # of short and many
    step = short - mean_context * context
    row = (many - short) / 15 - mean_context * context
    return Speeds(fit_prompt_cost(prompts, fixed=step), step, row, context)
