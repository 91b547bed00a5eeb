import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from decode_node.scheduling.scheduler import Limits, Scheduler
from decode_node.scheduling.sequence import Sequence, State
from engine.kv.block_pool import BlockPool
from kvrelay.internal.scheduling.cost import Cost
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS as BLOCK
from kvrelay.internal.scheduling.prefix_keys import block_keys
from tests.support.prompts import related_prompts

BLOCKS, MAX_SEQS, MAX_TOKENS = 12, 4, 50


def make_scheduler(blocks=BLOCKS):
    return Scheduler(BlockPool(blocks), Limits(MAX_SEQS, 99, MAX_TOKENS), lambda: Cost(0, 0.01, 0))


def add(scheduler, tokens, arrival=0, salt=b"", **fields):
    keys = [] if salt is None else block_keys(tokens, salt)
    sequence = Sequence(tokens=list(tokens), arrival=arrival, salt=salt, keys=keys, **fields)
    scheduler.add(sequence)
    return sequence


class Traffic(RuleBasedStateMachine):
    """Plays the node and the router. A position's KV is a hash of all that it depends on."""

    def __init__(self):
        super().__init__()
        self.scheduler, self.pages, self.limits = make_scheduler(), {}, {}

    def kv(self, sequence, at):
        return hash((sequence.salt, *sequence.tokens[: at + 1]))

    def write(self, sequence, count):
        others = {b for s in self.scheduler.sequences if s is not sequence for b in s.blocks}
        for at in range(sequence.computed, sequence.computed + count):
            assert sequence.blocks[at // BLOCK] not in others, "a shared page was written"
            self.pages[sequence.blocks[at // BLOCK], at % BLOCK] = self.kv(sequence, at)

    def having(self, state):
        return [s for s in self.scheduler.sequences if s.state is state]

    def send(self, limit, *args, **fields):
        self.limits[add(self.scheduler, *args, **fields)] = limit

    @rule(
        tokens=related_prompts(),
        output=st.sampled_from([1, 5, 40, 100]),
        remote=st.booleans(),
        salt=st.sampled_from([b"", b"", b"", b"other", None]),
        priority=st.integers(0, 1),
    )
    def arrive(self, tokens, output, **fields):
        self.send(len(tokens) + output, tokens, len(self.limits), **fields)

    @precondition(lambda self: self.scheduler.sequences)
    @rule(data=st.data())
    def cancel(self, data):
        sequence = data.draw(st.sampled_from(self.scheduler.sequences))
        self.scheduler.release(sequence)
        self.scheduler.release(sequence)  # the runner and the RPC may both let go

    @rule()
    def end_transfers(self):
        for sequence in self.having(State.LEAVING):
            self.scheduler.received(sequence)  # its commit may have been on the way
            assert sequence.state is State.LEAVING
            self.scheduler.release(sequence)
        for sequence in self.having(State.RECEIVING)[:1]:
            self.write(sequence, sequence.pending - 1)
            self.scheduler.received(sequence)

    @rule(times=st.sampled_from([1, 3, 40]))
    def step(self, times):
        for _ in range(times):
            receiving = self.having(State.RECEIVING)
            holders = self.having(State.RUNNING) + receiving
            batch, preempted, _, _ = self.scheduler.schedule()
            assert all(s.state is not State.DONE for s in receiving), "freed under a transfer"
            spared = [s for s in holders if s not in preempted]
            assert all(s.seniority <= gone.seniority for gone in preempted for s in spared)
            assert sum(count for _, count in batch) <= MAX_TOKENS
            live = {s for s in self.having(State.RUNNING) if s.pending == 1}
            assert live <= {sequence for sequence, _ in batch} or self.having(State.LEAVING)
            for sequence, count in batch:
                self.write(sequence, count)
            for sequence, count in batch:
                self.scheduler.advance(sequence, count)
                if not sequence.pending:
                    sequence.tokens.append(1)
                if len(sequence.tokens) == self.limits[sequence]:
                    self.scheduler.release(sequence)
            for s in preempted:
                same = {"remote": s.remote, "priority": s.priority, "salt": s.salt}
                self.send(self.limits[s], s.tokens, s.arrival, **same)

    @invariant()
    def no_block_is_lost(self):
        sequences = self.scheduler.sequences
        held = {block for sequence in sequences for block in sequence.blocks}
        assert len(held) == BLOCKS - self.scheduler.pool.free
        assert held <= set(range(BLOCKS))
        assert not any(s.blocks for s in sequences if s.state is State.WAITING)
        assert sum(s.state is not State.WAITING for s in sequences) <= MAX_SEQS

    @invariant()
    def each_sequence_finds_its_own_kv(self):
        for s in self.scheduler.sequences:
            for at in range(s.computed):
                assert self.pages[s.blocks[at // BLOCK], at % BLOCK] == self.kv(s, at)

    @invariant()
    def transfers_keep_to_their_share(self):
        sizes = [len(s.blocks) - s.cached // BLOCK for s in self.having(State.RECEIVING)]
        assert sum(sizes) - max(sizes, default=0) <= BLOCKS / 3

    def teardown(self):
        for _ in range(150 * len(self.scheduler.sequences)):
            self.end_transfers()
            self.step(1)
        assert not self.scheduler.sequences, "some never finish"
        pool = self.scheduler.pool
        assert sorted(pool.take(BLOCKS)) == list(range(BLOCKS))
        with pool.prefixes.watch() as changes:
            assert not changes().added


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(max_examples=60, stateful_step_count=40)


@pytest.mark.parametrize("priority", [0, -1])
def test_the_youngest_is_preempted_unless_it_has_priority(priority):
    scheduler = make_scheduler()
    old, young = add(scheduler, [1] * 160, 1), add(scheduler, [2] * 160, 2, priority=priority)
    young.tokens += [0] * 64
    old.tokens += [0]
    assert scheduler.schedule().preempted == [old if priority else young]


def test_a_short_prompt_runs_beside_the_chunks_of_a_long_one():
    scheduler = make_scheduler()
    long, short = add(scheduler, [1] * 200, 1), add(scheduler, [2] * 3, 2)
    assert scheduler.schedule().batch == [(short, 3), (long, MAX_TOKENS - 3)]


@pytest.mark.parametrize(("max_stall", "chunk"), [(0.205, 20), (0.001, 8), (9, MAX_TOKENS - 1)])
def test_prompts_keep_to_the_stall_that_live_streams_allow(max_stall, chunk):
    scheduler = make_scheduler()
    live = add(scheduler, [1], max_stall=max_stall)
    first, _ = add(scheduler, [2] * 100), add(scheduler, [3] * 101)
    assert scheduler.schedule().batch == [(live, 1), (first, chunk)]


def test_a_stream_of_short_prompts_does_not_starve_a_long_one():
    scheduler = make_scheduler()
    long = add(scheduler, [1] * 150)
    for step in range(15):
        add(scheduler, [2 + step] * MAX_TOKENS, arrival=step / 2)
        for sequence, count in scheduler.schedule().batch:
            scheduler.advance(sequence, count)
            if not sequence.pending:
                scheduler.release(sequence)
    assert long.state is State.DONE


def test_a_long_transfer_does_not_shut_out_a_short_one():
    scheduler = make_scheduler()
    prompts = [add(scheduler, [n] * n, i, remote=True) for i, n in enumerate((256, 40))]
    assert scheduler.schedule().transfers == prompts


def test_a_follower_waits_with_nothing_and_goes_on_alone_if_its_leader_leaves():
    scheduler = make_scheduler(blocks=40)
    gone, leader, follower = (add(scheduler, [1] * 320 + [i] * 9, i, remote=True) for i in range(3))
    assert (scheduler.schedule().transfers, follower.blocks) == ([gone], [])
    scheduler.release(gone)
    assert scheduler.schedule().transfers == [leader]
    scheduler.received(leader)
    assert (scheduler.schedule().transfers, follower.cached) == ([follower], 320)
    assert follower.blocks[:10] == leader.blocks[:10]


def test_an_urgent_request_does_not_wait_for_a_lazy_leader():
    scheduler = make_scheduler(blocks=40)
    both = [add(scheduler, [1] * 330, remote=True, priority=priority) for priority in (1, 0)]
    assert scheduler.schedule().transfers == both


@pytest.mark.parametrize("blocks", [[0, 0], [0, 5]])
def test_the_pool_refuses_a_block_that_is_not_held(blocks):
    pool = BlockPool(8)
    pool.take(2)
    with pytest.raises(ValueError, match="not held"):
        pool.give_back(blocks)
    assert pool.free == 6
