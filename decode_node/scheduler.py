"""Continuous batching: who holds pages, and which tokens run in the next step. No tensors."""

import bisect
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Generic, NamedTuple, TypeVar

from engine.kv.block_pool import BlockPool

# A reservation lasts a whole remote prefill, so transfers get only this share of the pool. The
# largest is not counted, or a long prompt would shut out the short ones that could overtake it.
_TRANSFER_SHARE = 1 / 3


class State(Enum):
    WAITING = auto()  # holds nothing
    RECEIVING = auto()  # a transfer may write its pages
    RUNNING = auto()
    LEAVING = auto()  # preempted while receiving; keeps its pages until the transfer has ended
    DONE = auto()


@dataclass(eq=False, kw_only=True)
class Sequence:
    tokens: list[int]  # prompt, then output
    arrival: float
    remote: bool = False  # its KV comes from a prefill node
    state: State = State.WAITING
    computed: int = 0  # leading tokens whose KV is in the pages
    due: int = 0  # the count of scheduled tokens at which its prompt would end, if it ran alone
    blocks: list[int] = field(default_factory=list)

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed


S = TypeVar("S", bound=Sequence)


class Step(NamedTuple, Generic[S]):
    batch: list[tuple[S, int]]  # each sequence, and how many of its pending tokens to run
    preempted: list[S]
    transfers: list[S]  # have just got their pages, and may now fetch their KV


class Scheduler(Generic[S]):
    def __init__(self, pool: BlockPool, block_tokens: int, max_seqs: int, max_tokens: int) -> None:
        self.pool = pool
        self._block_tokens = block_tokens
        self._max_tokens = max_tokens
        self.max_seqs = min(max_seqs, max_tokens)  # so that each can have a token in every step
        self.sequences: list[S] = []  # oldest first
        self._scheduled = 0  # tokens so far

    def add(self, sequence: S) -> None:
        bisect.insort(self.sequences, sequence, key=lambda each: each.arrival)

    def received(self, sequence: S) -> None:
        """The transfer has committed. It brought all but the last token."""
        if sequence.state is State.RECEIVING:
            sequence.computed = len(sequence.tokens) - 1
            sequence.state = State.RUNNING

    def release(self, sequence: S) -> None:
        """The one place where pages are freed. No step or transfer may still be using them."""
        if sequence.state is not State.DONE:
            self.pool.give_back(sequence.blocks)
            sequence.blocks, sequence.state = [], State.DONE
            self.sequences.remove(sequence)

    def schedule(self) -> Step[S]:
        preempted = self._grow()
        transfers = [each for each in self._admit() if each.remote]
        # Live streams come first. A short prompt overtakes a long one, but not for ever.
        ready = [each for each in self._in(State.RUNNING) if not self._missing(each)]
        ready.sort(key=lambda each: (each.pending > 1, each.due))
        batch, room = [], self._max_tokens
        for sequence in ready:
            if count := min(sequence.pending, room):
                batch.append((sequence, count))
                room -= count
        self._scheduled += self._max_tokens - room
        return Step(batch, preempted, transfers)

    def _grow(self) -> list[S]:
        """Gives each running sequence pages for its tokens, at the cost of the youngest."""
        preempted, holders = [], self._in(State.RUNNING, State.RECEIVING)
        while holders:
            missing = self._missing(holders[0])
            if missing <= self.pool.free:
                holders.pop(0).blocks += self.pool.take(missing)
            elif self._in(State.LEAVING):
                holders.pop(0)  # sits out the moment until those pages are free
            else:
                preempted.append(victim := holders.pop())
                if victim.state is State.RECEIVING:
                    victim.state = State.LEAVING
                else:
                    self.release(victim)
        return preempted

    def _admit(self) -> list[S]:
        admitted: list[S] = []
        waiting = self._in(State.WAITING)
        active = len(self.sequences) - len(waiting)
        reserved = [len(each.blocks) for each in self._in(State.RECEIVING)]
        for sequence in waiting:
            needed = self._missing(sequence)
            # A spare page for each of the others, or this one would soon be preempted again.
            if active >= self.max_seqs or needed + active > self.pool.free:
                break
            if sequence.remote:
                sizes = [*reserved, needed]
                if sum(sizes) - max(sizes) > self.pool.size * _TRANSFER_SHARE:
                    continue
                reserved = sizes
            sequence.blocks = self.pool.take(needed)
            sequence.state = State.RECEIVING if sequence.remote else State.RUNNING
            sequence.due = self._scheduled + sequence.pending
            admitted.append(sequence)
            active += 1
        return admitted

    def _missing(self, sequence: S) -> int:
        return -(-len(sequence.tokens) // self._block_tokens) - len(sequence.blocks)

    def _in(self, *states: State) -> list[S]:
        return [each for each in self.sequences if each.state in states]
