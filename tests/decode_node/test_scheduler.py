import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from decode_node.scheduler import Scheduler, Sequence, State
from engine.kv.block_pool import BlockPool

BLOCK, BLOCKS, MAX_SEQS, MAX_TOKENS = 4, 12, 4, 7


def make_scheduler():
    return Scheduler(BlockPool(BLOCKS), BLOCK, MAX_SEQS, MAX_TOKENS)


class Traffic(RuleBasedStateMachine):
    """Plays the node and the router, and marks each page with what was last written to it."""

    def __init__(self):
        super().__init__()
        self.scheduler, self.pages, self.limits = make_scheduler(), {}, {}

    def write(self, sequence, positions):
        for at in positions:
            self.pages[sequence.blocks[at // BLOCK], at % BLOCK] = (sequence, at)

    def having(self, state):
        return [s for s in self.scheduler.sequences if s.state is state]

    def receiving(self):
        return self.having(State.RECEIVING)

    def send(self, length, limit, arrival, remote):
        sequence = Sequence(tokens=[0] * length, arrival=arrival, remote=remote)
        self.limits[sequence] = limit
        self.scheduler.add(sequence)

    @rule(length=st.integers(1, 25), output=st.integers(1, 23), remote=st.booleans())
    def arrive(self, length, output, remote):
        self.send(length, length + output, len(self.limits), remote)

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
        for sequence in self.receiving()[:1]:
            self.write(sequence, range(len(sequence.tokens) - 1))
            self.scheduler.received(sequence)

    @rule(times=st.integers(1, 12))
    def step(self, times):
        for _ in range(times):
            receiving = self.receiving()
            holders = self.having(State.RUNNING) + receiving
            batch, preempted, transfers = self.scheduler.schedule()
            assert set(self.receiving()) == {*receiving, *transfers} - {*preempted}
            assert all(s.blocks for s in receiving), "freed under a transfer"
            assert all(
                s.arrival <= gone.arrival
                for gone in preempted
                for s in holders
                if s not in preempted
            )
            assert sum(count for _, count in batch) <= MAX_TOKENS
            live = {
                s for s in self.scheduler.sequences if s.state is State.RUNNING and s.pending == 1
            }
            assert live <= {sequence for sequence, _ in batch} or self.having(State.LEAVING)
            for s in preempted:
                self.send(len(s.tokens), self.limits[s], s.arrival, s.remote)
            for sequence, count in batch:
                self.write(sequence, range(sequence.computed, sequence.computed + count))
                sequence.computed += count
                if not sequence.pending:
                    sequence.tokens.append(0)
                if len(sequence.tokens) == self.limits[sequence]:
                    self.scheduler.release(sequence)

    @invariant()
    def no_block_is_lost_or_shared(self):
        sequences = self.scheduler.sequences
        held = [block for sequence in sequences for block in sequence.blocks]
        assert len(held) == len(set(held)) == BLOCKS - self.scheduler.pool.free
        assert set(held) <= set(range(BLOCKS))
        assert not any(s.blocks for s in sequences if s.state is State.WAITING)
        assert sum(s.state is not State.WAITING for s in sequences) <= MAX_SEQS

    @invariant()
    def each_sequence_finds_its_own_kv(self):
        for s in self.scheduler.sequences:
            for at in range(s.computed):
                assert self.pages[s.blocks[at // BLOCK], at % BLOCK] == (s, at)

    @invariant()
    def transfers_keep_to_their_share(self):
        sizes = [len(sequence.blocks) for sequence in self.receiving()]
        assert sum(sizes) - max(sizes, default=0) <= BLOCKS / 3

    def teardown(self):
        for _ in range(60 * len(self.scheduler.sequences)):
            self.end_transfers()
            self.step(1)
        assert not self.scheduler.sequences, "some never finish"
        assert self.scheduler.pool.free == BLOCKS


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(max_examples=60, stateful_step_count=40)


def test_the_youngest_is_preempted():
    scheduler = make_scheduler()
    young, old = Sequence(tokens=[0] * 20, arrival=2), Sequence(tokens=[0] * 20, arrival=1)
    scheduler.add(young)
    scheduler.add(old)
    scheduler.schedule()
    young.tokens += [0] * 8
    old.tokens += [0]
    assert scheduler.schedule().preempted == [young]


def test_a_short_prompt_runs_beside_the_chunks_of_a_long_one():
    scheduler = make_scheduler()
    long, short = Sequence(tokens=[0] * 30, arrival=1), Sequence(tokens=[0] * 3, arrival=2)
    scheduler.add(long)
    scheduler.add(short)
    assert scheduler.schedule().batch == [(short, 3), (long, MAX_TOKENS - 3)]


def test_a_stream_of_short_prompts_does_not_starve_a_long_one():
    scheduler, long = make_scheduler(), Sequence(tokens=[0] * 20, arrival=0)
    scheduler.add(long)
    for arrival in range(1, 8):
        scheduler.add(Sequence(tokens=[0] * MAX_TOKENS, arrival=arrival))
        for sequence, count in scheduler.schedule().batch:
            sequence.computed += count
            if not sequence.pending:
                scheduler.release(sequence)
    assert long.state is State.DONE


def test_a_long_transfer_does_not_shut_out_a_short_one():
    scheduler = make_scheduler()
    prompts = [Sequence(tokens=[0] * n, arrival=i, remote=True) for i, n in enumerate((32, 5))]
    for prompt in prompts:
        scheduler.add(prompt)
    assert scheduler.schedule().transfers == prompts


@pytest.mark.parametrize("blocks", [[0, 0], [0, 5]])
def test_the_pool_refuses_a_block_that_is_not_held(blocks):
    pool = BlockPool(8)
    pool.take(2)
    with pytest.raises(ValueError, match="not held"):
        pool.give_back(blocks)
    assert pool.free == 6
