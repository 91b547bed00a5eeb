"""Continuous batching: who holds pages, and which tokens run in the next step. No tensors."""

import bisect
import math
from collections import deque
from collections.abc import Callable
from typing import Generic, NamedTuple

from decode_node.scheduling.landing import DirectLanding, Landing
from decode_node.scheduling.sequence import S, Status
from decode_node.scheduling.states import SLOTS_PER_SEQUENCE, SequenceState
from engine.kv.block_pool import BlockPool, Spans
from engine.kv.block_table import BlockTable
from engine.kv.state_pool import StatePool
from kvrelay.internal.scheduling.cost import Cost
from kvrelay.internal.scheduling.fair_share import ComputeShares, find_victim, in_turns
from kvrelay.internal.scheduling.pictures import pictures_end
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS, block_keys
from kvrelay.internal.scheduling.queueing import Rank, find_leader, rank
from kvrelay.internal.scheduling.snapshots import prompt_end, resumable_blocks, snapshot_positions

# However tight the limit on stalls, a prompt advances by this many tokens in a step.
_LEAST_CHUNK = 8


class SchedulerConfig(NamedTuple):
    max_num_seqs: int
    max_waiting_requests: int
    max_num_batched_tokens: int
    max_step_seconds: float = math.inf  # that prompts may take, even with no live stream


class SchedulerOutput(NamedTuple, Generic[S]):
    batch: list[tuple[S, int]]  # each sequence, and how many of its tokens to run
    preempted: list[S]
    refused: list[S]  # the queue had no room for them, or they lack their pictures' KV
    transfers: list[S]  # have just got their pages, and may now fetch their KV


