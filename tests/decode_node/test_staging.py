import pytest
from hypothesis.stateful import invariant, rule

from decode_node.scheduling.scheduler import Scheduler
from decode_node.scheduling.sequence import Status
from decode_node.scheduling.staging import StagedLanding
from engine.kv.block_pool import BlockPool
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS as BLOCK
from tests.decode_node import test_scheduler
from tests.decode_node.test_scheduler import (
    BLOCKS,
    CONFIG,
    COST,
    FULL,
    HYBRID,
    add,
    pages_of,
    status_of,
)
from tests.support.state_machines import run_machine, short_and_long


class PageByPage:
    """An upload that copies one page at each poll."""

    def __init__(self, sources, targets, copy):
        self.pairs, self.copy = list(zip(sources, targets, strict=True)), copy

    def poll(self):
        self.copy(*self.pairs.pop())
        return not self.pairs

    def cancel(self):
        self.pairs = []


def make_scheduler(staging, blocks=BLOCKS, layout=FULL, copy=lambda source, target: None):
    def upload(sources, targets, state):
        scheduler.begun.append(PageByPage(sources, targets, copy))
        return scheduler.begun[-1]

    pool = BlockPool(blocks, layout)
    landing = StagedLanding(pool, BlockPool(staging, layout), upload)
    scheduler = Scheduler(pool, CONFIG, lambda: COST, landing)
    scheduler.begun = []
    return scheduler


class StagedTraffic(test_scheduler.Traffic):
    """Some prompts are larger than the host pages."""

    host_size = 5

    def __init__(self):
        super().__init__()
        self.scheduler = make_scheduler(self.host_size, self.size, self.layout, self.copy)
        self.host, self.committed = {}, set()

    def copy(self, source, target):
        for at in range(BLOCK):
            self.pages[target, at] = self.host.get((source, at))

    def is_uploaded(self, sequence):
        """One that is preempted in mid-upload gives its host pages back when that upload ends."""
        scheduler = self.scheduler
        began = sequence in self.committed and not scheduler.missing_pages(sequence)
        return began and sequence not in scheduler.landing.uploads

    @rule()
    def end_transfers(self):
        for sequence in self.having(Status.PREEMPTED):
            self.scheduler.commit_transfer(sequence)
            self.scheduler.free(sequence)
        for s in [s for s in self.having(Status.RECEIVING) if s not in self.committed][-1:]:
            self.committed.add(s)
            self.receive(s, self.host)

    @invariant()
    def transfers_keep_to_their_share(self):
        receiving = self.having(Status.RECEIVING) + self.having(Status.PREEMPTED)
        staged = [page for s in receiving if not self.is_uploaded(s) for page in s.transfer.pages]
        assert len(staged) == len(set(staged)) == self.scheduler.landing.host_pool.num_held
        for s in set(receiving) - self.committed:
            assert all(block.key for blocks in s.block_table.blocks for block in blocks)
            assert len(s.block_table.blocks[0]) * BLOCK == s.num_cached

    @invariant()
    def no_upload_outlives_its_pages(self):
        going = [upload for upload in self.scheduler.begun if upload.pairs]
        assert going == list(self.scheduler.landing.uploads.values())


class StagedHybridTraffic(StagedTraffic):
    layout, size, host_size = HYBRID, 22, 10


@short_and_long
@pytest.mark.parametrize("traffic", [StagedTraffic, StagedHybridTraffic])
def test_no_traffic_loses_a_page_or_reads_a_wrong_one(traffic, examples):
    run_machine(traffic, examples)


def test_a_transfer_takes_pages_at_its_commit_and_the_batch_runs_beside_its_upload():
    scheduler = make_scheduler(staging=4)
    live, prompt = add(scheduler, [1]), add(scheduler, [2] * 90, remote=True)
    assert scheduler.schedule().transfers == [prompt]
    assert (scheduler.pool.num_held, scheduler.landing.host_pool.num_held) == (1, 3)
    load = status_of(scheduler).decode
    assert (load.room_tokens, load.transfer_limit_tokens) == ((BLOCKS - 4) * BLOCK, BLOCK)
    scheduler.commit_transfer(prompt)
    batches = [scheduler.schedule().batch for _ in range(3)]
    assert batches == [[(live, 1)], [(live, 1)], [(live, 1), (prompt, 1)]]
    assert (scheduler.pool.num_held, scheduler.landing.host_pool.num_held) == (4, 0)


def test_a_commit_waits_for_pages_ahead_of_newcomers_and_preempts_no_stream():
    scheduler = make_scheduler(staging=8)
    prompt, live = add(scheduler, [1] * 200, 1, remote=True), add(scheduler, [2] * 200, 2)
    scheduler.commit_transfer(prompt)
    newcomer = add(scheduler, [3], 3)
    assert not scheduler.schedule().preempted
    assert (pages_of(prompt), newcomer.status) == ([], Status.WAITING)
    scheduler.free(live)
    scheduler.schedule()
    assert (len(pages_of(prompt)), newcomer.status) == (7, Status.RUNNING)


def test_transfers_whose_prefixes_fill_the_pool_do_not_wait_for_each_other():
    scheduler = make_scheduler(staging=12)
    for token in (1, 2):
        scheduler.advance(cached := add(scheduler, [token] * 129), 128)
        scheduler.free(cached)
    old = add(scheduler, [1] * 128 + [0] * 150, 1, remote=True)
    young = add(scheduler, [2] * 128 + [0] * 40, 2, remote=True)
    scheduler.commit_transfer(old)
    scheduler.commit_transfer(young)
    assert scheduler.schedule().preempted == [young]
    scheduler.free(young)
    scheduler.schedule()
    assert list(scheduler.landing.uploads) == [old]


def test_transfers_get_host_pages_in_their_order():
    scheduler = make_scheduler(staging=4)
    first, long, short = (
        add(scheduler, [n] * n, i, remote=True) for i, n in enumerate((40, 99, 9))
    )
    assert scheduler.schedule().transfers == [first]
    scheduler.free(first)
    assert (scheduler.schedule().transfers, short.status) == ([long], Status.WAITING)


def test_what_the_host_pages_cannot_hold_is_computed_here():
    scheduler = make_scheduler(staging=1)
    prompt = add(scheduler, [1] * 70, remote=True)
    scheduler.commit_transfer(prompt)
    assert (prompt.transfer.positions.stop, scheduler.schedule().batch) == (
        BLOCK,
        [(prompt, 70 - BLOCK)],
    )
