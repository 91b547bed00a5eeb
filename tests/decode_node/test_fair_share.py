"""Tenants share a decode node's places, pages and prompt time."""

from collections import Counter

from decode_node.scheduling.sequence import Status
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS as BLOCK
from tests.decode_node.test_scheduler import MAX_SEQS, add, make_scheduler, status_of


def send(scheduler, tenant, count, tokens=2, **fields):
    """Each is younger than those before it."""
    return [
        add(scheduler, [1] * tokens, scheduler.version, salt=None, tenant=tenant, **fields)
        for _ in range(count)
    ]


def running(scheduler):
    return Counter(each.tenant for each in scheduler.running)


def test_one_tenant_has_every_place_until_another_wants_its_half():
    scheduler = make_scheduler(100)
    greedy = send(scheduler, b"a", 20)
    assert not scheduler.schedule().preempted
    assert running(scheduler) == {b"a": MAX_SEQS}
    send(scheduler, b"b", 20)
    assert scheduler.schedule().preempted == [greedy[3], greedy[2]]
    send(scheduler, b"a", 2)  # they come back
    assert not scheduler.schedule().preempted
    assert running(scheduler) == {b"a": 2, b"b": 2}
    tenants = status_of(scheduler).decode.tenants
    assert [(each.running, each.waiting) for each in tenants] == [(2, 18), (2, 18)]
    scheduler.free(scheduler.running[-1])
    scheduler.schedule()
    assert running(scheduler) == {b"a": 2, b"b": 2}


def test_priority_takes_no_more_than_a_share_and_a_worse_one_takes_nothing():
    scheduler = make_scheduler(100)
    send(scheduler, b"a", MAX_SEQS)
    send(scheduler, b"lazy", 1, priority=1)
    assert not scheduler.schedule().preempted
    send(scheduler, b"urgent", MAX_SEQS, priority=-1)
    scheduler.schedule()
    assert running(scheduler) == {b"a": 2, b"urgent": 2}


def test_a_tenant_that_holds_all_the_pages_gives_some_up():
    scheduler = make_scheduler(12)
    _, younger = send(scheduler, b"a", 2, tokens=5 * BLOCK, remote=False)
    for each in scheduler.running:
        scheduler.advance(each, 4 * BLOCK)
    assert not scheduler.schedule().preempted
    (other,) = send(scheduler, b"b", 1, tokens=BLOCK + 1)
    assert scheduler.schedule().preempted == [younger]
    assert other.status is Status.RUNNING


def test_a_full_queue_turns_away_the_tenant_that_filled_it():
    scheduler = make_scheduler(100)
    for tenant in (b"a", b"b", b"c", b"d"):
        send(scheduler, tenant, 1)
    greedy = send(scheduler, b"a", scheduler.config.max_waiting_requests)
    send(scheduler, b"e", 1)
    assert scheduler.schedule().refused == [greedy[-1]]


def test_tenants_get_equal_prompt_time_however_many_prompts_they_have():
    scheduler = make_scheduler(100)
    send(scheduler, b"a", 3, tokens=300)
    send(scheduler, b"b", 1, tokens=600)
    computed = Counter()
    for _ in range(10):
        for sequence, count in scheduler.schedule().batch:
            scheduler.advance(sequence, count)
            computed[sequence.tenant] += count
    assert computed == {b"a": 250, b"b": 250}
