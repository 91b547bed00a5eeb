"""Who holds which state, with no model. A slot's content here is the tokens that it stands for."""

import random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from decode_node.scheduling.scheduler import Scheduler, SchedulerConfig
from decode_node.scheduling.sequence import Sequence, Status
from decode_node.step.scheduled import fit_drafts, reserve_states
from engine.graph.cache_layout import Full, State
from engine.graph.recorder import Ops
from engine.kv.block_pool import BlockPool
from engine.kv.state_pool import StatePool
from kvrelay.internal.scheduling.cost import Cost
from kvrelay.internal.scheduling.prefix_keys import block_keys
from kvrelay.internal.scheduling.snapshots import snapshot_positions
from prefill_node.scheduling import scheduler as prefill
from prefill_node.scheduling.slots import SlotPool

SLOTS = 8


def cost():
    return Cost(0, 1e-3, 0)


def hybrid_layout():
    ops = Ops([State(), Full()], 1, 16)
    ops._state(0, 16)
    return ops.finish(ops.input(16)).cache


def related_prompt(rng):
    """Prompts often begin alike, and part anywhere."""
    shared = rng.choice([0, 70, 520, rng.randrange(700)])
    return [1] * shared + [rng.randrange(2, 4)] * rng.randrange(1, 100)


class Memory(dict):
    def __init__(self):
        super().__init__({0: []})

    def run(self, slots, tokens, first):
        """Does what a recurrent op does, and asserts that it starts from the right state."""
        assert self[slots.source] == tokens[:first]
        assert len(tokens) in slots.targets
        for position, slot in slots.targets.items():
            assert slot
            assert first < position <= len(tokens)
            self[slot] = tokens[:position]

    def check(self, states):
        for key, snapshot in states._snapshots.items():
            assert len(self[snapshot.slot]) % 32 == 0
            assert block_keys(self[snapshot.slot], b"")[-1] == key


@pytest.mark.parametrize("seed", range(10))
def test_a_decode_node_keeps_every_state_right_through_drafts_aborts_and_preemption(seed):
    rng = random.Random(seed)
    pool = BlockPool(60, hybrid_layout(), SLOTS)
    scheduler = Scheduler(pool, SchedulerConfig(16, 100, rng.choice([32, 300])), cost)
    memory = Memory()
    for now in range(300):
        if rng.random() < 0.15:
            tokens = related_prompt(rng)
            fields = {"salt": b"", "keys": block_keys(tokens, b""), "fork_points": [70]}
            scheduler.add(Sequence(tokens=tokens, arrival=now, remote=rng.random() < 0.5, **fields))
        for each in list(scheduler.sequences):
            if rng.random() < 0.02 or each.status is Status.PREEMPTED:
                scheduler.free(each)
            elif each.status is Status.RECEIVING and rng.random() < 0.3:
                memory[each.transfer.state_slot] = each.tokens[: each.transfer.positions.stop]
                scheduler.commit_transfer(each)

        batch = scheduler.schedule().batch
        drafts = {each: [1] * rng.randrange(9) for each, _ in batch if each.tokens_left == 1}
        drafts = fit_drafts(drafts, len(batch), pool.states)
        drafts = {
            each: d[: scheduler.reserve_lookahead(each, len(d))] for each, d in drafts.items()
        }
        step = [SimpleNamespace(stream=s, num_tokens=n, draft=drafts.get(s, [])) for s, n in batch]
        reserve_states(step)
        for sequence, count in batch:
            begin = sequence.num_computed
            tokens = sequence.tokens[: begin + count] + drafts.get(sequence, [])
            memory.run(sequence.state.slots, tokens, begin)
        for sequence, count in batch:
            scheduler.advance(sequence, count)
            for _ in range(rng.randint(0, len(drafts.get(sequence, [])))):
                sequence.tokens.append(1)
                scheduler.advance(sequence, 1)
            if not sequence.tokens_left:
                sequence.tokens.append(rng.randrange(1, 3))
            sequence.state.free_unreached()
        memory.check(pool.states)

    for each in list(scheduler.sequences):
        scheduler.free(each)
    assert pool.states.num_free == SLOTS
    assert pool.states._snapshots


@pytest.mark.parametrize("seed", range(10))
def test_a_prefill_node_keeps_every_state_right_through_loads_links_and_pauses(seed):
    rng = random.Random(seed)
    states = StatePool(SLOTS)
    scheduler = prefill.Scheduler(SlotPool(6, 2500, lambda *_: None, states), cost)
    memory = Memory()
    finished = 0
    for now in range(200):
        if rng.random() < 0.3:
            tokens = related_prompt(rng)
            job = prefill.Job(tokens=tokens, keys=block_keys(tokens, b""), waiting_since=now)
            job.stored_end = rng.choice([0, 32 * rng.randint(0, len(job.keys))])
            job.upstream_end = rng.choice([0, rng.randrange(len(tokens))])
            scheduler.add(job)
        for job in scheduler.jobs:
            if job.computed:
                assert memory[job.lease.states.last_slot] == job.tokens
            if rng.random() < (0.5 if job.computed else 0.03):
                scheduler.remove(job)

        if not (job := scheduler.next_job()):
            continue
        own = job.lease.states
        if job.loading:  # which may fall short
            end = rng.choice([job.stored_end, rng.randrange(job.lease.cached, job.stored_end, 32)])
            memory[own.supplied_slot] = job.tokens[:end]
            scheduler.finish_load(job, end)
        elif job.fetching:
            memory[own.supplied_slot] = job.tokens[: job.upstream_end]
            scheduler.finish_fetch(job)
        elif rng.random() < 0.5:
            if job.begin < len(job.tokens):
                memory.run(own.slots, job.tokens, job.begin)
            scheduler.finish(job)
            finished += 1
        memory.check(states)

    for job in scheduler.jobs:
        scheduler.remove(job)
    for job in scheduler.paused:
        scheduler.expire(job)
    assert states.num_free == SLOTS
    assert finished > 20


@given(st.integers(1, 300_000), st.integers(0, 300_000))
def test_a_fork_is_near_a_snapshot_and_snapshots_are_few(length, distance):
    positions = snapshot_positions(0, length, [])
    fork = max(length - distance, 0)
    recomputed = fork - max((each for each in positions if each <= fork), default=0)
    assert recomputed < (512 if distance <= 3584 else distance / 2)
    assert len(positions) <= 36
