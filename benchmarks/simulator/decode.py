"""A simulated decode node."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.simulator.clock import Alarm, Clock
from benchmarks.simulator.costs import Speeds, Wire
from benchmarks.simulator.node import KV_TOKENS, Node
from benchmarks.simulator.prefill import Link, Pass, PrefillNode
from decode_node.scheduling import load as decode_load
from decode_node.scheduling import scheduler as decode
from decode_node.scheduling.sequence import Sequence
from decode_node.settings import DecodeSettings
from engine.kv.block_pool import BlockPool
from kvrelay.internal.node.link_timings import LinkTimings
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS
from kvrelay.v1.node_pb2 import NodeStatus
from router.mesh.routing.estimate import HANDOVER_SECONDS

OUTPUT_TOKEN = 0  # every answer is made of this


@dataclass(eq=False, kw_only=True)
class Stream(Sequence):
    output_left: int
    source: PrefillNode | None
    chain: list[Link]  # the links before the source
    on_first_token: Callable[[], None]
    on_end: Callable[[], None]


class DecodeNode(Node):
    """A stream that is preempted or refused is not sent again, and so never ends."""

    def __init__(self, clock: Clock, speeds: Speeds, wire: Wire) -> None:
        usual = DecodeSettings(model="")
        config = decode.SchedulerConfig(
            usual.max_num_seqs, usual.max_waiting_requests, usual.step_tokens
        )
        pool = BlockPool(KV_TOKENS // BLOCK_TOKENS * wire.layout.num_columns, wire.layout)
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
            link = fetched * self._wire.token_seconds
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
                chain=stream.chain,
            )
        )
