"""The decode node's compute thread. A step is: schedule, execute, update."""

import copy
import time
from collections.abc import Callable
from itertools import zip_longest
from typing import NamedTuple

from decode_node.scheduling.load import Load, StepTimings, take_snapshot
from decode_node.scheduling.scheduler import SchedulerConfig
from decode_node.scheduling.sequence import Status
from decode_node.speculation.config import read_speculative_config
from decode_node.step.model_runner import ModelRunner, SamplerOutput, capacity_for
from decode_node.step.multi_step import run_further_steps
from decode_node.step.outbox import Outbox
from decode_node.step.pages import allocate_pages
from decode_node.step.scheduled import ScheduledStream, assign_rows, reserve_states
from decode_node.step.speculator import Speculator
from decode_node.step.stream import (
    Failure,
    NotFiniteError,
    StagingTooSmallError,
    Stream,
    TransferResult,
)
from engine.loading.loaded_model import LoadedModel
from kvrelay.internal.grammar.compiler import GrammarError
from kvrelay.internal.node.snapshot import Publisher
from kvrelay.v1.common_pb2 import TokenLogprobs
from kvrelay.v1.decode_pb2 import DecodeResponse, Interruption
from kvrelay.v1.node_pb2 import NodeCounters

# Fewer rows are bound by memory, and say nothing about the speed of a prefill.
_TIMED_ROWS = 32
# A stream with so many unread messages gives up its pages. It resumes once they are read.
_UNREAD_MESSAGES = 256


class Snapshot(NamedTuple):
    load: Load
    counters: NodeCounters