class Scheduler(Generic[S]):
    def __init__(
        self,
        pool: BlockPool,
        config: SchedulerConfig,
        cost: Callable[[], Cost],
        landing: Landing[S] | None = None,
    ) -> None:
        self.pool = pool
        # So that each can have a token in every step.
        max_num_seqs = min(config.max_num_seqs, config.max_num_batched_tokens)
        if pool.states:  # so that none is ever preempted for a slot
            max_num_seqs = min(max_num_seqs, pool.states.num_slots // SLOTS_PER_SEQUENCE)
        self.config = config._replace(max_num_seqs=max_num_seqs)
        self.cost = cost
        self.landing: Landing[S] = landing or DirectLanding(pool)
        self.sequences: list[S] = []  # by seniority
        self.version = 0  # grows whenever a sequence comes, begins its output, or changes status
        self._has_windows = pool.layout.windows.share > 0
        self._new_transfers: list[S] = []
        self._lacking_pictures: list[S] = []
        self._shares = ComputeShares()
        self._turned_away: S | None = None  # the first for which the last admission had no room
        self._admission_due = False  # a long queue is too costly to go through at every step

    @property
    def waiting(self) -> list[S]:
        return [each for each in self.sequences if each.status is Status.WAITING]

    @property
    def running(self) -> list[S]:
        return [each for each in self.sequences if each.status is Status.RUNNING]

    def add(self, sequence: S) -> None:
        sequence.block_table = BlockTable(self.pool.layout)
        bisect.insort(self.sequences, sequence, key=lambda each: each.seniority)
        self.version += 1
        self._admit()  # at once, so that the status that first lists it is right about it

    def advance(self, sequence: S, count: int) -> None:
        """Notes that the KV of so many more tokens is in the sequence's pages.

        Blocks that are now complete enter the prefix cache, and those that a window has passed are
        freed. A drafted token must not be counted before it is accepted.
        """
        if not sequence.has_output:
            self._admission_due = True  # a follower may wait for any of its prompt's tokens
        sequence.num_computed += count
        table = sequence.block_table
        complete = sequence.num_computed // BLOCK_TOKENS
        if complete > len(sequence.keys) and sequence.salt is not None:
            sequence.keys = block_keys(
                sequence.tokens, sequence.salt, sequence.keys, sequence.pictures
            )
        if sequence.state:
            sequence.state.advance(sequence.num_computed, sequence.keys, foreign=table.foreign)
        if complete > table.num_cached_blocks and sequence.salt is not None:
            self.pool.insert_prefix(table, sequence.keys[:complete])
        if self._has_windows and self.pool.free_passed(table, sequence.num_computed):
            self._admission_due = True

    def begin_output(self, sequence: S) -> None:
        """Notes its first token. From here on it is a live stream, which prompts would hold up."""
        sequence.has_output = True
        self.version += 1

    def commit_transfer(self, sequence: S) -> None:
        """Notes that all of the sequence's transfer has been written."""
        if sequence.status is Status.RECEIVING and self.landing.commit(sequence):
            self._finish_transfer(sequence)

    def free(self, sequence: S) -> None:
        """Ends a sequence, if it has not ended. No step or transfer may still use its pages."""
        if sequence.status is not Status.FINISHED:
            self.landing.free(sequence)
            table = sequence.block_table
            if sequence.state:
                sequence.state.free()
                # Its last snapshot is no longer provisional, so a store can write it.
                self.pool.on_use(table, sequence.keys[: table.num_cached_blocks])
            self.pool.free(table)
            self.sequences.remove(sequence)
            self._set_status(sequence, Status.FINISHED)
            self._admission_due = True

    def schedule(self) -> SchedulerOutput[S]:
        """Grows the running sequences, admits waiting ones, and picks the next step's tokens."""
        preempted = self._grow()
        arrivals = self.landing.poll(self.sequences)
        for sequence in arrivals.complete:
            self._finish_transfer(sequence)
        for sequence in arrivals.in_the_way:
            self._preempt(sequence)
            preempted.append(sequence)
        if self._admission_due:
            self._admit()
        preempted += self._take_fair_share()
        refused = self._lacking_pictures + self._refuse_overflow()
        self._lacking_pictures = []
        transfers = self._new_transfers
        self._new_transfers = []
        return SchedulerOutput(self._batch(), preempted, refused, transfers)

    def reserve_lookahead(self, sequence: S, count: int) -> int:
        """Gives a live stream pages for `count` drafted tokens. Returns how many it has room for.

        A draft is only a guess, so it takes no page that another sequence may be about to need.
        """
        table = sequence.block_table
        length = len(sequence.tokens)
        if table.end < length + count and not self.waiting and not self.landing.awaits_pages():
            layout = self.pool.layout
            chunk = self.config.max_num_batched_tokens
            spans = layout.blocks(sequence.num_computed, length + count, chunk)
            spare = (len(self.sequences) - 1) * layout.num_columns
            if self.pool.count_missing(table, spans) + spare <= self.pool.num_free:
                self.pool.allocate(table, spans)
        return min(count, table.end - length)

    def missing_pages(self, sequence: S) -> int:
        """Counts the pages that an active sequence lacks for its next step."""
        if sequence.block_table.end >= len(sequence.tokens):
            return 0
        return self.pool.count_missing(sequence.block_table, self.next_spans(sequence))

    def next_spans(self, sequence: S) -> Spans:
        """Returns the blocks that an active sequence needs for its next step."""
        if sequence.transfer:
            return sequence.transfer.spans
        return self._spans(sequence, sequence.num_computed)

    def _spans(self, sequence: S, position: int) -> Spans:
        chunk = self.config.max_num_batched_tokens
        return self.pool.layout.blocks(position, len(sequence.tokens), chunk)

    def _batch(self) -> list[tuple[S, int]]:
        """Picks a token for every live stream, and then as much of the prompts as they can bear."""
        ready = [each for each in self.running if not self.missing_pages(each)]
        batch = [(each, 1) for each in ready if each.tokens_left == 1]
        if len(batch) == len(ready):
            return batch

        cost = self.cost()

        def prompt_rank(prompt: S) -> Rank:
            return rank(prompt.priority, cost.seconds(*prompt.uncomputed), prompt.waiting_since)

        token_budget = self.config.max_num_batched_tokens - len(batch)
        stall_budget = min((each.max_stall for each, _ in batch), default=math.inf)
        step_budget = self.config.max_step_seconds
        least = _LEAST_CHUNK  # for the first prompt alone
        prompts = [each for each in ready if each.tokens_left > 1]
        for prompt in self._shares.order(prompts, prompt_rank):
            begin = prompt.num_computed
            count = min(prompt.tokens_left, token_budget)
            if stall_budget < math.inf:
                count = min(count, max(least, cost.tokens_within(max(stall_budget, 0), begin)))
            if step_budget < math.inf:
                count = min(count, max(1, cost.tokens_within(max(step_budget, 0), begin)))
            if not count:
                break
            batch.append((prompt, count))
            seconds = cost.seconds(begin, begin + count) - cost.fixed
            self._shares.charge(prompt, seconds)
            if count == prompt.tokens_left:  # its first token waits for the rest of this step
                stall_budget = min(stall_budget, prompt.max_stall)
            stall_budget -= seconds
            step_budget -= seconds
            token_budget -= count
            least = 0
        return batch

    def _grow(self) -> list[S]:
        """Gives each running sequence pages for its tokens. Returns those preempted for that."""
        if not any(map(self.missing_pages, self.running)):
            return []
        preempted = []
        holders = deque(
            in_turns(
                each
                for each in self.sequences
                if each.status is Status.RUNNING or (each.is_active and each.block_table)
            )
        )
        while holders:
            senior = holders[0]
            missing = self.missing_pages(senior) if senior.status is Status.RUNNING else 0
            if not missing:
                holders.popleft()
            elif missing <= self.pool.num_free:
                self.pool.allocate(senior.block_table, self.next_spans(senior))
                holders.popleft()
            elif any(each.status is Status.PREEMPTED for each in self.sequences):
                holders.popleft()  # it sits out the moment until those pages are free
            else:
                junior = holders.pop()
                self._preempt(junior)
                preempted.append(junior)
        return preempted

    def _preempt(self, sequence: S) -> None:
        if sequence.status is Status.RECEIVING:
            self._set_status(sequence, Status.PREEMPTED)  # it is freed once its transfer has ended
        else:
            self.free(sequence)

    def _refuse_overflow(self) -> list[S]:
        """Ends the waiting sequences for which the queue has no room, and returns them."""
        limit = self.config.max_waiting_requests
        if len(self.sequences) <= limit or len(self.waiting) <= limit:
            return []
        refused = [each for each in self._in_turns(self.waiting)[limit:] if not each.resumed]
        for sequence in refused:
            self.free(sequence)
        return refused

    def _refuse_for_pictures(self, sequence: S) -> None:
        """Ends a waiting sequence that would have to compute a picture's positions here."""
        sequence.lacks_pictures = True
        self.free(sequence)
        self._lacking_pictures.append(sequence)

    def _in_turns(self, waiting: list[S]) -> list[S]:
        return in_turns(waiting, (each for each in self.sequences if each.is_active))

    def _take_fair_share(self) -> list[S]:
        """Preempts for a waiting sequence whose tenant has less than its share. Returns whom."""
        preempted = []
        while self._turned_away:
            waiter = self._turned_away
            self._turned_away = None
            admitted = [each for each in self.sequences if each.status is not Status.WAITING]
            if not all(each.is_active for each in admitted):
                break  # a preempted transfer is about to free its place
            if len(admitted) >= self.config.max_num_seqs:
                victim = find_victim(waiter, admitted, lambda each: 1)
            else:
                victim = find_victim(waiter, admitted, lambda each: len(each.tokens))
            if victim:
                self._preempt(victim)
                preempted.append(victim)
                self._admit()
        return preempted

    def _admit(self) -> None:
        """Starts waiting sequences, in turns. Each gets all that it needs, or holds nothing."""
        self._turned_away = None
        self._admission_due = self.landing.awaits_pages()
        waiting = self.waiting
        if self._admission_due or not waiting:
            return
        pool = self.pool
        num_active = len(self.sequences) - len(waiting)
        leaders = [each for each in self.sequences if each.is_active and each.tokens_left > 1]
        # A prompt's windows give up pages after one step, and take as many before the next.
        owed = sum(self.missing_pages(each) for each in leaders if each.status is Status.RUNNING)
        transfer_limit = self.landing.transfer_limit()
        for sequence in self._in_turns(waiting):
            if num_active >= self.config.max_num_seqs:
                self._turned_away = sequence
                break
            self._plan_prefix(sequence, leaders)
            if sequence.leader:
                sequence.has_followed = True
                continue
            fetched, spans = self._plan_start(sequence)
            if fetched.stop < pictures_end(sequence.pictures):
                self._refuse_for_pictures(sequence)
                continue
            prefix = sequence.keys[: fetched.start // BLOCK_TOKENS]
            new_pages = pool.count_new(spans, len(prefix))
            # A spare block for each of the others, or this one would soon be preempted again.
            spare = num_active * pool.layout.num_columns + owed
            if new_pages + pool.count_idle(spans, prefix) + spare > pool.num_free:
                self._turned_away = sequence
                break
            if fetched and new_pages > transfer_limit:
                if not self.landing.allows_overtaking:
                    transfer_limit = 0
                continue

            pool.pin(sequence.block_table, spans, prefix)
            sequence.num_cached = fetched.start
            sequence.num_computed = fetched.start
            if pool.states:
                self._start_state(sequence, pool.states, fetched)
            if fetched:
                self._start_transfer(sequence, fetched, spans)
                transfer_limit = self.landing.transfer_limit()
            else:
                pool.allocate(sequence.block_table, spans)
                self._set_status(sequence, Status.RUNNING)
            num_active += 1
            leaders.append(sequence)

    def _plan_prefix(self, sequence: S, leaders: list[S]) -> None:
        """Sets a waiting sequence's `num_cached`, and the `leader` that it waits for, if any."""
        leader = sequence.leader
        if leader and leader.is_active and leader.num_computed < sequence.num_cached:
            return
        # The last token is always computed, for its logits.
        keys = sequence.keys[: (len(sequence.tokens) - 1) // BLOCK_TOKENS]
        candidates = (each for each in leaders if each.priority <= sequence.priority)
        cached = self.pool.match_prefix(keys)
        blocks, leader = find_leader(keys, len(sequence.tokens), cached, candidates)
        if leader and leader.state:
            coming = (each for each in leader.state.snapshots if each > leader.num_computed)
            blocks = max(resumable_blocks(blocks, coming), cached)
        sequence.leader = leader if blocks > cached else None
        sequence.num_cached = blocks * BLOCK_TOKENS

    def _plan_start(self, sequence: S) -> tuple[range, Spans]:
        """Returns the positions to fetch after the cached prefix, and the blocks to start with."""
        begin = sequence.num_cached
        end = begin
        if sequence.remote:
            usual = self.pool.layout.windows.transfer_end(len(sequence.tokens), sequence.pictures)
            end = self.landing.transfer_end(sequence, max(sequence.fetch_end or usual, begin))
        # From the start of the block, so that another sequence can resume there too.
        spans = self._spans(sequence, end - end % BLOCK_TOKENS)
        if end > begin and self.pool.layout.windows.size:
            # The transfer brings all that the windows need, or the state at its end. So before
            # that, the cached blocks of the other layers are enough.
            blocks = spans[-1].start if self._has_windows else (end - 1) // BLOCK_TOKENS
            begin = max(begin, self.pool.match_full_layers(sequence.keys[:blocks]) * BLOCK_TOKENS)
        return range(begin, end), spans

    def _start_state(self, sequence: S, states: StatePool, fetched: range) -> None:
        """Starts its recurrent layers from a snapshot, or from what its transfer brings."""
        snapshots = []
        if sequence.keys:
            # Where its cached KV ends, an earlier prompt has parted from it, and so may later ones.
            parting = self.pool.match_full_layers(sequence.keys) * BLOCK_TOKENS
            forks = [parting, *sequence.fork_points]
            snapshots = snapshot_positions(fetched.stop, prompt_end(len(sequence.tokens)), forks)
        if fetched:
            sequence.state = SequenceState(states, (), [fetched.stop, *snapshots])
            sequence.state.reserve(fetched.stop)
            sequence.num_cached = 0  # the KV that it has spares the prefill node no work
        else:
            prefix = sequence.keys[: fetched.start // BLOCK_TOKENS]
            sequence.state = SequenceState(states, prefix, snapshots)
            sequence.block_table.foreign |= sequence.state.foreign

    def _start_transfer(self, sequence: S, positions: range, spans: Spans) -> None:
        sequence.transfer = self.landing.reserve(sequence, positions, spans)
        windows = self.pool.layout.windows
        if windows.is_state:
            sequence.first_resumable_block = positions.stop // BLOCK_TOKENS
        else:
            sequence.first_resumable_block = windows.min_shared_blocks(positions.stop + 1)
        self._set_status(sequence, Status.RECEIVING)
        self._new_transfers.append(sequence)

    def _finish_transfer(self, sequence: S) -> None:
        if sequence.status is Status.RECEIVING:
            assert sequence.transfer
            self.advance(sequence, len(sequence.transfer.positions))
            sequence.transfer = None
            self._set_status(sequence, Status.RUNNING)

    def _set_status(self, sequence: S, status: Status) -> None:
        sequence.status = status
        self.version += 1
