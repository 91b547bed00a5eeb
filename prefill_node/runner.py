"""The prefill node's compute: advances the most urgent pass by one piece at a time."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from engine.full_pass import full_pass
from engine.kv.static import StaticKv
from engine.loading.loader import Engine
from kvrelay.v1.node_pb2 import NodeCounters
from prefill_node.scheduler import Job, Scheduler
from prefill_node.slots import Slots

SLOTS = 256


@dataclass(eq=False, kw_only=True)
class Pass(Job):
    # Called on the compute thread when it begins, is refused, or has completed a layer's KV.
    on_change: Callable[[], None]
    layers: int = 0  # whose KV is complete, but for what the link before has yet to send
    layer_at: float = 0.0  # when the last of them was
    compute_seconds: float = 0.0


class Runner:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.kv = StaticKv(engine.kv_shape, engine.budget.max_model_len, SLOTS)
        slots = Slots(SLOTS, engine.budget.tokens, self.kv.truncate)
        self.scheduler = Scheduler[Pass](slots, engine.speed.cost)
        self.counters = NodeCounters()
        self._pieces: dict[Pass, Iterator[None]] = {}  # these own the activations

    def step(self) -> bool:
        job, scheduler = self.scheduler.next_job(), self.scheduler
        for gone in self._pieces.keys() - {*scheduler.jobs, *scheduler.paused}:
            del self._pieces[gone]
        if job is None:
            settled = scheduler.break_deadlocks()
            for link in settled:
                link.on_change()
            return bool(settled)
        if job not in self._pieces:
            job.on_change()
            self._pieces[job] = self._run(job)
        started = time.monotonic()
        finished = next(self._pieces[job], True)
        now = time.monotonic()
        job.compute_seconds += now - started
        scheduler.ran(job, now - started, now)
        self.counters.progress += 1
        self.counters.busy_seconds += now - started
        self.counters.prompt_seconds += now - started
        if finished:
            del self._pieces[job]
            scheduler.finish(job)
            _reach(job, self._engine.kv_shape.layers)
        return True

    def _run(self, job: Pass) -> Iterator[None]:
        engine, lease, layers = self._engine, job.lease, self._engine.kv_shape.layers
        assert lease
        if lease.source:
            for layer in range(layers):
                self.kv.copy(lease.source.index, lease.slot.index, layer, range(lease.cached))
                yield
            self.scheduler.slots.release_source(lease)
        if not (tokens := job.tokens[job.begin :]):
            return

        core_seconds, started, cores = 0.0, time.monotonic(), engine.pool.width()
        for progress in full_pass(
            engine.backend, tokens, job.begin, self.kv.tensor, lease.slot.index, cores
        ):
            core_seconds += (time.monotonic() - started) * engine.pool.width()
            job.share = progress.share
            job.needed_layers = progress.layers  # the next attention reads the last of them
            if progress.layers < layers:  # the last waits until the prefix is in the cache
                _reach(job, progress.layers)
                yield
            started = time.monotonic()
        engine.speed.observe([(job.begin, len(job.tokens))], core_seconds)
        self.counters.computed_tokens += len(tokens)
        while job.fetching:  # nothing is cached before the link before has committed
            yield


def _reach(job: Pass, layers: int) -> None:
    if layers > job.layers:
        job.layer_at, job.layers = time.monotonic(), layers
        job.on_change()
