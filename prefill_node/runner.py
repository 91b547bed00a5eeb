"""The prefill node's compute: advances the most urgent pass by one piece at a time."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from engine.full_pass import Progress, full_pass
from engine.kv.static import StaticKv
from engine.loader import Engine
from kvrelay.v1.node_pb2 import NodeCounters
from prefill_node.scheduler import Job, Scheduler

_SLOTS = 64


@dataclass(eq=False, kw_only=True)
class Pass(Job):
    request_id: str
    on_layer: Callable[[], None]  # called on the compute thread when a layer's KV is complete
    pieces: Iterator[Progress] | None = None
    progress: Progress = Progress(0, 0.0)  # noqa: RUF009 (immutable)
    compute_seconds: float = 0.0


class Runner:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        budget = engine.budget
        self.kv = StaticKv(engine.kv_shape, budget.max_model_len, budget.tokens, _SLOTS)
        self.scheduler = Scheduler[Pass](self.kv)
        self.counters = NodeCounters()

    def step(self) -> bool:
        job, engine = self.scheduler.next_job(), self._engine
        if job is None or job.slot is None:
            return False
        job.pieces = job.pieces or full_pass(
            engine.backend, job.tokens, self.kv.tensor, job.slot, engine.pool.width()
        )
        started, before = time.perf_counter(), job.progress
        progress = next(job.pieces)
        job.compute_seconds += time.perf_counter() - started
        self.counters.progress += 1

        if progress.layers == engine.kv_shape.layers:
            job.computed, job.pieces = True, None  # frees the activations
            self.counters.computed_tokens += len(job.tokens)
            engine.speed.observe([(0, len(job.tokens))], job.compute_seconds)
        job.progress = progress
        if progress.layers > before.layers:
            job.on_layer()
        return True

    def remove(self, job: Pass) -> None:
        job.pieces = None
        self.scheduler.remove(job)
