"""A prefill node's work: a snapshot on the compute thread, and from that a status for routers."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from kvrelay.internal.scheduling.cost import Cost
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS, Keys, held_blocks
from kvrelay.internal.scheduling.queueing import AGEING, Rank
from kvrelay.v1.node_pb2 import NODE_ROLE_PREFILL, NodeStatus, PassStatus
from prefill_node.scheduling.scheduler import Job, Scheduler

# Keys are sent for this many of the jobs that run first, which keeps a status small.
_KEYED_JOBS = 32


class _Prefix(NamedTuple):
    """One that a pass is computing."""

    keys: Keys
    tokens_left: int
    seconds_left: float
    fetching: bool


class Load(NamedTuple):
    """The scheduler at one moment. It never changes, so any thread may read it."""

    request_ids: tuple[str, ...]
    num_running: int
    held_tokens: int
    cached_tokens: int
    total_tokens: int
    queue: tuple[tuple[Rank, float, bytes], ...]  # each pass's rank, seconds and tenant
    prefixes: tuple[_Prefix, ...]
    passes: tuple[PassStatus, ...]


def take_snapshot(scheduler: Scheduler[Any]) -> Load:
    jobs: list[Job] = scheduler.jobs
    cost = scheduler.cost()
    leases = [job.lease for job in jobs if job.lease]
    slots = {slot for lease in leases for slot in (lease.slot, lease.source) if slot}
    can_lead = [*jobs[:_KEYED_JOBS], *(job for job in scheduler.paused if not job.fetching)]
    held = sum(slot.tokens for slot in slots)
    return Load(
        request_ids=tuple(job.request_id for job in jobs),
        num_running=len(leases),
        held_tokens=held,
        cached_tokens=scheduler.slots.used_tokens - held,
        total_tokens=scheduler.slots.total_tokens,
        queue=_queue(jobs, cost),
        prefixes=tuple(
            _Prefix(job.keys, job.tokens_left, job.seconds_left(cost), job.needs_upstream)
            for job in can_lead
            if job.keys and not job.computed and not job.leader
        ),
        passes=tuple(_passes(jobs, scheduler.paused, cost)),
    )


def _passes(jobs: list[Job], paused: list[Job], cost: Cost) -> Iterator[PassStatus]:
    """Describes the passes that have begun. Each has to wait for the work before it."""
    ahead = 0.0
    for job in jobs:
        if job.computed:
            continue
        ahead += job.seconds_left_at_pace(cost)
        if job.lease:
            yield _describe_pass(job, PassStatus.STATE_COMPUTING, ahead)
    for job in paused:
        yield _describe_pass(job, PassStatus.STATE_PAUSED, job.seconds_left_at_pace(cost))


def _describe_pass(job: Job, state: PassStatus.State.ValueType, seconds: float) -> PassStatus:
    assert job.lease
    return PassStatus(
        request_id=job.request_id,
        state=state,
        begin=job.begin,
        end=len(job.tokens),
        cached_tokens=job.lease.cached,
        share=job.progress,
        remaining_seconds=seconds,
    )


def _queue(jobs: list[Job], cost: Cost) -> tuple[tuple[Rank, float, bytes], ...]:
    """Lists the passes that are left. A leader runs at the rank of its best follower."""
    queue: dict[Job, tuple[Rank, float, bytes]] = {}
    ahead: set[bytes] = set()  # will be cached by the time that a job begins
    for job in jobs:
        rank = job.rank(cost)
        for each in (job.leader, job):
            if each is None or each.computed or each in queue:
                continue
            seconds = each.seconds_left(cost)
            if not each.lease:
                begin = held_blocks(each.keys, ahead) * BLOCK_TOKENS
                seconds = min(seconds, each.seconds_from(begin, cost))
            queue[each] = (rank, seconds, job.tenant)
            if len(queue) <= _KEYED_JOBS:
                ahead.update(each.keys)
    return tuple(queue.values())


def describe(load: Load, cost: Cost, now: float) -> NodeStatus:
    """Writes the status. `cost` is that of now, since an idle node's cores change too."""
    status = NodeStatus(
        role=NODE_ROLE_PREFILL,
        running=load.num_running,
        waiting=len(load.request_ids) - load.num_running,
        request_ids=load.request_ids,
        kv_tokens_held=load.held_tokens,
        kv_tokens_cached=load.cached_tokens,
        kv_tokens_total=load.total_tokens,
        cost=cost.message(),
        passes=load.passes,
    )
    for (priority, order), seconds, tenant in load.queue:
        aged = order - AGEING * now
        status.queue.add(priority=priority, rank_seconds=aged, seconds=seconds, tenant=tenant)
    for prefix in load.prefixes:
        status.coming.add(
            keys=prefix.keys,
            tokens=prefix.tokens_left,
            seconds=prefix.seconds_left,
            fetching=prefix.fetching,
        )
    return status
