"""Describes a decode node's work to routers. It only reads, so any thread may call it."""

from typing import Any

from decode_node.scheduler import Scheduler
from decode_node.sequence import Sequence, State
from decode_node.timings import Timings
from kvrelay.internal.prefix import BLOCK_TOKENS
from kvrelay.internal.queueing import AGEING
from kvrelay.v1.node_pb2 import NODE_ROLE_DECODE, NodeStatus


def describe(scheduler: Scheduler[Any], timings: Timings, now: float) -> NodeStatus:
    sequences: list[Sequence] = scheduler.sequences.copy()
    pool, cost = scheduler.pool, scheduler.cost()
    waiting = [each for each in sequences if each.state is State.WAITING]
    status = NodeStatus(
        role=NODE_ROLE_DECODE,
        running=len(sequences) - len(waiting),
        waiting=len(waiting),
        request_ids=[each.request_id for each in sequences],
        kv_tokens_held=pool.held * BLOCK_TOKENS,
        kv_tokens_cached=pool.cached * BLOCK_TOKENS,
        kv_tokens_total=pool.size * BLOCK_TOKENS,
        cost=cost.message(),
        decode=timings.message(),
    )
    prompts = [each for each in sequences if not each.has_output]
    status.decode.streaming = len(sequences) - len(prompts)
    status.decode.room_requests = scheduler.limits.running - len(sequences)
    wanted = sum(len(each.tokens) - each.cached for each in waiting)
    status.decode.room_tokens = pool.free * BLOCK_TOKENS - wanted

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
