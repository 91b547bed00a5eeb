from hypothesis import given
from hypothesis import strategies as st

from kvrelay.internal.scheduling.cost import Cost
from prefill_node.encode.scheduler import Job, Scheduler

TOKENS = 500
INPUTS = 8


def scheduler_with(*jobs):
    scheduler = Scheduler(TOKENS, INPUTS, lambda: Cost(0, 1e-3, 0))
    for each in jobs:
        scheduler.add(each)
    return scheduler


def job(lengths, since=0.0, total=None, **fields):
    return Job(lengths=lengths, request_tokens=total or sum(lengths), waiting_since=since, **fields)


def test_a_batch_is_packed_across_calls():
    first = job([200, 200, 200])
    second = job([60, 30, 600])
    scheduler = scheduler_with(first, second)
    assert scheduler.next_batch().parts == {first: range(2), second: range(2)}


def test_a_query_interrupts_an_ingest_however_old_and_is_not_packed_with_it():
    ingest = [job([100] * 20, since=-1000, total=10_000) for _ in range(3)]
    scheduler = scheduler_with(*ingest)
    bulk = scheduler.next_batch()
    scheduler.charge(bulk, 5, now=0)
    query = job([10])
    scheduler.add(query)
    batch = scheduler.next_batch()
    assert batch.parts == {query: range(1)}
    assert scheduler.finish(batch) == [query]
    assert scheduler.next_batch() is bulk


def test_a_flood_of_queries_leaves_an_ingest_half_of_the_time():
    ingest = job([100] * 1000)
    scheduler = scheduler_with(ingest, *(job([100]) for _ in range(200)))
    for now in range(40):
        batch = scheduler.next_batch()
        scheduler.charge(batch, 1, now)
        scheduler.finish(batch)
    assert ingest.finished == 20 * 5


def test_within_a_share_only_a_long_input_is_interrupted():
    for length, interrupted in [(TOKENS, False), (TOKENS + 1, True)]:
        scheduler = scheduler_with(job([length], total=9000))
        begun = scheduler.next_batch()
        scheduler.add(job([300]))
        assert (scheduler.next_batch() is not begun) == interrupted


def test_a_long_input_that_holds_up_an_urgent_one_runs_before_other_work():
    scheduler = scheduler_with(job([TOKENS + 1], priority=1))
    in_the_way = scheduler.next_batch()
    urgent = job([TOKENS + 1], priority=-1)
    scheduler.add(urgent)
    scheduler.add(job([100] * 1000))
    assert scheduler.next_batch() is in_the_way
    scheduler.finish(in_the_way)
    assert scheduler.next_batch().parts == {urgent: range(1)}


def test_a_query_gets_its_share_while_one_long_input_waits_for_another():
    scheduler = scheduler_with(job([TOKENS + 1], key_digest=b"a"))
    in_the_way = scheduler.next_batch()
    scheduler.add(job([TOKENS + 1], key_digest=b"b"))
    query = job([10])
    scheduler.add(query)
    turns = []
    for now in range(30):
        turns.append(scheduler.next_batch())
        scheduler.charge(turns[-1], 1, now)
    assert turns.count(in_the_way) == 20
    assert sum(query in batch.parts for batch in turns) == 10


def test_priority_comes_before_a_query():
    urgent = job([400], priority=-1)
    assert scheduler_with(job([5]), urgent).next_batch().parts == {urgent: range(1)}


def test_a_batch_is_dropped_when_its_last_caller_goes():
    jobs = [job([10]), job([20])]
    scheduler = scheduler_with(*jobs)
    batch = scheduler.next_batch()
    scheduler.remove(jobs[0])
    assert scheduler.next_batch() is batch
    scheduler.remove(jobs[1])
    assert scheduler.next_batch() is None
    assert not scheduler.batches


lengths = st.lists(st.sampled_from([1, 40, 300, 700]), min_size=1, max_size=12)
arrivals = st.tuples(lengths, st.integers(-1, 1), st.binary(max_size=1))


@given(st.lists(arrivals | st.sampled_from(["piece", "finish", "cancel"]), max_size=40))
def test_every_input_runs_once_and_batches_stay_bounded(events):
    scheduler = scheduler_with()
    ran = {}
    completed = []
    for now, event in enumerate([*events, *["finish"] * 12 * len(events)]):
        if isinstance(event, tuple):
            new = job(event[0], now, priority=event[1], key_digest=event[2])
            ran[new] = []
            scheduler.add(new)
        elif not scheduler.jobs:
            assert scheduler.next_batch() is None
        elif event == "cancel":
            del ran[scheduler.jobs[0]]
            scheduler.remove(scheduler.jobs[0])
        else:
            batch = scheduler.next_batch()
            inputs = sum(map(len, batch.parts.values()))
            assert inputs <= INPUTS and (batch.tokens <= TOKENS or inputs == 1)
            assert len(scheduler.batches) <= 9
            assert sum(each.tokens > TOKENS for each in scheduler.batches) <= 1
            scheduler.charge(batch, 0.1, now)
            if event == "finish":
                for each, indices in batch.parts.items():
                    ran.get(each, []).extend(indices)
                completed += scheduler.finish(batch)
    assert sorted(map(id, completed)) == sorted(map(id, ran))
    for each, indices in ran.items():  # its batches may end in any order
        assert sorted(indices) == list(range(len(each.lengths)))