class EngineCore:
    """Its methods run on the compute thread. The event loop submits them as commands, and hears
    back through each stream's mailbox and through `snapshots`."""

    def __init__(
        self, engine: LoadedModel, config: SchedulerConfig, speculation: str | None = None
    ) -> None:
        self._engine = engine
        self.pages = allocate_pages(engine, config)
        self._scheduler = self.pages.scheduler
        self._timings = StepTimings()
        self._counters = NodeCounters()
        capacity = capacity_for(self._scheduler.config.max_num_seqs, config.max_num_batched_tokens)
        columns = self._scheduler.pool.layout.num_columns
        self._model_runner = ModelRunner(
            engine.backend, capacity, self.pages.tensor, columns, self.pages.states
        )
        self._outbox = Outbox(on_gpu=engine.gpu is not None)
        # Whether commands wait for the step to end. Whoever runs the steps may say so.
        self.has_commands: Callable[[], bool] = lambda: True
        self.speculator: Speculator | None = None
        if speculation:
            method = read_speculative_config(speculation)
            self.speculator = Speculator(method, engine, self._scheduler, capacity.samples)
        self.snapshots = Publisher(self._take_snapshot, lambda: self._scheduler.version)

    def add(self, stream: Stream) -> None:
        self._scheduler.add(stream)

    def commit_transfer(self, stream: Stream, result: TransferResult) -> None:
        stream.transfer_result = result
        stream.block_table.foreign |= result.foreign
        self._scheduler.commit_transfer(stream)

    def abort(self, stream: Stream) -> None:
        """Frees a stream whose call has ended, and whose transfer has too."""
        self._free(stream)

    def evacuate_waiting(self) -> None:
        """Sends the waiting streams away. They hold nothing, and so lose nothing by moving."""
        for stream in self._scheduler.waiting:
            self._scheduler.free(stream)
            self._interrupt(stream, Interruption.CAUSE_DRAINING)

    def publish(self) -> None:
        self.snapshots.publish()

    def step(self) -> bool:
        """Runs one batch. Returns False if there was none, and nothing else to wait for."""
        batch, preempted, refused, transfers = self._scheduler.schedule()
        for stream in transfers:
            stream.admitted_at = time.monotonic()
            if stream.status is Status.RECEIVING and stream.transfer:
                self._outbox.put(stream, stream.transfer)
        for stream in preempted:
            self._release_drafts(stream)
            self._report_preemption(stream)
        for stream in refused:
            self._report_refusal(stream)
        self.snapshots.publish_if_stale()  # before any event, so that no status contradicts one
        if not batch:
            self._outbox.flush()
            return self.pages.await_uploads()
        self._outbox.flush_if_due()

        drafting_since = time.monotonic()
        drafts = self.speculator.propose(batch) if self.speculator else {}
        scheduled = assign_rows(batch, drafts, self._model_runner.capacity.samples)
        if self.pages.states is not None:
            reserve_states(scheduled)
        started = time.monotonic()
        outputs = self._model_runner.execute(scheduled)
        seconds = time.monotonic() - started
        self._outbox.step_seconds = seconds
        self._learn_speed(scheduled, seconds)
        self._run_further_steps(scheduled, outputs)
        self._account(scheduled, time.monotonic() - drafting_since)
        if not all(output.finite for output in outputs):
            self._engine.check_health()  # a broken card ends the node, and the streams move

        for each, output in zip(scheduled, outputs, strict=True):
            self._update(each, output)
        if self.speculator:
            self.speculator.accept()
        self.snapshots.publish_if_stale()
        self._outbox.flush_if_due()
        return True

    def _run_further_steps(
        self, scheduled: list[ScheduledStream], outputs: list[SamplerOutput]
    ) -> None:
        """Goes on with a batch that the scheduler would only pick again, until a message is due."""
        if self.speculator or self._engine.gpu or len(scheduled) < len(self._scheduler.running):
            return
        streams = [each.stream for each in scheduled]
        count = run_further_steps(self._model_runner, streams, outputs, self._must_end_step)
        for stream in streams:
            if stream.state:
                stream.state.note_further_steps(count)
        self._counters.progress += count
        self._counters.computed_tokens += count * len(streams)

    def _must_end_step(self) -> bool:
        return self._outbox.is_due() or self.has_commands()

    def _update(self, scheduled: ScheduledStream, output: SamplerOutput) -> None:
        """Counts the KV that the step has computed for a stream, and emits its new tokens."""
        stream = scheduled.stream
        if not output.finite:
            self._fail(stream, NotFiniteError())
            return
        stream.admitted_at = stream.admitted_at or time.monotonic()
        self._scheduler.advance(stream, scheduled.num_tokens)
        for index, (token, logprobs) in enumerate(zip_longest(output.tokens, output.logprobs)):
            if stream.status is Status.FINISHED:
                break
            if index:  # only now may a drafted token's KV count, and reach the prefix cache
                self._scheduler.advance(stream, 1)
            self._emit(stream, token, logprobs)
        if stream.state:
            stream.state.free_unreached()
        if scheduled.draft:
            self._outbox.count_draft(stream, len(scheduled.draft), accepted=len(output.tokens) - 1)

    def _emit(self, stream: Stream, token: int, logprobs: TokenLogprobs | None) -> None:
        try:
            stream.append(token)
        except GrammarError as error:
            self._fail(stream, error)
            return
        self._outbox.put_token(stream, logprobs)
        if not stream.has_output:
            self._scheduler.begin_output(stream)
            self._counters.memory_hit_tokens += max(stream.num_cached - stream.num_loaded, 0)
            # A follower's wait is its leader's prefill, and no sign that this node is short.
            if not stream.has_followed:
                self._counters.waited_seconds += stream.waited_here()
        if stream.finish_reason():
            self._timings.note_hold(time.monotonic() - stream.admitted_at)
            self._free(stream)
        elif stream.mailbox.events.qsize() >= _UNREAD_MESSAGES:
            self._free(stream)
            self._report_preemption(stream)

    def _free(self, stream: Stream) -> None:
        self._scheduler.free(stream)
        self._release_drafts(stream)

    def _release_drafts(self, stream: Stream) -> None:
        if self.speculator:
            self.speculator.drafter.release(stream)

    def _fail(self, stream: Stream, error: Failure) -> None:
        self._free(stream)
        self._outbox.put(stream, error)

    def _report_refusal(self, stream: Stream) -> None:
        if not stream.lacks_pictures:
            self._interrupt(stream, Interruption.CAUSE_FULL)
        elif stream.remote:
            self._outbox.put(stream, StagingTooSmallError())
        else:
            self._interrupt(stream, Interruption.CAUSE_NEEDS_PREFILL)

    def _report_preemption(self, stream: Stream) -> None:
        self._counters.preemptions += 1
        self._interrupt(stream, Interruption.CAUSE_PREEMPTED)

    def _interrupt(self, stream: Stream, cause: Interruption.Cause.ValueType) -> None:
        self._outbox.put(stream, DecodeResponse(interruption=Interruption(cause=cause)))

    def _account(self, scheduled: list[ScheduledStream], seconds: float) -> None:
        """Books a step's time to its streams, by their tokens, and to the node's counters."""
        now = time.monotonic()
        num_tokens = sum(each.num_tokens for each in scheduled)
        for each in scheduled:
            own_seconds = seconds * each.num_tokens / num_tokens
            each.stream.step_seconds += own_seconds
            if each.num_tokens > 1:
                each.stream.charge(own_seconds, now)
                self._counters.prompt_seconds += own_seconds
        self._counters.progress += 1
        self._counters.busy_seconds += seconds
        self._counters.computed_tokens += num_tokens + sum(len(each.draft) for each in scheduled)

    def _learn_speed(self, scheduled: list[ScheduledStream], seconds: float) -> None:
        if any(each.num_scored for each in scheduled):
            return  # logits for every row make it slower than other prompts
        prompts = [
            (each.stream.num_computed, each.stream.num_computed + each.num_tokens)
            for each in scheduled
            if each.num_tokens > 1
        ]
        if not prompts:
            # Routers predict first tokens from this, and the steps that bring those have no drafts.
            if self.speculator:
                seconds = self.speculator.time_step(scheduled, seconds)
            self._timings.note_step(seconds)
        elif sum(end - begin for begin, end in prompts) >= _TIMED_ROWS:
            if len(prompts) < len(scheduled):  # the live streams' part is not the prompts' cost
                fixed = self._engine.speed.cost().fixed
                seconds -= min(max(self._timings.step_seconds - fixed, 0), seconds / 2)
            self._engine.speed.observe(prompts, seconds * self._engine.host.pool.width())

    def _take_snapshot(self) -> Snapshot:
        return Snapshot(take_snapshot(self._scheduler, self._timings), copy.copy(self._counters))
