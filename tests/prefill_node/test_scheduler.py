from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from kvrelay.internal.scheduling.cost import Cost
from kvrelay.internal.scheduling.prefix_keys import block_keys
from prefill_node.load import describe, take_snapshot
from prefill_node.scheduling.scheduler import Job, Scheduler
from prefill_node.scheduling.slots import SlotPool
from tests.support.prompts import related_prompts
from tests.support.state_machines import run_machine, short_and_long

COST = Cost(0, 0.01, 0)


def make_scheduler(total=10_000, slots=8, truncate=lambda slot, tokens: None):
    return Scheduler(SlotPool(slots, total, truncate), lambda: COST)


def add(scheduler, tokens, arrival=0, **fields):
    job = Job(tokens=tokens, keys=block_keys(tokens, b""), waiting_since=arrival, **fields)
    scheduler.add(job)
    return job


def status_of(scheduler, now):
    return describe(take_snapshot(scheduler), COST, now)


def complete(scheduler):
    job = scheduler.next_job()
    wanted = job in scheduler.jobs
    scheduler.finish(job)
    if wanted:
        scheduler.remove(job)
    return job


def test_short_prompts_overtake_unless_priority_says_otherwise():
    scheduler = make_scheduler()
    long = add(scheduler, [1] * 1000)
    assert scheduler.next_job() is long
    short, lazy = add(scheduler, [2] * 100, 1), add(scheduler, [3] * 10, 1, priority=1)
    urgent = add(scheduler, [4] * 2000, 2, priority=-1)
    assert [each.seconds for each in status_of(scheduler, 2).queue] == [20, 1, 10, 0.1]
    assert [complete(scheduler) for _ in range(4)] == [urgent, short, long, lazy]


def test_tenants_get_equal_time_from_when_the_second_comes():
    scheduler = make_scheduler()
    for index in range(20):
        add(scheduler, [index] * 100, tenant=b"a")
    scheduler.charge(scheduler.next_job(), 50, now=50)
    add(scheduler, [99] * 1000, 50, tenant=b"b")
    turns = []
    for now in range(51, 57):
        job = scheduler.next_job()
        turns.append(job.tenant)
        scheduler.charge(job, 1, now)
    assert turns == [b"a", b"b"] * 3
    assert {each.tenant for each in status_of(scheduler, 57).queue} == {b"a", b"b"}


def test_endless_short_prompts_do_not_starve_a_long_one():
    scheduler = make_scheduler()
    long = add(scheduler, [1] * 1000)  # ten seconds of work
    for now in range(100):
        add(scheduler, [2 + now] * 100, now)
        if complete(scheduler) is long:
            break
    assert 30 < now <= 40


def test_a_long_prompt_that_has_been_running_is_overtaken_to_its_end():
    scheduler = make_scheduler()
    long = add(scheduler, [1] * 8000)
    scheduler.next_job()
    add(scheduler, [1] * 8010)  # a follower
    long.progress = 76 / 80
    scheduler.charge(long, 76, now=76)
    short = add(scheduler, [2] * 200, 76)
    assert scheduler.next_job() is short


def test_no_later_job_takes_the_room_that_an_earlier_one_waits_for():
    scheduler = make_scheduler(total=100)
    holder = add(scheduler, [1] * 60, priority=2)
    scheduler.next_job()
    large, small = add(scheduler, [2] * 50), add(scheduler, [3] * 5, priority=1)
    assert [complete(scheduler) for _ in range(3)] == [holder, large, small]


def test_a_follower_lends_its_turn_to_a_pass_whose_caller_has_gone():
    scheduler = make_scheduler()
    leader = add(scheduler, [1] * 640 + [2] * 10, priority=5)
    scheduler.next_job()
    scheduler.remove(leader)
    assert scheduler.next_job() is None
    other, follower = add(scheduler, [3] * 2000), add(scheduler, [1] * 640 + [4] * 10)
    scheduler.expire(leader)
    assert [complete(scheduler) for _ in range(3)] == [leader, follower, other]
    assert follower.begin == 640


def test_a_short_prompt_does_not_wait_for_a_long_one_that_starts_alike():
    scheduler = make_scheduler()
    add(scheduler, [1] * 5000)
    scheduler.next_job()
    short = add(scheduler, [1] * 100)
    assert scheduler.next_job() is short


