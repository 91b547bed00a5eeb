"""The scheduler of a GPU's pages. Incoming KV waits in host pages, so that a slow prefill holds
only the prefix that it builds on. No tensors.

A sequence is RECEIVING through three stages: its transfer, a wait for pages, and its upload.
"""

import math
from collections.abc import Callable
from typing import Protocol

from decode_node.scheduling.scheduler import Limits, S, Scheduler
from decode_node.scheduling.sequence import State
from engine.kv.block_pool import BlockPool
from kvrelay.internal.scheduling.cost import Cost
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS

# A card shows no progress within a step, so one that took several times this would look stuck.
_LONGEST_STEP_SECONDS = 1.5


class Upload(Protocol):
    def poll(self) -> bool:
        """Moves it along without blocking. True once all has arrived."""

    def cancel(self) -> None:
        """Afterwards it touches no page."""


class StagingScheduler(Scheduler[S]):
    _transfers_overtake = False  # or short prompts could keep a long one from its room for ever

    def __init__(
        self,
        pool: BlockPool,
        limits: Limits,
        cost: Callable[[], Cost],
        staging: BlockPool,
        upload: Callable[[list[int], list[int]], Upload],
    ) -> None:
        """`upload` begins to copy some pages of `staging` to some of `pool`."""
        super().__init__(pool, limits, cost)
        self.staging = staging
        self._upload = upload
        self._staged: dict[S, list[int]] = {}
        self._committed: set[S] = set()  # they wait for pages
        self.uploads: dict[S, Upload] = {}

    def received(self, sequence: S) -> None:
        if sequence.state is State.RECEIVING:
            self._committed.add(sequence)

    def release(self, sequence: S) -> None:
        if upload := self.uploads.pop(sequence, None):
            upload.cancel()
        self._committed.discard(sequence)
        self._unstage(sequence)
        super().release(sequence)

    def transfer_limit(self) -> float:
        return self.staging.free if self.staging.held else math.inf

    def _reserve_transfer(self, sequence: S, needed: int) -> None:
        """Of a prompt that is larger than all of the host pages, the rest is computed here."""
        staged = self._staged[sequence] = self.staging.take(min(needed, self.staging.size))
        sequence.landing = [-1] * len(sequence.blocks) + staged
        sequence.fetch_end = min(len(sequence.tokens) - 1, len(sequence.landing) * BLOCK_TOKENS)

    def _unstage(self, sequence: S) -> None:
        self.staging.give_back(self._staged.pop(sequence, []))
        self._admission_due = True

    def _admit(self) -> None:
        if self._committed:  # they have the first claim on free pages
            self._admission_due = True
        else:
            super()._admit()

    def _batch(self) -> list[tuple[S, int]]:
        """Far into a long prompt, a full step's attention takes a small card many seconds."""
        cost, seconds, batch = self.cost(), _LONGEST_STEP_SECONDS, []
        for sequence, count in super()._batch():
            if count > 1:
                begin = sequence.computed
                count = min(count, max(1, cost.tokens_within(max(seconds, 0), begin)))
                seconds -= cost.seconds(begin, begin + count) - cost.fixed
            batch.append((sequence, count))
        return batch

    def _holders(self) -> list[S]:
        return [each for each in super()._holders() if each.blocks]

    def _grow(self) -> list[S]:
        preempted = super()._grow() + self._begin_uploads()
        for sequence, upload in list(self.uploads.items()):
            if not upload.poll():
                break  # one at a time, so that the first is not slowed by the rest
            del self.uploads[sequence]
            self._unstage(sequence)
            super().received(sequence)
        return preempted

    def _begin_uploads(self) -> list[S]:
        """No live stream is preempted for these. Returns a transfer that was, if any."""
        for sequence in sorted(self._committed, key=lambda each: each.seniority):
            if sequence.state is State.LEAVING:
                continue
            # A spare page for each of the others, as at admission.
            others = len(self._in(State.RUNNING)) + len(self.uploads)
            if sequence.missing_blocks + others > self.pool.free:
                if others or self._in(State.LEAVING):
                    return []
                # Only the prefixes of other transfers are in its way, and they might wait for it.
                victim = [each for each in self._holders() if each is not sequence][-1]
                victim.state = State.LEAVING
                return [victim]
            self._committed.remove(sequence)
            staged, pages = self._staged[sequence], self.pool.take(sequence.missing_blocks)
            sequence.blocks += pages
            self.uploads[sequence] = self._upload(staged, pages[: len(staged)])
        return []
