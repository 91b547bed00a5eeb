"""Describes a prefill node's work to routers. It only reads, so any thread may call it."""

from typing import Any

from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS, held_blocks
from kvrelay.internal.scheduling.queueing import AGEING
from kvrelay.v1.node_pb2 import NODE_ROLE_PREFILL, NodeStatus
from prefill_node.scheduler import Job, Scheduler

# Keys are sent for this many of the jobs that run first, which keeps a status small.
_KEYED_JOBS = 32


def describe(scheduler: Scheduler[Any], now: float) -> NodeStatus:
    jobs: list[Job] = scheduler.jobs
    cost, leases = scheduler.cost(), [job.lease for job in jobs if job.lease]
    slots = {slot for lease in leases for slot in (lease.slot, lease.source) if slot}
    held = sum(slot.tokens for slot in slots)
    status = NodeStatus(
        role=NODE_ROLE_PREFILL,
        running=len(leases),
        waiting=len(jobs) - len(leases),
        request_ids=[job.request_id for job in jobs],
        kv_tokens_held=held,
        kv_tokens_cached=max(0, scheduler.slots.used_tokens - held),
        kv_tokens_total=scheduler.slots.total_tokens,
        cost=cost.message(),
    )

    listed: set[Job] = set()
    ahead: set[bytes] = set()  # will be cached by the time that a job begins
    for job in jobs:
        priority, order = job.rank(cost)
        for each in (job.leader, job):
            if each is None or each.computed or each in listed:
                continue
            seconds = each.seconds_left(cost)
            if not each.lease:
                begin = held_blocks(each.keys, ahead) * BLOCK_TOKENS
                seconds = min(seconds, cost.seconds(begin, len(each.tokens)))
            status.queue.add(priority=priority, rank_seconds=order - AGEING * now, seconds=seconds)
            listed.add(each)
            if len(listed) <= _KEYED_JOBS:
                ahead.update(each.keys)

    for job in (*jobs[:_KEYED_JOBS], *scheduler.paused):
        if job.keys and not job.computed and not job.leader:
            status.coming.add(keys=job.keys, tokens=job.tokens_left, seconds=job.seconds_left(cost))
    return status
