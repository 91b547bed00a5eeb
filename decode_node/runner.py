"""The decode node's compute. A step is: schedule, run, apply."""

import time

from decode_node.outbox import Outbox
from decode_node.scheduler import Scheduler
from decode_node.stream import Stream
from engine.batch import Batch, Entry
from engine.kv.block_pool import BlockPool
from engine.kv.paged import PagedKv
from engine.kv.shape import BLOCK_TOKENS
from engine.loader import Engine
from engine.logprobs import token_logprobs
from engine.ops.backend import Capacity, run_whole
from kvrelay.v1.decode_pb2 import Interruption
from kvrelay.v1.node_pb2 import NodeCounters

# Fewer rows are bound by memory, and say nothing about the speed of a prefill.
_TIMED_ROWS = 32


class Runner:
    def __init__(self, engine: Engine, max_seqs: int, max_tokens: int) -> None:
        self._engine = engine
        self.kv = PagedKv(engine.kv_shape, engine.budget.tokens // BLOCK_TOKENS)
        pool = BlockPool(self.kv.blocks)
        self.scheduler = Scheduler[Stream](pool, BLOCK_TOKENS, max_seqs, max_tokens)
        self.counters = NodeCounters()
        seqs = self.scheduler.max_seqs
        self._workspace = engine.backend.workspace(Capacity(max_tokens, max_tokens, seqs, seqs))
        self._logits = self._workspace.view(engine.backend.program.output)
        self._outbox = Outbox()

    def step(self) -> bool:
        batch, preempted, transfers = self.scheduler.schedule()
        for stream in transfers:
            stream.loop.call_soon_threadsafe(stream.reserved.set)
        for stream in preempted:
            self.counters.preemptions += 1
            self._outbox.interrupt(stream, Interruption(cause=Interruption.CAUSE_PREEMPTED))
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
        started = time.perf_counter()
        run_whole(self._engine.backend, self._workspace, batch, self.kv.tensor)
        if len(batch) >= _TIMED_ROWS:
            spans = [(stream.computed, stream.computed + count) for stream, count in scheduled]
            self._engine.speed.observe(spans, time.perf_counter() - started)
        self.counters.progress += 1
        self.counters.computed_tokens += len(batch)
        return list(batch.sampled.tolist())

    def _apply(self, scheduled: list[tuple[Stream, int]], tokens: list[int]) -> None:
        for stream, count in scheduled:
            stream.computed += count
        sampled = [stream for stream, _ in scheduled if not stream.pending]
        for row, (stream, token) in enumerate(zip(sampled, tokens, strict=True)):
            stream.tokens.append(token)
            logprobs = None
            if stream.top_logprobs is not None:
                logprobs = token_logprobs(self._logits[row], token, stream.top_logprobs)
            self._outbox.put_token(stream, logprobs)
            if stream.finish_reason():
                self.scheduler.release(stream)
