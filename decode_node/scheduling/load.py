"""A decode node's work: a snapshot on the compute thread, and from that a status for routers."""

import itertools
import math
from collections import Counter
from typing import Any, NamedTuple

from decode_node.scheduling.scheduler import Scheduler
from decode_node.scheduling.sequence import Sequence, Status
from kvrelay.internal.scheduling.cost import Cost
from kvrelay.internal.scheduling.prefix_keys import Keys
from kvrelay.internal.scheduling.queueing import AGEING, rank
from kvrelay.internal.scheduling.windows import Windows
from kvrelay.v1.node_pb2 import NODE_ROLE_DECODE, DecodeLoad, NodeStatus

_GUESSED_HOLD_SECONDS = 5.0


class StepTimings:
    """Moving averages of what the compute thread has measured."""

    def __init__(self) -> None:
        self.step_seconds = 0.0
        self.hold_seconds = _GUESSED_HOLD_SECONDS

    def note_step(self, seconds: float) -> None:
        """Takes in the time of a step that had no prompt in it."""
        self.step_seconds += (seconds - self.step_seconds) * 0.25

    def note_hold(self, seconds: float) -> None:
        """Takes in the time for which a finished request held its pages."""
        self.hold_seconds += (seconds - self.hold_seconds) * 0.1


class _Prompt(NamedTuple):
    """A sequence that has no output yet."""

    status: Status
    priority: int
    tenant: bytes
    waiting_since: float
    uncomputed: tuple[int, int]
    tokens_left: int
    remote: bool
    expected_at: float
    keys: Keys
    min_shared_blocks: int


class Load(NamedTuple):
    """The scheduler at one moment. It never changes, so any thread may read it.

    It has nothing that goes out of date while the node rests, such as a time from now.
    """

    request_ids: tuple[str, ...]
    prompts: tuple[_Prompt, ...]  # by seniority
    tenants: tuple[tuple[bytes, int], ...]  # the tenant and priority of every sequence
    max_num_seqs: int
    windows: Windows
    # These five are in tokens that have KV in every layer.
    held: int
    cached: int
    total: int
    unpromised: int  # free, and not owed to a transfer
    transfer_limit: int | None
    step_seconds: float
    hold_seconds: float


def take_snapshot(scheduler: Scheduler[Any], timings: StepTimings) -> Load:
    sequences: list[Sequence] = scheduler.sequences
    pool = scheduler.pool
    prompts = [each for each in sequences if not each.has_output]
    receiving = (each for each in prompts if each.status is Status.RECEIVING)
    promised = sum(map(scheduler.missing_pages, receiving))
    limit = scheduler.landing.transfer_limit()
    return Load(
        request_ids=tuple([each.request_id for each in sequences]),
        prompts=tuple(map(_prompt_of, prompts)),
        tenants=tuple([(each.tenant, each.priority) for each in sequences]),
        max_num_seqs=scheduler.config.max_num_seqs,
        windows=pool.layout.windows,
        held=pool.tokens_in(pool.num_held),
        cached=pool.tokens_in(pool.num_cached),
        total=pool.tokens_in(pool.num_pages),
        unpromised=pool.tokens_in(pool.num_free - promised),
        transfer_limit=pool.tokens_in(max(0, int(limit))) if limit < math.inf else None,
        step_seconds=timings.step_seconds,
        hold_seconds=timings.hold_seconds,
    )


def _prompt_of(sequence: Sequence) -> _Prompt:
    return _Prompt(
        sequence.status,
        sequence.priority,
        sequence.tenant,
        sequence.waiting_since,
        sequence.uncomputed,
        sequence.tokens_left,
        sequence.remote,
        sequence.expected_at,
        sequence.keys,
        sequence.min_shared_blocks,
    )


def describe(load: Load, cost: Cost, now: float) -> NodeStatus:
    """Writes the status, but for the links. `cost` is that of now, since lent cores come and go."""
    num_waiting = sum(each.status is Status.WAITING for each in load.prompts)
    status = NodeStatus(
        role=NODE_ROLE_DECODE,
        running=len(load.request_ids) - num_waiting,
        waiting=num_waiting,
        request_ids=load.request_ids,
        kv_tokens_held=load.held,
        kv_tokens_cached=load.cached,
        kv_tokens_total=load.total,
        cost=cost.message(),
        decode=_describe_decode(load, now),
    )
    queue = []
    for each in load.prompts:
        if each.remote:
            seconds = each.expected_at - now
        else:
            seconds = cost.seconds(*each.uncomputed)
            queue.append((rank(each.priority, seconds, each.waiting_since), seconds, each.tenant))
        if each.keys and each.status in (Status.RUNNING, Status.RECEIVING):
            status.coming.add(
                keys=each.keys,
                tokens=each.tokens_left,
                seconds=seconds,
                priority=each.priority,
                min_shared_blocks=each.min_shared_blocks,
            )
    for (priority, order), seconds, tenant in sorted(queue):
        aged = order - AGEING * now
        status.queue.add(priority=priority, rank_seconds=aged, seconds=seconds, tenant=tenant)
    return status


def _describe_decode(load: Load, now: float) -> DecodeLoad:
    message = DecodeLoad(
        streaming=len(load.request_ids) - len(load.prompts),
        step_seconds=load.step_seconds,
        hold_seconds=load.hold_seconds,
        room_requests=load.max_num_seqs - len(load.request_ids),
        window=load.windows.message() if load.windows.size else None,
    )
    waiting = [each for each in load.prompts if each.status is Status.WAITING]
    waiting_by_tenant = Counter((each.tenant, each.priority) for each in waiting)
    for (tenant, priority), count in Counter(load.tenants).items():
        waits = waiting_by_tenant[tenant, priority]
        message.tenants.add(tenant=tenant, priority=priority, running=count - waits, waiting=waits)
    for priority, group in itertools.groupby(waiting, lambda each: each.priority):
        sizes = [load.windows.kv_tokens(len(range(*each.uncomputed))) for each in group]
        message.waiters.add(priority=priority, requests=len(sizes), tokens=sum(sizes))
    message.room_tokens = load.unpromised - sum(each.tokens for each in message.waiters)
    if load.transfer_limit is not None:
        ends = [each.expected_at for each in load.prompts if each.status is Status.RECEIVING]
        message.transfer_limit_tokens = load.transfer_limit
        message.transfer_wait_seconds = min(ends, default=now) - now
    return message