def test_a_hit_extends_an_idle_slot_and_a_fork_copies():
    scheduler = make_scheduler()
    add(scheduler, [1] * 320)
    slot = complete(scheduler).lease.slot
    add(scheduler, [1] * 640)
    assert complete(scheduler).lease.slot is slot
    add(scheduler, [1] * 64 + [2] * 64)
    lease = scheduler.next_job().lease
    assert (lease.source, lease.cached) == (slot, 64)
    assert lease.slot is not slot


def test_the_longest_unused_prefix_is_evicted():
    scheduler = make_scheduler(total=1000)
    for token in (1, 2, 3, 1, 4):
        add(scheduler, [token] * 320)
        complete(scheduler)
    held = [scheduler.slots.match_prefix(block_keys([t] * 320, b"")) for t in (1, 2, 3, 4)]
    assert held == [10, 0, 10, 10]


class Traffic(RuleBasedStateMachine):
    """Plays the runner, with each slot's tokens standing for its KV."""

    TOTAL = 420

    def __init__(self):
        super().__init__()
        self.memory = {index: [] for index in range(4)}
        self.scheduler = make_scheduler(self.TOTAL, len(self.memory), self.truncate)

    def truncate(self, slot, tokens):
        del self.memory[slot][tokens:]

    @rule(tokens=related_prompts(), priority=st.integers(0, 1))
    def arrive(self, tokens, priority):
        add(self.scheduler, tokens, priority=priority)

    @precondition(lambda self: self.scheduler.jobs)
    @rule(data=st.data())
    def leave(self, data):
        self.scheduler.remove(data.draw(st.sampled_from(self.scheduler.jobs)))

    @precondition(lambda self: self.scheduler.paused)
    @rule()
    def expire(self):
        self.scheduler.expire(self.scheduler.paused[0])

    @rule(pieces=st.integers(1, 5))
    def step(self, pieces):
        for _ in range(pieces):
            if job := self.scheduler.next_job():
                self.run_half(job, job.lease)

    def run_half(self, job, lease):
        kv = self.memory[lease.slot.index]
        if lease.source:
            kv[:] = self.memory[lease.source.index][: lease.cached]
            self.scheduler.slots.free_source(lease)
        assert kv[: lease.cached] == job.tokens[: lease.cached]
        job.progress += 0.5
        new = job.tokens[lease.cached :]
        kv[lease.cached : len(job.tokens)] = new if job.progress == 1 else [None] * len(new)
        if job.progress == 1:
            self.scheduler.finish(job)

    @invariant()
    def a_sender_finds_its_own_kv(self):
        for job in self.scheduler.jobs:
            if job.computed:
                assert self.memory[job.lease.slot.index][: len(job.tokens)] == job.tokens

    @invariant()
    def memory_keeps_to_the_budget(self):
        status = status_of(self.scheduler, 0)
        used = status.kv_tokens_held + status.kv_tokens_cached
        assert sum(map(len, self.memory.values())) <= used <= self.TOTAL

    def teardown(self):
        scheduler = self.scheduler
        for _ in range(4 * (len(scheduler.jobs) + len(scheduler.paused))):
            self.step(1)
            for job in scheduler.jobs:
                if job.computed:
                    scheduler.remove(job)
        assert not scheduler.jobs, "some never finish"
        with scheduler.slots.cached_keys.watch() as changes:
            add(scheduler, [9] * self.TOTAL)
            assert scheduler.next_job(), "room was lost"
            assert not changes().added


@short_and_long
def test_no_traffic_loses_room_or_sends_wrong_kv(examples):
    run_machine(Traffic, examples)


def test_a_link_takes_room_out_of_turn_from_a_prompt_that_waits_for_a_chain():
    scheduler = make_scheduler(total=1000)
    last_link = add(scheduler, [1] * 600, upstream_end=300, request_id="a")
    assert scheduler.next_job() is last_link
    last_link.needed_layers = 1
    add(scheduler, [2] * 900, priority=-1)
    link = add(scheduler, [3] * 300, feeds_link=True, request_id="b")
    assert scheduler.next_job() is None
    assert scheduler.break_deadlocks() == [link]
    assert scheduler.next_job() is link


def test_only_a_prompt_that_feeds_no_link_follows_a_pass_that_is_fetching():
    scheduler = make_scheduler()
    last_link = add(scheduler, [1] * 600, upstream_end=300)
    assert scheduler.next_job() is last_link
    assert add(scheduler, [1] * 300).leader is last_link
    assert add(scheduler, [1] * 300, feeds_link=True).leader is None
