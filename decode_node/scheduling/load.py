"""A decode node's work: a snapshot on the compute thread, and from that a status for routers."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from decode_node.scheduling.scheduler import Scheduler
from decode_node.scheduling.sequence import Sequence, Status
from kvrelay.internal.scheduling.cost import Cost
from kvrelay.internal.scheduling.prefix_keys import Keys
from kvrelay.internal.scheduling.queueing import AGEING, rank
from kvrelay.internal.scheduling.windows import Windows
from kvrelay.v1.node_pb2 import NODE_ROLE_DECODE, DecodeLoad, NodeStatus, PassStatus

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

    request_id: str
    status: Status
    num_cached: int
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
    step_tokens: int
    max_stall: float  # the tightest limit of a live stream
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
        step_tokens=scheduler.config.max_num_batched_tokens,
        max_stall=min((each.max_stall for each in sequences if each.has_output), default=math.inf),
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
        sequence.request_id,
        sequence.status,
        sequence.num_cached,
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
            queue.append((rank(each.priority, seconds, each.waiting_since), seconds, each))
        if each.keys and each.status in (Status.RUNNING, Status.RECEIVING):
            status.coming.add(
                keys=each.keys,
                tokens=each.tokens_left,
                seconds=seconds,
                priority=each.priority,
                min_shared_blocks=each.min_shared_blocks,
            )
    queue.sort(key=lambda entry: entry[0])
    for (priority, order), seconds, each in queue:
        aged = order - AGEING * now
        status.queue.add(priority=priority, rank_seconds=aged, seconds=seconds, tenant=each.tenant)
    running = [each for _, _, each in queue if each.status is Status.RUNNING]
    status.passes.extend(_describe_passes(load, running, cost))
    if running:
        begin, end = running[0].uncomputed
        status.prompt_step_seconds = cost.seconds(begin, min(end, begin + load.step_tokens))
    return status


def _describe_passes(load: Load, running: list[_Prompt], cost: Cost) -> Iterator[PassStatus]:
    """Describes the prompts that the node computes itself, given in the order of running."""
    has_streams = len(load.request_ids) > len(load.prompts)
    step_seconds = load.step_seconds if has_streams else cost.fixed
    remaining = 0.0
    for each in running:
        begin, end = each.uncomputed
        work = max(cost.seconds(begin, end) - cost.fixed, 0)
        steps = max((end - begin) / load.step_tokens, work / load.max_stall)
        remaining += work + steps * step_seconds
        yield PassStatus(
            request_id=each.request_id,
            state=PassStatus.STATE_COMPUTING,
            begin=each.num_cached,
            end=end,
            cached_tokens=each.num_cached,
            share=(begin - each.num_cached) / max(end - each.num_cached, 1),
            remaining_seconds=remaining,
        )


def _describe_decode(load: Load, now: float) -> DecodeLoad:
    message = DecodeLoad(
        streaming=len(load.request_ids) - len(load.prompts),
        step_seconds=load.step_seconds,
        step_tokens=load.step_tokens,
        relays_pictures=True,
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
