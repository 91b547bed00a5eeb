"""Nodes that run the real schedulers and report the real status, and only pretend to compute."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from benchmarks.simulator.clock import Alarm, Clock
from benchmarks.simulator.costs import Speeds, Wire
from decode_node.scheduling import load as decode_load
from decode_node.scheduling import scheduler as decode
from decode_node.scheduling.sequence import Sequence
from decode_node.settings import DecodeSettings
from engine.kv.block_pool import BlockPool
from kvrelay.internal.node.base import STATUS_SECONDS
from kvrelay.internal.node.link_timings import LinkTimings
from kvrelay.internal.scheduling.prefix_cache import CachedKeys
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS
from kvrelay.v1.node_pb2 import NodeStatus
from prefill_node import load as prefill_load
from prefill_node import scheduler as prefill
from prefill_node.runner import SLOTS
from prefill_node.slots import SlotPool
from router.mesh.nodes.ledger import Ledger
from router.mesh.routing.estimate import HANDOVER_SECONDS

OUTPUT_TOKEN = 0  # every answer is made of this
_KV_TOKENS = 1 << 18
_LINK_BYTES_PER_SECOND = 1e9


class Node:
    def __init__(
        self, clock: Clock, cached_keys: CachedKeys, cached_window_keys: CachedKeys
    ) -> None:
        self.ledgers: list[Ledger] = []  # one in each router
        self.clock = clock
        self._watching = ExitStack()
        self._prefix_changes = self._watching.enter_context(cached_keys.watch())
        self._window_changes = self._watching.enter_context(cached_window_keys.watch())
        self._sent_at = -math.inf
        self._status_alarm = Alarm(clock, self._send_status)
        self.announce()

    def load(self) -> NodeStatus:
        raise NotImplementedError

    def announce(self) -> None:
        self._status_alarm.set(self._sent_at + STATUS_SECONDS[0])

    def _send_status(self) -> None:
        status, self._sent_at = self.load(), self.clock.now
        status.prefixes.CopyFrom(self._prefix_changes())
        status.window_prefixes.MergeFrom(self._window_changes())
        status.max_model_len, status.caches_prefixes = _KV_TOKENS, True
        for ledger in self.ledgers:
            ledger.update(status, self._sent_at)
        if status.request_ids:  # an idle node would only repeat itself
            self._status_alarm.set(self._sent_at + STATUS_SECONDS[1])


@dataclass(eq=False, kw_only=True)
class Pass(prefill.Job):
    on_done: Callable[[float], None]  # takes the seconds that it computed


class PrefillNode(Node):
    def __init__(self, clock: Clock, speeds: Speeds) -> None:
        self._cost = speeds.prompt
        slots = SlotPool(SLOTS, _KV_TOKENS, truncate=lambda slot, tokens: None)
        self._scheduler = prefill.Scheduler[Pass](slots, lambda: speeds.prompt)
        self._running: Pass | None = None
        self._alarm = Alarm(clock, self._finish)
        super().__init__(clock, slots.cached_keys, CachedKeys())

    def load(self) -> NodeStatus:
        self._catch_up()
        load = prefill_load.take_snapshot(self._scheduler)
        return prefill_load.describe(load, self._cost, self.clock.now)

    def add(self, job: Pass) -> None:
        self._catch_up()
        self._scheduler.add(job)
        self._run_next()

    def _whole_seconds(self, job: Pass) -> float:
        return self._cost.seconds(job.begin, len(job.tokens))

    def _catch_up(self) -> None:
        if (job := self._running) and self._alarm.when and (whole := self._whole_seconds(job)):
            share = 1 - (self._alarm.when - self.clock.now) / whole
            self._scheduler.charge(job, (share - job.progress) * whole, self.clock.now)
            job.progress = share

    def _run_next(self) -> None:
        self._running = job = self._scheduler.next_job()
        if job and job.lease:
            self._scheduler.slots.free_source(job.lease)
        self._alarm.set(self.clock.now + job.seconds_left(self._cost) if job else None)
        self.announce()

    def _finish(self) -> None:
        job = self._running
        assert job
        self._scheduler.finish(job)
        self._scheduler.remove(job)
        job.on_done(self._whole_seconds(job))
        self._run_next()


@dataclass(eq=False, kw_only=True)
class Stream(Sequence):
    output_left: int
    source: PrefillNode | None
    on_first_token: Callable[[], None]
    on_end: Callable[[], None]


class DecodeNode(Node):
    """A stream that is preempted or refused is not sent again, and so never ends."""

    def __init__(self, clock: Clock, speeds: Speeds, wire: Wire) -> None:
        usual = DecodeSettings(model="")
        config = decode.SchedulerConfig(
            usual.max_num_seqs, usual.max_waiting_requests, usual.step_tokens
        )
        pool = BlockPool(_KV_TOKENS // BLOCK_TOKENS * wire.layout.num_columns, wire.layout)
        self._scheduler = decode.Scheduler[Stream](pool, config, lambda: speeds.prompt)
        self._speeds, self._wire = speeds, wire
        self._timings = decode_load.StepTimings()
        self._links = LinkTimings(wire.token_bytes)
        self._inbox: list[Callable[[], None]] = []
        self._alarm = Alarm(clock, self._between_steps)
        # The same step is run several times over while nothing can change, to save events.
        self._batch: list[tuple[Stream, int]] = []
        self._began, self._step_seconds, self._steps = 0.0, 0.0, 0
        super().__init__(clock, pool.cached_keys[0], pool.cached_window_keys)

    def load(self) -> NodeStatus:
        load = decode_load.take_snapshot(self._scheduler, self._timings)
        status = decode_load.describe(load, self._speeds.prompt, self.clock.now)
        self._links.add_to(status.decode, self.clock.now)
        status.decode.kv_layers = self._wire.layout.num_layers
        return status

    def add(self, stream: Stream) -> None:
        self._submit(lambda: self._scheduler.add(stream))

    def _submit(self, command: Callable[[], None]) -> None:
        self._inbox.append(command)
        if not self._batch:
            self._alarm.set(self.clock.now)
        elif (steps := int((self.clock.now - self._began) / self._step_seconds) + 1) < self._steps:
            self._steps = steps
            self._alarm.set(self._began + steps * self._step_seconds)

    def _between_steps(self) -> None:
        for stream, count in self._batch:
            self._apply(stream, count)
        if commands := self._inbox:
            self._inbox = []
            for command in commands:
                command()
            self.announce()
        self._batch, preempted, _, transfers = self._scheduler.schedule()
        for stream in preempted:
            self._scheduler.free(stream)
        for stream in transfers:
            self._fetch(stream)
        if self._batch:
            self._begin_steps()

    def _begin_steps(self) -> None:
        speeds, batch = self._speeds, self._batch
        prompts = [(s.num_computed, s.num_computed + count) for s, count in batch if count > 1]
        contexts = [s.num_computed for s, count in batch if count == 1]
        seconds = speeds.step + speeds.context * sum(contexts)
        seconds += speeds.row * (len(contexts) - (not prompts))
        seconds += sum(speeds.prompt.seconds(*span) - speeds.prompt.fixed for span in prompts)
        self._began, self._step_seconds, self._steps = self.clock.now, seconds, 1
        spare = 2 * len(batch) * self._wire.layout.num_columns
        if all(s.has_output for s, _ in batch) and self._scheduler.pool.num_free > spare:
            self._steps = min(BLOCK_TOKENS, *(s.output_left for s, _ in batch))
        if not prompts:
            for _ in range(min(self._steps, 4)):
                self._timings.note_step(seconds)
        self._alarm.set(self._began + self._steps * seconds)

    def _apply(self, stream: Stream, count: int) -> None:
        if self._steps > 1:
            stream.tokens += [OUTPUT_TOKEN] * (self._steps - 1)
            self._scheduler.pool.allocate(stream.block_table, self._scheduler.next_spans(stream))
        if count > 1:
            rows = sum(each for _, each in self._batch)
            stream.charge(self._step_seconds * count / rows, self.clock.now)
        self._scheduler.advance(stream, count * self._steps)
        if stream.tokens_left:
            return
        stream.tokens.append(OUTPUT_TOKEN)
        stream.output_left -= self._steps
        if not stream.has_output:
            self._scheduler.begin_output(stream)
            stream.on_first_token()
        if not stream.output_left:
            self._scheduler.free(stream)
            stream.on_end()
            self.announce()

    def _fetch(self, stream: Stream) -> None:
        def on_done(compute_seconds: float) -> None:
            fetched = self._wire.layout.windows.kv_tokens(stream.tokens_left - 1)
            link = fetched * self._wire.token_bytes / _LINK_BYTES_PER_SECOND
            exposed = (
                max(link / self._wire.layout.num_layers, link - compute_seconds) + HANDOVER_SECONDS
            )
            self.clock.at(self.clock.now + exposed, lambda: self._submit(commit))

        def commit() -> None:
            self._scheduler.commit_transfer(stream)

        assert stream.source
        tokens = stream.tokens[:-1]
        stream.source.add(
            Pass(
                request_id=stream.request_id,
                tokens=tokens,
                keys=stream.keys[: len(tokens) // BLOCK_TOKENS],
                waiting_since=stream.arrival,
                on_done=on_done,
            )
        )
