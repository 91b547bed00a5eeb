"""An encoder's compute thread: advances the most urgent batch by one piece at a time."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from engine.encode_pass import MAX_BATCH_INPUTS, EncoderInput, Outputs
from engine.loading.encoder import LoadedEncoder
from kvrelay.internal.node.snapshot import Publisher
from kvrelay.internal.scheduling.queueing import Rank
from kvrelay.v1.node_pb2 import NodeCounters
from prefill_node.encode.scheduler import Batch, Job, Scheduler


@dataclass(eq=False, kw_only=True)
class Call(Job):
    """Only the compute thread touches it, from when it is added until `on_done` is called."""

    inputs: Sequence[EncoderInput]
    outputs: Outputs  # which its batches fill
    on_done: Callable[[], None]
    arrived_at: float
    waited_seconds: float | None = None  # until its first batch began


class QueuedCall(NamedTuple):
    request_id: str
    is_running: bool
    rank: Rank
    seconds: float
    tenant: bytes


class Snapshot(NamedTuple):
    calls: tuple[QueuedCall, ...]
    counters: NodeCounters
    piece_seconds: float  # of the latest


class EncodeRunner:
    def __init__(self, model: LoadedEncoder) -> None:
        self._model = model
        self.scheduler = Scheduler[Call](
            model.passes.batch_tokens, MAX_BATCH_INPUTS, model.speed.cost
        )
        self._counters = NodeCounters()
        self._piece_seconds = 0.0
        self._pieces: dict[Batch[Call], Iterator[None]] = {}  # these own the activations
        self.snapshots = Publisher(self._take_snapshot, lambda: self.scheduler.version)

    def publish(self) -> None:
        self.snapshots.publish()

    def step(self) -> bool:
        """Runs one piece of one batch. Returns False if there is none."""
        batch = self.scheduler.next_batch()
        for gone in self._pieces.keys() - self.scheduler.batches:
            del self._pieces[gone]
        if batch is None:
            return False
        if batch not in self._pieces:
            self._note_waits(batch)
            self._pieces[batch] = self._run(batch)
        self.snapshots.publish_if_stale()

        started = time.monotonic()
        finished = next(self._pieces[batch], True)
        self._charge(batch, time.monotonic() - started)
        if finished:
            del self._pieces[batch]
            completed = self.scheduler.finish(batch)
            self.snapshots.publish_if_stale()  # so that the status never lags behind an answer
            for call in completed:
                call.on_done()
        return True

    def _run(self, batch: Batch[Call]) -> Iterator[None]:
        """Computes the batch into its calls' outputs. It yields after each piece."""
        model = self._model
        places = [(call, index) for call, indices in batch.parts.items() for index in indices]
        inputs = [call.inputs[index] for call, index in places]
        core_seconds = 0.0
        started = time.monotonic()
        for outputs in model.passes.run(inputs):
            core_seconds += (time.monotonic() - started) * model.host.pool.width()
            if outputs is None:
                yield
            else:
                for (call, index), row in zip(places, outputs, strict=True):
                    call.outputs[index] = row
            started = time.monotonic()
        model.speed.observe([(0, len(each.tokens)) for each in inputs], core_seconds)
        self._counters.computed_tokens += batch.tokens

    def _note_waits(self, batch: Batch[Call]) -> None:
        for call in batch.parts:
            if call.waited_seconds is None:
                call.waited_seconds = time.monotonic() - call.arrived_at
                self._counters.waited_seconds += call.waited_seconds

    def _charge(self, batch: Batch[Call], seconds: float) -> None:
        self.scheduler.charge(batch, seconds, time.monotonic())
        self._piece_seconds = seconds
        self._counters.progress += 1
        self._counters.busy_seconds += seconds
        self._counters.prompt_seconds += seconds

    def _take_snapshot(self) -> Snapshot:
        cost = self.scheduler.cost()
        calls = tuple(
            QueuedCall(
                request_id=call.request_id,
                is_running=call.packed > 0,
                rank=call.rank(cost),
                seconds=call.seconds_left(cost),
                tenant=call.key_digest,
            )
            for call in self.scheduler.jobs
        )
        return Snapshot(calls, copy.copy(self._counters), self._piece_seconds)
