"""How KV lands on a GPU node. It waits in host pages, so that a slow prefill holds only the prefix
that it builds on. No tensors.

A sequence is RECEIVING through three stages: its transfer, a wait for pages, and its upload.
"""

import bisect
import math
from collections import abc
from collections.abc import Callable
from typing import Protocol

from decode_node.scheduling.landing import Arrivals, Landing, transfer_into
from decode_node.scheduling.sequence import S, Status, Transfer
from engine.kv.block_pool import BlockPool, Spans
from engine.kv.block_table import BlockTable
from engine.kv.state_pool import HeldState
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS


class Upload(Protocol):
    def poll(self) -> bool:
        """Moves it along without blocking. True once all has arrived."""

    def cancel(self) -> None:
        """Stops it. Afterwards it touches no page."""


class StagedLanding(Landing[S]):
    allows_overtaking = False  # or short prompts could keep a long one from its room for ever

    def __init__(
        self,
        pool: BlockPool,
        host_pool: BlockPool,
        upload: Callable[[list[int], list[int], tuple[int, int] | None], Upload],
    ) -> None:
        """`upload` begins to copy some pages of `host_pool` to some of `pool`, and any state
        from one's slot to the other's."""
        self._pool = pool
        self.host_pool = host_pool
        self._upload = upload
        self._host_tables: dict[S, BlockTable] = {}
        self._host_states: dict[S, HeldState] = {}
        self._committed: set[S] = set()  # they wait for pages
        self.uploads: dict[S, Upload] = {}

    def transfer_limit(self) -> float:
        if self.host_pool.states and not self.host_pool.states.num_free:
            return 0
        return self.host_pool.num_free if self.host_pool.num_held else math.inf

    def transfer_end(self, sequence: S, wanted: int) -> int:
        """A prompt that is larger than all of the host pages is fetched only in part."""
        cached_blocks = sequence.num_cached // BLOCK_TOKENS

        def overflows(end: int) -> bool:
            resumed_at = end - end % BLOCK_TOKENS
            spans = self._pool.layout.blocks(resumed_at, end, BLOCK_TOKENS)
            return self.host_pool.count_new(spans, cached_blocks) > self.host_pool.num_pages

        if not overflows(wanted):
            return wanted
        ends = range(sequence.num_cached, wanted, BLOCK_TOKENS)
        return ends[bisect.bisect_left(ends, True, key=overflows) - 1]

    def reserve(self, sequence: S, positions: range, spans: Spans) -> Transfer:
        first = positions.start // BLOCK_TOKENS
        stop = -(-positions.stop // BLOCK_TOKENS)
        written = [range(max(span.start, first), stop) for span in spans]
        table = BlockTable(self.host_pool.layout)
        self.host_pool.pin(table, written, prefix=())
        self.host_pool.allocate(table, written)
        self._host_tables[sequence] = table
        transfer = transfer_into(table, positions, spans)
        if self.host_pool.states:
            self._host_states[sequence] = self.host_pool.states.allocate()
            return transfer._replace(state_slot=self._host_states[sequence].slot)
        return transfer

    def commit(self, sequence: S) -> bool:
        self._committed.add(sequence)
        return False

    def poll(self, sequences: abc.Sequence[S]) -> Arrivals[S]:
        in_the_way = self._begin_uploads(sequences)
        complete = []
        for sequence, upload in list(self.uploads.items()):
            if not upload.poll():
                break  # one at a time, so that the first is not slowed by the rest
            del self.uploads[sequence]
            self.free(sequence)
            complete.append(sequence)
        return Arrivals(complete, in_the_way)

    def awaits_pages(self) -> bool:
        return bool(self._committed)

    def free(self, sequence: S) -> None:
        if sequence in self.uploads:
            self.uploads.pop(sequence).cancel()
        self._committed.discard(sequence)
        if sequence in self._host_tables:
            self.host_pool.free(self._host_tables.pop(sequence))
        if self.host_pool.states and sequence in self._host_states:
            self.host_pool.states.free(self._host_states.pop(sequence))

    def _begin_uploads(self, sequences: abc.Sequence[S]) -> list[S]:
        """Gives committed KV its pages, and preempts no live stream for that.

        Returns a transfer that must be preempted instead, if any.
        """
        pool = self._pool
        for sequence in sorted(self._committed, key=lambda each: each.seniority):
            if sequence.status is Status.PREEMPTED:
                continue
            assert sequence.transfer
            spans = sequence.transfer.spans
            # A spare block for each of the others, as at admission.
            others = sum(each.status is Status.RUNNING for each in sequences) + len(self.uploads)
            spare = others * pool.layout.num_columns
            if pool.count_missing(sequence.block_table, spans) + spare > pool.num_free:
                if others or any(each.status is Status.PREEMPTED for each in sequences):
                    return []
                # Only the prefixes of other transfers are in its way, and they might wait for it.
                holders = [each for each in sequences if each.block_table and each is not sequence]
                return holders[-1:]  # the most junior
            self._committed.remove(sequence)
            pool.allocate(sequence.block_table, spans)
            self.uploads[sequence] = self._begin_upload(sequence)
        return []

    def _begin_upload(self, sequence: S) -> Upload:
        host_table = self._host_tables[sequence]
        sources, targets = [], []
        for group in range(len(host_table.blocks)):
            for index in host_table.span(group):
                sources += host_table.get(group, index).pages
                targets += sequence.block_table.get(group, index).pages
        state = None
        if sequence.state:
            (target,) = sequence.state.slots.targets.values()
            state = self._host_states[sequence].slot, target
        return self._upload(sources, targets, state)
