"""The decode node's compute. A step is: schedule, run, apply."""

import time
from itertools import zip_longest

from decode_node.scheduling.scheduler import Limits
from decode_node.scheduling.sequence import State
from decode_node.scheduling.timings import Timings
from decode_node.speculation.config import SpeculativeConfig
from decode_node.speculation.drafter import Drafter
from decode_node.step.outbox import Outbox
from decode_node.step.pages import lay_out
from decode_node.step.sampler import Drawn, Sampler, capacity_for
from decode_node.step.share import Share, share_out
from decode_node.stream import Failure, NotFiniteError, Stream
from engine.loading.loader import Engine
from kvrelay.internal.grammar.compiler import GrammarError
from kvrelay.v1.common_pb2 import TokenLogprobs
from kvrelay.v1.decode_pb2 import Interruption
from kvrelay.v1.node_pb2 import NodeCounters

# Fewer rows are bound by memory, and say nothing about the speed of a prefill.
_TIMED_ROWS = 32
# A stream with so many unread messages gives up its pages. It resumes once they are read.
_UNREAD_MESSAGES = 256


class Runner:
    def __init__(self, engine: Engine, limits: Limits, speculation: str | None = None) -> None:
        self._engine = engine
        self.pages = lay_out(engine, limits)
        self.scheduler = self.pages.scheduler
        self.timings = Timings(engine.kv_shape.layers, engine.kv_shape.token_bytes)
        self.counters = NodeCounters()
        capacity = capacity_for(self.scheduler.limits.running, limits.step_tokens)
        self._sampler = Sampler(engine.backend, capacity, self.pages.tensor)
        self._outbox = Outbox()
        self._drafter: Drafter | None = None
        if speculation:
            self._drafter = Drafter(SpeculativeConfig.parse(speculation), engine.speed.cost)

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
            return self.pages.await_uploads()
        drafts = self._drafter.drafts(batch) if self._drafter else {}
        shares = share_out(batch, drafts, self._sampler.capacity.samples)
        results = self._run(shares)
        if not all(drawn.finite for drawn in results):
            self._engine.check_health()  # a broken card ends the node, and the streams move
        for share, drawn in zip(shares, results, strict=True):
            self._apply(share, drawn)
        self._outbox.flush_if_due()
        return True

    def _run(self, shares: list[Share]) -> list[Drawn]:
        started = time.monotonic()
        drawn = self._sampler.run(shares)
        now, rows = time.monotonic(), sum(share.count for share in shares)
        self._note_time(shares, now - started)
        for share in shares:
            seconds = (now - started) * share.count / rows
            share.stream.served_seconds += seconds
            if share.count > 1:
                share.stream.ran(seconds, now)
                self.counters.prompt_seconds += seconds
        self.counters.progress += 1
        self.counters.busy_seconds += now - started
        self.counters.computed_tokens += rows + sum(len(share.draft) for share in shares)
        return drawn

    def _note_time(self, shares: list[Share], seconds: float) -> None:
        if any(share.scored for share in shares):
            return  # logits for every row make it slower than other prompts
        spans = [(s.stream.computed, s.stream.computed + s.count) for s in shares if s.count > 1]
        if not spans:
            self.timings.note_step(seconds)
        elif sum(end - begin for begin, end in spans) >= _TIMED_ROWS:
            if len(spans) < len(shares):  # the live streams' part is not the prompts' cost
                fixed = self._engine.speed.cost().fixed
                seconds -= min(max(self.timings.step_seconds - fixed, 0), seconds / 2)
            self._engine.speed.observe(spans, seconds * self._engine.pool.width())

    def _apply(self, share: Share, drawn: Drawn) -> None:
        stream = share.stream
        if not drawn.finite:
            self._fail(stream, NotFiniteError())
            return
        stream.admitted_at = stream.admitted_at or time.monotonic()
        self.scheduler.advance(stream, share.count)
        for index, (token, logprobs) in enumerate(zip_longest(drawn.tokens, drawn.logprobs)):
            if stream.state is State.DONE:
                break
            if index:  # only now may a drafted token's KV count, and reach the prefix cache
                self.scheduler.advance(stream, 1)
            self._emit(stream, token, logprobs)
        if share.draft:
            self._outbox.count_draft(stream, len(share.draft), accepted=len(drawn.tokens) - 1)

    def _emit(self, stream: Stream, token: int, logprobs: TokenLogprobs | None) -> None:
        try:
            stream.append(token)
        except GrammarError as error:
            self._fail(stream, error)
            return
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

    def _fail(self, stream: Stream, error: Failure) -> None:
        self.scheduler.release(stream)
        self._outbox.fail(stream, error)

    def _preempt(self, stream: Stream) -> None:
        self.counters.preemptions += 1
        self._outbox.interrupt(stream, Interruption(cause=Interruption.CAUSE_PREEMPTED))
