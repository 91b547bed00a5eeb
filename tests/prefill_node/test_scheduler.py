import psutil
import torch

from engine.kv.shape import KvShape
from engine.kv.static import StaticKv
from prefill_node.scheduler import Job, Scheduler

SHAPE = KvShape(layers=32, heads=8, dim=128, dtype=torch.bfloat16)  # an 8B model's


def test_the_earliest_due_runs_and_no_later_job_takes_its_room():
    kv = StaticKv(SHAPE, max_positions=100, budget_tokens=100, slots=4)
    scheduler = Scheduler(kv)
    long, short = Job(tokens=[0] * 60, due=5), Job(tokens=[0] * 10, due=1)
    large, late = Job(tokens=[0] * 50, due=6), Job(tokens=[0] * 5, due=7)
    for job in (long, short, large, late):
        scheduler.add(job)
    assert scheduler.next_job() is short
    assert (large.slot, late.slot, kv.held_tokens) == (None, None, 70)

    short.computed = True
    assert scheduler.next_job() is long
    scheduler.remove(long)
    assert scheduler.next_job() is large
    assert len({short.slot, large.slot, late.slot} - {None}) == 3


def test_static_kv_costs_only_the_tokens_in_it():
    def resident():
        return psutil.Process().memory_info().rss

    kv = StaticKv(SHAPE, max_positions=131_072, budget_tokens=1024, slots=64)  # 1 TiB
    before, slot, content = resident(), kv.acquire(512), 512 * SHAPE.token_bytes
    kv.tensor[slot, :, :, :, :512] = 1
    assert 0.9 * content < resident() - before < 1.2 * content
    kv.release(slot)
    assert resident() - before < 0.2 * content
