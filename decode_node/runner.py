"""The decode node's compute. A step is: schedule, run, apply."""

import time

from decode_node.outbox import Outbox
from decode_node.scheduler import Limits, Scheduler
from decode_node.stream import Stream
from decode_node.timings import Timings
from engine.batch import Batch, Entry
from engine.kv.block_pool import BlockPool
from engine.kv.paged import PagedKv
from engine.loader import Engine
from engine.logprobs import token_logprobs
from engine.ops.backend import Capacity, run_whole
from kvrelay.internal.prefix import BLOCK_TOKENS
from kvrelay.v1.decode_pb2 import Interruption
from kvrelay.v1.node_pb2 import NodeCounters

# Fewer rows are bound by memory, and say nothing about the speed of a prefill.
_TIMED_ROWS = 32
# A stream with so many unread messages gives up its pages. It resumes once they are read.
_UNREAD_MESSAGES = 256


class Runner:
    def __init__(self, engine: Engine, limits: Limits) -> None:
        self._engine = engine
        self.kv = PagedKv(engine.kv_shape, engine.budget.tokens // BLOCK_TOKENS)
        self.scheduler = Scheduler[Stream](BlockPool(self.kv.blocks), limits, engine.speed.cost)
        self.timings = Timings(engine.kv_shape.layers, engine.kv_shape.token_bytes)
        self.counters = NodeCounters()
        seqs, rows = self.scheduler.limits.running, limits.step_tokens
        self._workspace = engine.backend.workspace(Capacity(rows, rows, seqs, seqs))
        self._logits = self._workspace.view(engine.backend.program.output)
        self._outbox = Outbox()

    def step(self) -> bool:
        batch, preempted, refused, transfers = self.scheduler.schedule()
        for stream in transfers:
            stream.admitted_at = time.monotonic()
            stream.loop.call_soon_threadsafe(stream.reserved.set)
        for stream in preempted:
            self._preempt(stream)
        for stream in refused:
            self._outbox.interrupt(stream, Interruption(cause=Interruption.CAUSE_FULL))
        if not batch:
            self._outbox.flush()
            return False
        self._apply(batch, self._run(batch))
        self._outbox.flush_if_due()
        return True

    def _run(self, scheduled: list[tuple[Stream, int]]) -> list[int]:
        """Returns a token for each stream that has no more tokens pending after this step."""
        batch = Batch(
            [
                Entry(
                    stream.tokens[stream.computed : stream.computed + count],
                    stream.computed,
                    stream.blocks,
                    stream.draw if count == stream.pending else None,
                )
                for stream, count in scheduled
            ]
        )
        started = time.monotonic()
        run_whole(self._engine.backend, self._workspace, batch, self.kv.tensor)
        now = time.monotonic()
        self._note_time(scheduled, now - started)
        for stream, count in scheduled:
            share = (now - started) * count / len(batch)
            stream.served_seconds += share
            if count > 1:
                stream.ran(share, now)
                self.counters.prompt_seconds += share
        self.counters.progress += 1
        self.counters.busy_seconds += now - started
        self.counters.computed_tokens += len(batch)
        return list(batch.sampled.tolist())

    def _note_time(self, scheduled: list[tuple[Stream, int]], seconds: float) -> None:
        spans = [(s.computed, s.computed + count) for s, count in scheduled if count > 1]
        if not spans:
            self.timings.note_step(seconds)
        elif sum(end - begin for begin, end in spans) >= _TIMED_ROWS:
            if len(spans) < len(scheduled):  # the live streams' part is not the prompts' cost
                fixed = self._engine.speed.cost().fixed
                seconds -= min(max(self.timings.step_seconds - fixed, 0), seconds / 2)
            self._engine.speed.observe(spans, seconds * self._engine.pool.width())

    def _apply(self, scheduled: list[tuple[Stream, int]], tokens: list[int]) -> None:
        for stream, count in scheduled:
            stream.admitted_at = stream.admitted_at or time.monotonic()
            self.scheduler.advance(stream, count)
        sampled = [stream for stream, _ in scheduled if not stream.pending]
        for row, (stream, token) in enumerate(zip(sampled, tokens, strict=True)):
            stream.tokens.append(token)
            logprobs = None
            if stream.top_logprobs is not None:
                logprobs = token_logprobs(self._logits[row], token, stream.top_logprobs)
            # A follower's wait is its leader's prefill, and no sign that this node is short.
            if not (stream.has_output or stream.has_followed):
                self.counters.waited_seconds += stream.waited_here()
            self._outbox.put_token(stream, logprobs)
            if stream.finish_reason():
                self.timings.note_hold(time.monotonic() - stream.admitted_at)
                self.scheduler.release(stream)
            elif stream.responses.qsize() >= _UNREAD_MESSAGES:
                self.scheduler.release(stream)
                self._preempt(stream)

    def _preempt(self, stream: Stream) -> None:
        self.counters.preemptions += 1
        self._outbox.interrupt(stream, Interruption(cause=Interruption.CAUSE_PREEMPTED))
