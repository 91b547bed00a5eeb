"""Continuous batching: who holds pages, and which tokens run in the next step. No tensors."""

import bisect
import math
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from decode_node.scheduling.sequence import Sequence, State
from engine.kv.block_pool import BlockPool
from kvrelay.internal.scheduling.cost import Cost
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS, block_keys
from kvrelay.internal.scheduling.queueing import blocks_to_await

# A reservation lasts a whole remote prefill, so transfers get only this share of the pool. The
# largest is not counted, or a long prompt would shut out the short ones that could overtake it.
_TRANSFER_SHARE = 1 / 3
# However tight the limit on stalls, a prompt advances by this many tokens in a step.
_LEAST_CHUNK = 8
_MAKING = (State.RUNNING, State.RECEIVING)

S = TypeVar("S", bound=Sequence)


class Limits(NamedTuple):
    running: int
    waiting: int
    step_tokens: int


class Step(NamedTuple, Generic[S]):
    batch: list[tuple[S, int]]  # each sequence, and how many of its pending tokens to run
    preempted: list[S]
    refused: list[S]  # the queue had no room for them
    transfers: list[S]  # have just got their pages, and may now fetch their KV


class Scheduler(Generic[S]):
    _transfers_overtake = True  # a small one passes a large one that has no room yet

    def __init__(self, pool: BlockPool, limits: Limits, cost: Callable[[], Cost]) -> None:
        self.pool = pool
        # So that each can have a token in every step.
        self.limits = limits._replace(running=min(limits.running, limits.step_tokens))
        self.cost = cost
        self.sequences: list[S] = []  # by seniority
        self._transfers: list[S] = []
        self._admission_due = False  # a long queue is too costly to go through at every step

    def add(self, sequence: S) -> None:
        bisect.insort(self.sequences, sequence, key=lambda each: each.seniority)
        self._admit()  # now, so that the status that first lists it is right about it

    def advance(self, sequence: S, count: int) -> None:
        """The KV of so many more tokens is in its pages. Those that are full enter the cache."""
        full = sequence.computed // BLOCK_TOKENS
        self._admission_due |= sequence.pending > 1  # it may have followers
        sequence.computed += count
        if sequence.salt is None:
            return
        for index in range(full, sequence.computed // BLOCK_TOKENS):
            if index == len(sequence.keys):
                sequence.keys = block_keys(sequence.tokens, sequence.salt, sequence.keys)
            sequence.blocks[index] = self.pool.publish(sequence.keys[index], sequence.blocks[index])

    def received(self, sequence: S) -> None:
        """The transfer has committed."""
        if sequence.state is State.RECEIVING:
            self.advance(sequence, sequence.fetch_end - sequence.computed)
            sequence.state = State.RUNNING

    def release(self, sequence: S) -> None:
        """The one place where pages are freed. No step or transfer may still be using them."""
        if sequence.state is not State.DONE:
            self.pool.give_back(sequence.blocks)
            sequence.blocks, sequence.state = [], State.DONE
            self.sequences.remove(sequence)
            self._admission_due = True

    def transfer_limit(self) -> float:
        """The most blocks that a new transfer may reserve now."""
        sizes = [-(-each.pending // BLOCK_TOKENS) for each in self._in(State.RECEIVING)]
        largest = max(sizes, default=0)
        room = self.pool.size * _TRANSFER_SHARE - (sum(sizes) - largest)
        return room if largest > room else math.inf

    def schedule(self) -> Step[S]:
        preempted = self._grow()
        if self._admission_due:
            self._admit()
        refused = [
            each for each in self._in(State.WAITING)[self.limits.waiting :] if not each.resumed
        ]
        for sequence in refused:
            self.release(sequence)
        transfers, self._transfers = self._transfers, []
        return Step(self._batch(), preempted, refused, transfers)

    def _batch(self) -> list[tuple[S, int]]:
        """A token for every live stream, and then as much of the prompts as they can bear."""
        ready = [each for each in self._in(State.RUNNING) if not each.missing_blocks]
        batch = [(each, 1) for each in ready if each.pending == 1]
        if len(batch) == len(ready):
            return batch
        cost, room, least = self.cost(), self.limits.step_tokens - len(batch), _LEAST_CHUNK
        seconds = min((each.max_stall for each, _ in batch), default=math.inf)
        for prompt in sorted((s for s in ready if s.pending > 1), key=lambda s: s.rank(cost)):
            begin, count = prompt.computed, min(prompt.pending, room)
            if seconds < math.inf:
                count = min(count, max(least, cost.tokens_within(max(seconds, 0), begin)))
            if not count:
                break
            batch.append((prompt, count))
            seconds -= cost.seconds(begin, begin + count) - cost.fixed
            room, least = room - count, 0
        return batch

    def _grow(self) -> list[S]:
        """Gives each running sequence pages for its tokens, at the cost of the most junior."""
        preempted, holders = [], self._holders()
        while holders:
            if holders[0].state is State.RECEIVING or not (missing := holders[0].missing_blocks):
                holders.pop(0)
            elif missing <= self.pool.free:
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

    def _admit(self) -> None:
        """Pins a sequence's cached prefix and reserves the rest, or leaves it with nothing."""
        self._admission_due = False
        if not (waiting := self._in(State.WAITING)):
            return
        pool, active = self.pool, len(self.sequences) - len(waiting)
        leaders = [each for each in self._in(*_MAKING) if each.pending > 1]
        transfer_limit = self.transfer_limit()
        for sequence in waiting:
            if active >= self.limits.running:
                break
            if self._follows(sequence, leaders):
                sequence.has_followed = True
                continue
            prefix = sequence.keys[: sequence.cached // BLOCK_TOKENS]
            needed = sequence.missing_blocks - len(prefix)
            # A spare page for each of the others, or this one would soon be preempted again.
            if needed + pool.idle_among(prefix) + active > pool.free:
                break
            fetches = sequence.remote and sequence.cached < len(sequence.tokens) - 1
            if fetches and needed > transfer_limit:
                transfer_limit = transfer_limit if self._transfers_overtake else 0
                continue
            sequence.state = State.RECEIVING if fetches else State.RUNNING
            sequence.blocks = pool.pin(prefix)
            sequence.computed = sequence.cached
            active += 1
            leaders.append(sequence)
            if fetches:
                self._reserve_transfer(sequence, needed)
                self._transfers.append(sequence)
                transfer_limit = self.transfer_limit()
            else:
                sequence.blocks += pool.take(needed)

    def _reserve_transfer(self, sequence: S, needed: int) -> None:
        sequence.blocks += self.pool.take(needed)
        sequence.landing, sequence.fetch_end = sequence.blocks, len(sequence.tokens) - 1

    def _holders(self) -> list[S]:
        return self._in(State.RUNNING, State.RECEIVING)

    def _follows(self, sequence: S, leaders: list[S]) -> bool:
        """Finds the sequence's prefix, and returns whether another is still making it."""
        leader = sequence.leader
        if leader and leader.state in _MAKING and leader.computed < sequence.cached:
            return True
        # The last token is always computed, for its logits.
        keys = sequence.keys[: (len(sequence.tokens) - 1) // BLOCK_TOKENS]
        blocks = held = self.pool.prefixes.blocks_of(keys)
        new, leader = len(sequence.tokens) - held * BLOCK_TOKENS, None
        for other in leaders:
            if other.priority <= sequence.priority:
                shared = blocks_to_await(keys, new, held, other.keys, other.pending)
                if shared > blocks:
                    blocks, leader = shared, other
        sequence.cached, sequence.leader = blocks * BLOCK_TOKENS, leader
        return leader is not None

    def _in(self, *states: State) -> list[S]:
        return [
            each for each in self.sequences.copy() if each.state in states
        ]  # other threads ask too
