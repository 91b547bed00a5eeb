import copy
import itertools

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from decode_node.scheduling.load import StepTimings, describe, take_snapshot
from decode_node.scheduling.scheduler import Scheduler, SchedulerConfig
from decode_node.scheduling.sequence import Sequence, Status
from engine.graph.cache_layout import CacheLayout, Full, Window
from engine.kv.block_pool import BlockPool
from engine.kv.block_table import BlockTable
from kvrelay.internal.scheduling.cost import Cost
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS as BLOCK
from kvrelay.internal.scheduling.prefix_keys import block_keys
from tests.support.prompts import related_prompts
from tests.support.state_machines import run_machine, short_and_long

BLOCKS, MAX_SEQS, MAX_TOKENS = 12, 4, 50
CONFIG = SchedulerConfig(MAX_SEQS, 99, MAX_TOKENS)
COST = Cost(0, 0.01, 0)
FULL = CacheLayout.full(1)
HYBRID = CacheLayout.of([Window(40), Window(40), Full()])
ALL_WINDOWS = CacheLayout.of([Window(33)])


def make_scheduler(blocks=BLOCKS, layout=FULL):
    """`blocks` is the pool's size in pages."""
    return Scheduler(BlockPool(blocks, layout), CONFIG, lambda: COST)


def status_of(scheduler):
    return describe(take_snapshot(scheduler, StepTimings()), COST, now=0)


def pages_of(sequence):
    return [page for blocks in sequence.block_table.blocks for b in blocks for page in b.pages]


def add(scheduler, tokens, arrival=0, salt=b"", **fields):
    keys = [] if salt is None else block_keys(tokens, salt)
    sequence = Sequence(tokens=list(tokens), arrival=arrival, salt=salt, keys=keys, **fields)
    scheduler.add(sequence)
    return sequence


