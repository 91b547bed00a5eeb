"""Continuous batching: who holds pages, and which tokens run in the next step. No tensors."""

import bisect
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Generic, NamedTuple, TypeVar

from engine.kv.block_pool import BlockPool

# A reservation lasts a whole remote prefill, so transfers may not crowd out running sequences.
_TRANSFER_SHARE = 0.5


class State(Enum):
    WAITING = auto()  # holds nothing
    RECEIVING = auto()  # a transfer may write its pages
    RUNNING = auto()
    DONE = auto()


@dataclass(eq=False, kw_only=True)
class Sequence:
    tokens: list[int]  # prompt, then output
    arrival: float
    remote: bool = False  # its KV comes from a prefill node
    state: State = State.WAITING
    computed: int = 0  # leading tokens whose KV is in the pages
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

    def add(self, sequence: S) -> None:
        bisect.insort(self.sequences, sequence, key=lambda each: each.arrival)

    def received(self, sequence: S) -> None:
        """The transfer has committed. It brought all but the last token."""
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
        # Live streams first, then prompts that fit in one step, then chunks of longer ones.
        running = self._in(State.RUNNING)
        running.sort(key=lambda each: (each.pending > 1, each.pending > self._max_tokens))
        batch, room = [], self._max_tokens
        for sequence in running:
            if count := min(sequence.pending, room):
                batch.append((sequence, count))
                room -= count
        return Step(batch, preempted, transfers)

    def _grow(self) -> list[S]:
        """Gives each running sequence pages for its tokens, at the cost of the youngest."""
        preempted, running = [], self._in(State.RUNNING)
        while running:
            missing = self._missing(running[0])
            if missing <= self.pool.free:
                running.pop(0).blocks += self.pool.take(missing)
            else:
                preempted.append(running.pop())
                self.release(preempted[-1])
        return preempted

    def _admit(self) -> list[S]:
        admitted: list[S] = []
        waiting = self._in(State.WAITING)
        active = len(self.sequences) - len(waiting)
        reserved = sum(len(each.blocks) for each in self._in(State.RECEIVING))
        transfers_full = False
        for sequence in waiting:
            needed = self._missing(sequence)
            # A spare page for each of the others, or this one would soon be preempted again.
            if active >= self.max_seqs or needed + active > self.pool.free:
                break
            if sequence.remote:
                transfers_full |= (
                    reserved > 0 and reserved + needed > self.pool.size * _TRANSFER_SHARE
                )
                if transfers_full:
                    continue
                reserved += needed
            sequence.blocks = self.pool.take(needed)
            sequence.state = State.RECEIVING if sequence.remote else State.RUNNING
            admitted.append(sequence)
            active += 1
        return admitted

    def _missing(self, sequence: S) -> int:
        return -(-len(sequence.tokens) // self._block_tokens) - len(sequence.blocks)

    def _in(self, state: State) -> list[S]:
        return [each for each in self.sequences if each.state is state]
