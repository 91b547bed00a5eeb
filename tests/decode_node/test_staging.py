from hypothesis import settings
from hypothesis.stateful import invariant, rule

from decode_node.scheduling.load import describe
from decode_node.scheduling.scheduler import Limits
from decode_node.scheduling.sequence import State
from decode_node.scheduling.staging import StagingScheduler
from decode_node.scheduling.timings import Timings
from engine.kv.block_pool import BlockPool
from kvrelay.internal.scheduling.cost import Cost
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS as BLOCK
from tests.decode_node import test_scheduler
from tests.decode_node.test_scheduler import BLOCKS, MAX_SEQS, MAX_TOKENS, add


class PageByPage:
    """An upload that copies one page at each poll."""

    def __init__(self, sources, targets, copy):
        self.pairs, self.copy = list(zip(sources, targets, strict=True)), copy

    def poll(self):
        self.copy(*self.pairs.pop())
        return not self.pairs

    def cancel(self):
        self.pairs = []


def make_scheduler(staging, blocks=BLOCKS, copy=lambda source, target: None):
    def upload(sources, targets):
        scheduler.begun.append(PageByPage(sources, targets, copy))
        return scheduler.begun[-1]

    limits, cost = Limits(MAX_SEQS, 99, MAX_TOKENS), Cost(0, 0.01, 0)
    scheduler = StagingScheduler(
        BlockPool(blocks), limits, lambda: cost, BlockPool(staging), upload
    )
    scheduler.begun = []
    return scheduler


class StagedTraffic(test_scheduler.Traffic):
    """Some prompts are larger than the host pages."""

    def __init__(self):
        super().__init__()
        self.scheduler, self.host, self.committed = make_scheduler(5, copy=self.copy), {}, set()

    def copy(self, source, target):
        for at in range(BLOCK):
            self.pages[target, at] = self.host.get((source, at))

    @rule()
    def end_transfers(self):
        for sequence in self.having(State.LEAVING):
            self.scheduler.received(sequence)
            self.scheduler.release(sequence)
        for s in [s for s in self.having(State.RECEIVING) if s not in self.committed][-1:]:
            for at in range(s.computed, s.fetch_end):
                self.host[s.landing[at // BLOCK], at % BLOCK] = self.kv(s, at)
            self.committed.add(s)
            self.scheduler.received(s)

    @invariant()
    def transfers_keep_to_their_share(self):
        receiving = self.having(State.RECEIVING) + self.having(State.LEAVING)
        staged = [page for s in receiving for page in s.landing[s.cached // BLOCK :]]
        assert len(staged) == len(set(staged)) == self.scheduler.staging.held
        for s in set(receiving) - self.committed:
            assert len(s.blocks) * BLOCK == s.cached

    @invariant()
    def no_upload_outlives_its_pages(self):
        going = [upload for upload in self.scheduler.begun if upload.pairs]
        assert going == list(self.scheduler.uploads.values())


TestStagedTraffic = StagedTraffic.TestCase
TestStagedTraffic.settings = settings(max_examples=60, stateful_step_count=40)


def test_a_transfer_takes_pages_at_its_commit_and_the_batch_runs_beside_its_upload():
    scheduler = make_scheduler(staging=4)
    live, prompt = add(scheduler, [1]), add(scheduler, [2] * 90, remote=True)
    assert scheduler.schedule().transfers == [prompt]
    assert (scheduler.pool.held, scheduler.staging.held) == (1, 3)
    load = describe(scheduler, Timings(1, 1), 0).decode
    assert (load.room_tokens, load.transfer_limit_tokens) == ((BLOCKS - 4) * BLOCK, BLOCK)
    scheduler.received(prompt)
    batches = [scheduler.schedule().batch for _ in range(3)]
    assert batches == [[(live, 1)], [(live, 1)], [(live, 1), (prompt, 1)]]
    assert (scheduler.pool.held, scheduler.staging.held) == (4, 0)


def test_a_commit_waits_for_pages_ahead_of_newcomers_and_preempts_no_stream():
    scheduler = make_scheduler(staging=8)
    prompt, live = add(scheduler, [1] * 200, 1, remote=True), add(scheduler, [2] * 200, 2)
    scheduler.received(prompt)
    newcomer = add(scheduler, [3], 3)
    assert not scheduler.schedule().preempted
    assert (prompt.blocks, newcomer.state) == ([], State.WAITING)
    scheduler.release(live)
    scheduler.schedule()
    assert (len(prompt.blocks), newcomer.state) == (7, State.RUNNING)


def test_transfers_whose_prefixes_fill_the_pool_do_not_wait_for_each_other():
    scheduler = make_scheduler(staging=12)
    for token in (1, 2):
        scheduler.advance(cached := add(scheduler, [token] * 129), 128)
        scheduler.release(cached)
    old = add(scheduler, [1] * 128 + [0] * 150, 1, remote=True)
    young = add(scheduler, [2] * 128 + [0] * 40, 2, remote=True)
    scheduler.received(old)
    scheduler.received(young)
    assert scheduler.schedule().preempted == [young]
    scheduler.release(young)
    scheduler.schedule()
    assert list(scheduler.uploads) == [old]


def test_transfers_get_host_pages_in_their_order():
    scheduler = make_scheduler(staging=4)
    first, long, short = (
        add(scheduler, [n] * n, i, remote=True) for i, n in enumerate((40, 99, 9))
    )
    assert scheduler.schedule().transfers == [first]
    scheduler.release(first)
    assert (scheduler.schedule().transfers, short.state) == ([long], State.WAITING)


def test_what_the_host_pages_cannot_hold_is_computed_here():
    scheduler = make_scheduler(staging=1)
    prompt = add(scheduler, [1] * 70, remote=True)
    scheduler.received(prompt)
    assert (prompt.fetch_end, scheduler.schedule().batch) == (BLOCK, [(prompt, 70 - BLOCK)])
