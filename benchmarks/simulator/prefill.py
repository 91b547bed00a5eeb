"""A simulated prefill node. A link of a chain goes a layer at a time, and sends each one on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from benchmarks.simulator.clock import Alarm, Clock
from benchmarks.simulator.costs import Speeds, Wire
from benchmarks.simulator.node import KV_TOKENS, Node
from kvrelay.internal.node.link_timings import LinkTimings
from kvrelay.internal.scheduling.prefix_cache import CachedKeys
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS
from kvrelay.v1.node_pb2 import NodeStatus
from prefill_node.load import describe, take_snapshot
from prefill_node.runner import SLOTS
from prefill_node.scheduling.scheduler import Job, Scheduler
from prefill_node.scheduling.slots import SlotPool
from router.mesh.routing.estimate import HANDOVER_SECONDS

Link = tuple["PrefillNode", int]  # a node of a chain, and the end of its tokens


@dataclass(eq=False, kw_only=True)
class Pass(Job):
    on_done: Callable[[float], None] = lambda seconds: None  # takes the seconds that it computed
    chain: Sequence[Link] = ()  # the links before it, until it has called them
    receiver: "tuple[PrefillNode, Pass] | None" = None  # the next link
    layers: int = 0  # that a link has computed
    sent_layers: int = 0

    @property
    def is_link(self) -> bool:
        return self.feeds_link or self.upstream_end > 0


class PrefillNode(Node):
    def __init__(self, clock: Clock, speeds: Speeds, wire: Wire) -> None:
        self.busy_seconds = 0.0
        self._speeds = speeds
        self._wire = wire
        self._num_layers = wire.layout.num_layers
        slots = SlotPool(SLOTS, KV_TOKENS, truncate=lambda slot, tokens: None)
        self._scheduler = Scheduler[Pass](slots, lambda: speeds.prompt)
        self._running: Pass | None = None
        self._running_since = 0.0
        self._sending_until = 0.0
        self._alarm = Alarm(clock, self._end_piece)
        super().__init__(clock, slots.cached_keys, CachedKeys())

    def load(self) -> NodeStatus:
        self._catch_up()
        status = describe(take_snapshot(self._scheduler), self._speeds.prompt, self.clock.now)
        LinkTimings(self._wire.token_bytes).add_to(status.prefill, self.clock.now)
        return status

    def add(self, job: Pass) -> None:
        self._catch_up()
        job.upstream_end = job.chain[-1][1] if job.chain else 0
        self._scheduler.add(job)
        self._run_next()
        self.announce()

    def _whole_seconds(self, job: Pass) -> float:
        """Returns the pass's real time, which has what the node does not predict."""
        relayed = job.upstream_end + len(job.tokens) * job.feeds_link
        relaying = relayed * self._wire.token_bytes * self._speeds.relayed_byte
        return (
            self._speeds.prompt.seconds(job.begin, len(job.tokens)) * self._speeds.error + relaying
        )

    def _catch_up(self) -> None:
        seconds = self.clock.now - self._running_since
        self._running_since = self.clock.now
        if (job := self._running) and (whole := self._whole_seconds(job)):
            self._scheduler.charge(job, seconds, self.clock.now)
            job.progress = min(job.progress + seconds / whole, 1)
            self.busy_seconds += seconds

    def _run_next(self) -> None:
        job = self._scheduler.next_job()
        self._running = job
        for each in self._scheduler.jobs:
            if each.chain and each.fetching:
                self._call_upstream(each)
        if job is None:
            self._alarm.set(None)
            return
        assert job.lease
        self._scheduler.slots.free_source(job.lease)
        goal = min((job.layers + 1) / self._num_layers, 1) if job.is_link else 1
        self._alarm.set(self.clock.now + max(goal - job.progress, 0) * self._whole_seconds(job))

    def _end_piece(self) -> None:
        self._catch_up()
        job = self._running
        assert job
        job.layers = min(job.layers + 1, self._num_layers) if job.is_link else self._num_layers
        job.needed_layers = job.layers
        self._send(job)
        if job.layers == self._num_layers and not job.fetching:
            self._scheduler.finish(job)
            self._scheduler.remove(job)
            job.on_done(self._whole_seconds(job))
            self.announce()
        self._run_next()

    def _call_upstream(self, job: Pass) -> None:
        *earlier, (node, end) = job.chain
        job.chain = ()
        upstream = Pass(
            request_id=job.request_id,
            tokens=job.tokens[:end],
            keys=job.keys[: end // BLOCK_TOKENS],
            waiting_since=job.waiting_since,
            feeds_link=True,
            chain=earlier,
            receiver=(self, job),
        )
        self.clock.at(self.clock.now + HANDOVER_SECONDS, partial(node.add, upstream))

    def _send(self, job: Pass) -> None:
        """Sends the layers that are complete. What came from the link before left as it came."""
        ready = min(job.layers, job.upstream_layers) if job.fetching else job.layers
        layer_token_seconds = self._wire.token_seconds / self._num_layers
        while job.receiver and job.sent_layers < ready:
            node, receiver = job.receiver
            job.sent_layers += 1
            head_start = job.upstream_end * layer_token_seconds
            begins = max(self._sending_until, self.clock.now - head_start)
            self._sending_until = begins + len(job.tokens) * layer_token_seconds
            self.clock.at(self._sending_until, partial(node._receive, receiver, job.sent_layers))

    def _receive(self, job: Pass, layers: int) -> None:
        self._catch_up()
        self._scheduler.receive(job, layers)
        if layers == self._num_layers:
            self._scheduler.finish_fetch(job)
        self._send(job)
        self._run_next()
