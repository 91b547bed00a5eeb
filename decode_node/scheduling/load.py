"""Describes a decode node's work to routers. It only reads, so any thread may call it."""

import itertools
import math
from typing import Any

from decode_node.scheduling.scheduler import Scheduler
from decode_node.scheduling.sequence import Sequence, State
from decode_node.scheduling.timings import Timings
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS
from kvrelay.internal.scheduling.queueing import AGEING
from kvrelay.v1.node_pb2 import NODE_ROLE_DECODE, DecodeLoad, NodeStatus


def describe(scheduler: Scheduler[Any], timings: Timings, now: float) -> NodeStatus:
    sequences: list[Sequence] = scheduler.sequences.copy()
    pool, cost = scheduler.pool, scheduler.cost()
    waiting = sum(each.state is State.WAITING for each in sequences)
    status = NodeStatus(
        role=NODE_ROLE_DECODE,
        running=len(sequences) - waiting,
        waiting=waiting,
        request_ids=[each.request_id for each in sequences],
        kv_tokens_held=pool.held * BLOCK_TOKENS,
        kv_tokens_cached=pool.cached * BLOCK_TOKENS,
        kv_tokens_total=pool.size * BLOCK_TOKENS,
        cost=cost.message(),
        decode=timings.message(now),
    )
    prompts = [each for each in sequences if not each.has_output]
    status.decode.streaming = len(sequences) - len(prompts)
    _add_room(status.decode, scheduler, sequences, now)

    local = [(each.rank(cost), each.seconds_left(cost)) for each in prompts if not each.remote]
    for (priority, order), seconds in sorted(local):
        status.queue.add(priority=priority, rank_seconds=order - AGEING * now, seconds=seconds)
    for each in prompts:
        if each.keys and each.state in (State.RUNNING, State.RECEIVING):
            seconds = each.expected_at - now if each.remote else each.seconds_left(cost)
            status.coming.add(
                keys=each.keys, tokens=each.pending, seconds=seconds, priority=each.priority
            )
    return status


def _add_room(
    load: DecodeLoad, scheduler: Scheduler[Any], sequences: list[Sequence], now: float
) -> None:
    waiting = (each for each in sequences if each.state is State.WAITING)
    for priority, group in itertools.groupby(waiting, lambda each: each.priority):
        sizes = [len(each.tokens) - each.cached for each in group]
        load.waiters.add(priority=priority, requests=len(sizes), tokens=sum(sizes))
    load.room_requests = scheduler.limits.running - len(sequences)
    promised = sum(each.missing_blocks for each in sequences if each.state is State.RECEIVING)
    load.room_tokens = (scheduler.pool.free - promised) * BLOCK_TOKENS
    load.room_tokens -= sum(w.tokens for w in load.waiters)
    if (blocks := scheduler.transfer_limit()) < math.inf:
        ends = [each.expected_at for each in sequences if each.state is State.RECEIVING]
        load.transfer_limit_tokens = max(0, int(blocks)) * BLOCK_TOKENS
        load.transfer_wait_seconds = min(ends, default=now) - now