class Traffic(RuleBasedStateMachine):
    """Plays the node and the router. A position's KV is a hash of all that it depends on."""

    layout, size = FULL, BLOCKS

    def __init__(self):
        super().__init__()
        self.scheduler = make_scheduler(self.size, self.layout)
        self.pages, self.limits = {}, {}

    def kv(self, sequence, at, column):
        return hash((column, sequence.salt, *sequence.tokens[: at + 1]))

    def cell(self, table, at, column):
        return table[at // BLOCK * self.layout.num_columns + column], at % BLOCK

    def write(self, sequence, table, memory, positions, spans=None):
        """Fills in every column. A transfer leaves out what lies before its `spans`."""
        written = set()
        for index, group in enumerate(self.layout.groups):
            begin = max(positions.start, spans[index].start * BLOCK if spans else 0)
            for at, column in itertools.product(range(begin, positions.stop), group.columns):
                cell = self.cell(table, at, column)
                memory[cell] = self.kv(sequence, at, column)
                written.add(cell[0])
        return written

    def assert_private(self, sequence, pages):
        others = {p for s in self.scheduler.sequences if s is not sequence for p in pages_of(s)}
        assert pages <= set(pages_of(sequence)) - others, "another's page was written"

    def compute(self, sequence, count):
        positions = range(sequence.num_computed, sequence.num_computed + count)
        written = self.write(sequence, sequence.block_table.pages, self.pages, positions)
        self.assert_private(sequence, written)

    def receive(self, sequence, memory):
        positions, spans, table, pages, _ = sequence.transfer
        written = self.write(sequence, table, memory, positions, spans)
        assert written <= set(pages)
        self.scheduler.commit_transfer(sequence)

    def having(self, state):
        return [s for s in self.scheduler.sequences if s.status is state]

    def send(self, limit, *args, **fields):
        self.limits[add(self.scheduler, *args, **fields)] = limit

    @rule(
        tokens=related_prompts(),
        output=st.sampled_from([1, 5, 40, 100]),
        remote=st.booleans(),
        salt=st.sampled_from([b"", b"", b"", b"other", None]),
        priority=st.integers(0, 1),
        tenant=st.sampled_from([b"", b"", b"other"]),
    )
    def arrive(self, tokens, output, **fields):
        self.send(len(tokens) + output, tokens, len(self.limits), **fields)

    @precondition(lambda self: self.scheduler.sequences)
    @rule(data=st.data())
    def cancel(self, data):
        sequence = data.draw(st.sampled_from(self.scheduler.sequences))
        self.scheduler.free(sequence)
        self.scheduler.free(sequence)  # the runner and the RPC may both let go

    @rule()
    def end_transfers(self):
        for sequence in self.having(Status.PREEMPTED):
            self.scheduler.commit_transfer(sequence)  # its commit may have been on the way
            assert sequence.status is Status.PREEMPTED
            self.scheduler.free(sequence)
        for sequence in self.having(Status.RECEIVING)[:1]:
            self.assert_private(sequence, set(sequence.transfer.pages))
            self.receive(sequence, self.pages)

    @rule(times=st.sampled_from([1, 3, 40]))
    def step(self, times):
        for _ in range(times):
            receiving = self.having(Status.RECEIVING)
            # A staged transfer may hold no page, and then preempting it would free nothing.
            holders = self.having(Status.RUNNING) + [s for s in receiving if pages_of(s)]
            batch, preempted, _, _ = self.scheduler.schedule()
            # One whose upload has just ended has no transfer, and may be preempted like any other.
            incoming = [s for s in receiving if s.transfer]
            assert all(s.status is not Status.FINISHED for s in incoming), "freed under a transfer"
            spared = [s for s in holders if s not in preempted]
            for gone, s in itertools.product(preempted, spared):
                assert s.seniority <= gone.seniority or s.tenant != gone.tenant
            assert sum(count for _, count in batch) <= MAX_TOKENS
            live = {s for s in self.having(Status.RUNNING) if s.tokens_left == 1}
            assert live <= {sequence for sequence, _ in batch} or self.having(Status.PREEMPTED)
            for sequence, count in batch:
                self.compute(sequence, count)
            for sequence, count in batch:
                self.scheduler.advance(sequence, count)
                if not sequence.tokens_left:
                    sequence.tokens.append(1)
                    self.scheduler.begin_output(sequence)
                if len(sequence.tokens) == self.limits[sequence]:
                    self.scheduler.free(sequence)
            for s in preempted:
                same = {"remote": s.remote, "priority": s.priority, "salt": s.salt}
                self.send(self.limits[s], s.tokens, s.arrival, tenant=s.tenant, **same)

    @invariant()
    def no_page_is_lost(self):
        sequences = self.scheduler.sequences
        held = {page for sequence in sequences for page in pages_of(sequence)}
        assert len(held) == self.size - self.scheduler.pool.num_free
        assert held <= set(range(self.size))
        assert not any(pages_of(s) for s in sequences if s.status is Status.WAITING)
        assert sum(s.status is not Status.WAITING for s in sequences) <= MAX_SEQS

    @invariant()
    def no_sequence_holds_more_than_its_windows(self):
        for s in self.scheduler.sequences:
            assert len(pages_of(s)) <= self.layout.most_pages(len(s.tokens), MAX_TOKENS)

    @invariant()
    def each_sequence_finds_its_own_kv(self):
        for s, group in itertools.product(self.scheduler.sequences, self.layout.groups):
            held = set(pages_of(s))
            resumes_at = s.transfer.positions.stop if s.transfer else s.num_computed
            oldest = max(resumes_at + 1 - getattr(group.kind, "size", resumes_at + 1), 0)
            for at, column in itertools.product(range(oldest, s.num_computed), group.columns):
                cell = self.cell(s.block_table.pages, at, column)
                assert cell[0] in held, "a page that it still reads was freed"
                assert self.pages[cell] == self.kv(s, at, column)

    @invariant()
    def transfers_keep_to_their_share(self):
        sizes = [len(s.transfer.pages) for s in self.having(Status.RECEIVING)]
        assert sum(sizes) - max(sizes, default=0) <= self.size / 3

    def teardown(self):
        for _ in range(150 * len(self.scheduler.sequences)):
            self.end_transfers()
            self.step(1)
        assert not self.scheduler.sequences, "some never finish"
        pool = self.scheduler.pool
        assert pool.evict(self.size)
        for keys in pool.cached_keys:
            with keys.watch() as changes:
                assert not changes().added
        table = BlockTable(self.layout)
        rest = [range(0)] * (len(self.layout.groups) - 1)
        pool.allocate(table, [range(self.size), *rest])
        assert sorted(b.pages[0] for b in table.blocks[0]) == list(range(self.size))


class HybridTraffic(Traffic):
    """The pool is smaller than the longest sequence would be without its windows."""

    layout, size = HYBRID, 22


class WindowTraffic(Traffic):
    layout, size = ALL_WINDOWS, 7


@short_and_long
@pytest.mark.parametrize("traffic", [Traffic, HybridTraffic, WindowTraffic])
def test_no_traffic_loses_a_page_or_reads_a_wrong_one(traffic, examples):
    run_machine(traffic, examples)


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


def test_the_step_of_a_first_token_keeps_to_that_requests_stall_too():
    scheduler = make_scheduler()
    long = add(scheduler, [2] * 200)
    chat = add(scheduler, [1] * 5, max_stall=0.205)
    assert scheduler.schedule().batch == [(chat, 5), (long, 15)]


def test_a_stream_of_short_prompts_does_not_starve_a_long_one():
    scheduler = make_scheduler()
    long = add(scheduler, [1] * 150)
    for step in range(15):
        add(scheduler, [2 + step] * MAX_TOKENS, arrival=step / 2)
        for sequence, count in scheduler.schedule().batch:
            scheduler.advance(sequence, count)
            if not sequence.tokens_left:
                scheduler.free(sequence)
    assert long.status is Status.FINISHED


def test_a_long_transfer_does_not_shut_out_a_short_one():
    scheduler = make_scheduler()
    prompts = [add(scheduler, [n] * n, i, remote=True) for i, n in enumerate((256, 40))]
    assert scheduler.schedule().transfers == prompts


def test_a_follower_waits_with_nothing_and_goes_on_alone_if_its_leader_leaves():
    scheduler = make_scheduler(blocks=40)
    gone, leader, follower = (add(scheduler, [1] * 320 + [i] * 9, i, remote=True) for i in range(3))
    assert (scheduler.schedule().transfers, pages_of(follower)) == ([gone], [])
    scheduler.free(gone)
    assert scheduler.schedule().transfers == [leader]
    scheduler.commit_transfer(leader)
    assert (scheduler.schedule().transfers, follower.num_cached) == ([follower], 320)
    assert pages_of(follower)[:10] == pages_of(leader)[:10]


@pytest.mark.parametrize("layout", [FULL, CacheLayout.of([Window(999), Full()])])
def test_a_follower_starts_when_its_leaders_last_token_completes_their_prefix(layout):
    scheduler = make_scheduler(100, layout)
    leader = add(scheduler, [1] * 320, remote=True)
    follower = add(scheduler, [1] * 640, 1)
    scheduler.commit_transfer(leader)
    assert (scheduler.schedule().batch, follower.leader) == ([(leader, 1)], leader)
    scheduler.advance(leader, 1)
    leader.tokens.append(2)
    scheduler.begin_output(leader)
    scheduler.schedule()
    assert (follower.status, follower.num_cached) == (Status.RUNNING, 320)


def test_an_urgent_request_does_not_wait_for_a_lazy_leader():
    scheduler = make_scheduler(blocks=40)
    both = [add(scheduler, [1] * 330, remote=True, priority=priority) for priority in (1, 0)]
    assert scheduler.schedule().transfers == both


def test_the_pool_refuses_a_block_that_is_not_held():
    pool, freed, kept = BlockPool(8, FULL), BlockTable(FULL), BlockTable(FULL)
    pool.allocate(freed, [range(1)])
    pool.allocate(kept, [range(2)])
    stale = copy.copy(freed)
    pool.free(freed)
    with pytest.raises(ValueError, match="not held"):
        pool.free(stale)
    assert pool.num_free == 6


def test_a_snapshot_stays_as_it_was_taken():
    scheduler = make_scheduler()
    sequence = add(scheduler, [1] * 70, request_id="a")
    snapshot = take_snapshot(scheduler, StepTimings())
    before = describe(snapshot, COST, now=0)
    sequence.tokens += [2] * 40
    scheduler.schedule()
    scheduler.advance(sequence, 100)
    add(scheduler, [3])
    assert describe(snapshot, COST, now=0) == before != status_of(scheduler)


def run_to_output(scheduler, sequence):
    """Returns the most pages that the pool held on the way."""
    most = scheduler.pool.num_held
    while sequence.tokens_left:
        if sequence.status is Status.RECEIVING:
            scheduler.commit_transfer(sequence)
        for each, count in scheduler.schedule().batch:
            most = max(most, scheduler.pool.num_held)
            scheduler.advance(each, count)
    return most


@pytest.mark.parametrize(("remote", "window_blocks"), [(False, 4), (True, 3)])
def test_a_long_prompt_holds_only_a_window_of_its_windowed_layers(remote, window_blocks):
    scheduler = make_scheduler(100, HYBRID)
    prompt = add(scheduler, [1] * 640, remote=remote)
    assert run_to_output(scheduler, prompt) == 20 + 2 * window_blocks


def test_a_prefix_is_usable_only_where_its_window_is_cached():
    scheduler = make_scheduler(100, HYBRID)
    run_to_output(scheduler, add(scheduler, [1] * 650, remote=True))
    longer = add(scheduler, [1] * 700)
    parting = add(scheduler, [1] * 320 + [2] * 20)
    assert (longer.num_cached, parting.num_cached) == (640, 0)


def test_a_transfer_builds_on_the_full_layers_of_a_prefix_whose_window_is_gone():
    scheduler = make_scheduler(100, HYBRID)
    first = add(scheduler, [1] * 650, remote=True)
    run_to_output(scheduler, first)
    parting = add(scheduler, [1] * 320 + [2] * 20, remote=True)
    assert parting.transfer.positions == range(256, 339)
    assert pages_of(parting)[:8] == pages_of(first)[:8]


def test_nobody_waits_for_a_transfer_that_will_not_bring_its_window():
    scheduler = make_scheduler(200, HYBRID)
    leader = add(scheduler, [1] * 650, remote=True)
    twin = add(scheduler, [1] * 650, 1, remote=True)
    parting = add(scheduler, [1] * 600 + [2] * 50, 2)
    assert (twin.leader, parting.status) == (leader, Status.RUNNING)
