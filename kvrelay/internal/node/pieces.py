"""What both nodes of a model that transcribes do alike: they queue pieces of sound. No tensors."""

import asyncio
import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import grpc

from kvrelay.internal.checkpoint.speech import PIECE_POSITIONS
from kvrelay.internal.node.base import Context, Node, traced
from kvrelay.internal.node.compute_thread import ComputeThread, Cores
from kvrelay.internal.node.snapshot import Publisher
from kvrelay.internal.scheduling.fair_share import ComputeShares
from kvrelay.internal.scheduling.prefix_cache import CachedKeys
from kvrelay.internal.settings import NodeSettings
from kvrelay.v1.common_pb2 import Fingerprint
from kvrelay.v1.node_pb2 import NodeCounters, NodeStatus
from kvrelay.v1.speech_pb2 import PieceCall

W = TypeVar("W")

_FIRST_GUESS_SECONDS = 1.0  # for a piece
_NEWEST_SHARE = 0.2  # of the latest piece, in the mean of their times


@dataclass(eq=False, kw_only=True)
class Job(Generic[W]):
    """Only the compute thread touches it, from when it is added until `on_done` is called."""

    request_id: str
    priority: int
    tenant: bytes
    work: W
    on_done: Callable[[], object]
    arrived_at: float = field(default_factory=time.monotonic)
    waited_seconds: float = 0.0
    compute_seconds: float = 0.0


class Snapshot(NamedTuple):
    jobs: tuple[tuple[str, int, bytes], ...]  # each one's request id, priority and tenant
    running: int
    piece_seconds: float
    counters: NodeCounters


class PieceWorker(Generic[W]):
    """A compute thread's queue. Pieces begin by priority, then by tenants' shares, then by age."""

    def __init__(self) -> None:
        self.waiting: list[Job[W]] = []
        self.running: list[Job[W]] = []
        self._shares = ComputeShares()
        self._counters = NodeCounters()
        self._piece_seconds = _FIRST_GUESS_SECONDS
        self._version = 0
        self.snapshots = Publisher(self._take_snapshot, lambda: self._version)

    def advance(self) -> tuple[Sequence[Job[W]], Sequence[Job[W]]]:
        """Does one tile of work. Returns the jobs that it was for, and those that it finished."""
        raise NotImplementedError

    def free(self, job: Job[W]) -> None:
        """Lets go of what a running job holds."""

    def add(self, job: Job[W]) -> None:
        self.waiting.append(job)
        self._version += 1

    def remove(self, job: Job[W]) -> None:
        if job in self.running:
            self.running.remove(job)
            self.free(job)
        elif job in self.waiting:
            self.waiting.remove(job)
        self._version += 1

    def begin_next(self) -> Job[W]:
        """Moves the most urgent waiting job among the running ones."""
        jobs = self._shares.order(self.waiting + self.running, lambda job: (0, job.arrived_at))
        job = next(each for each in jobs if each not in self.running)
        self.waiting.remove(job)
        self.running.append(job)
        job.waited_seconds = time.monotonic() - job.arrived_at
        self._counters.waited_seconds += job.waited_seconds
        self._version += 1
        return job

    def publish(self) -> None:
        self.snapshots.publish()

    def step(self) -> bool:
        if not (self.waiting or self.running):
            return False
        started = time.monotonic()
        advanced, finished = self.advance()
        self._charge(advanced, time.monotonic() - started)
        for job in finished:
            self.remove(job)
            self._piece_seconds += _NEWEST_SHARE * (job.compute_seconds - self._piece_seconds)
        self.snapshots.publish_if_stale()  # first, so that the status never lags behind an answer
        for job in finished:
            job.on_done()
        return True

    def count_tokens(self, tokens: int) -> None:
        self._counters.computed_tokens += tokens

    def _charge(self, jobs: Sequence[Job[W]], seconds: float) -> None:
        self._counters.progress += 1
        self._counters.busy_seconds += seconds
        for job in jobs:
            job.compute_seconds += seconds / len(jobs)
            self._shares.charge(job, seconds / len(jobs))

    def _take_snapshot(self) -> Snapshot:
        jobs = tuple((j.request_id, j.priority, j.tenant) for j in self.running + self.waiting)
        return Snapshot(jobs, len(self.running), self._piece_seconds, copy.copy(self._counters))


class PieceNode(Node, Generic[W]):
    def __init__(
        self,
        settings: NodeSettings,
        fingerprint: Fingerprint,
        max_tokens: int,
        worker: PieceWorker[W],
        cores: Cores,
        progress: Callable[[], int],
    ) -> None:
        self._worker = worker
        self._open_calls = 0
        compute = ComputeThread(worker, cores, progress)
        super().__init__(settings, fingerprint, 0, max_tokens, compute, CachedKeys())

    def load(self) -> NodeStatus:
        jobs, running, piece_seconds, counters = self._worker.snapshots.latest
        status = NodeStatus(
            device="cpu", running=running, waiting=len(jobs) - running, counters=counters
        )
        status.cost.per_token_seconds = piece_seconds / PIECE_POSITIONS
        for request_id, priority, tenant in jobs:
            status.request_ids.append(request_id)
            status.queue.add(priority=priority, seconds=piece_seconds, tenant=tenant)
        return status

    def open_calls(self) -> int:
        return self._open_calls

    async def run(
        self, role: str, context: Context, call: PieceCall, read_work: Callable[[], W], places: int
    ) -> Job[W]:
        """Checks a call, and returns its job once that is done. Cancelling it drops the job.

        `read_work` raises ValueError for a malformed request. `places` jobs can run at once.
        """
        await self.check_identity(context, call.expected)
        if self.draining:
            await context.abort(grpc.StatusCode.ABORTED, "The node is draining.")
        if self._open_calls >= places + self.settings.max_waiting_requests:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "The queue is full.")
        try:
            work = read_work()
        except ValueError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        done = asyncio.Event()
        job = Job(
            request_id=call.request_id,
            priority=call.priority,
            tenant=call.tenant,
            work=work,
            on_done=partial(asyncio.get_running_loop().call_soon_threadsafe, done.set),
        )
        self._open_calls += 1
        self.compute.submit(partial(self._worker.add, job))
        try:
            with traced(role, context, call):
                await done.wait()
            return job
        finally:
            self._open_calls -= 1
            if not done.is_set():
                self.compute.submit(partial(self._worker.remove, job))
