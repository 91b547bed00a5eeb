"""Predicts a request's time to first token on a route, by the rules that the nodes follow."""

from bisect import bisect_right
from collections import defaultdict
from typing import NamedTuple

from kvrelay.internal.scheduling.fair_share import shared_wait
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS
from kvrelay.internal.scheduling.queueing import find_leader, rank
from router.mesh.routing.candidate import Candidate, Demand

# What a remote prefill adds on the best of links: a connection, a call and a commit.
HANDOVER_SECONDS = 0.01


class Leg(NamedTuple):
    """One node of a route, and what it would take that node to compute the prompt's KV."""

    node: Candidate
    cached_tokens: int  # leading tokens that it has cached or stored, or will have
    awaits_leader: bool  # another request is still computing some of those
    ready_seconds: float  # until it has those tokens, and on a decode node, room for the rest
    wait_seconds: float  # until the prompt's turn to be computed; at least ready_seconds
    compute_seconds: float
    num_overtaken: int  # queued prompts that this one would hold up
    end: int  # the position after the last that it computes
    load_seconds: float = 0.0  # the part of ready_seconds in which it reads its store

    @property
    def seconds(self) -> float:
        return self.wait_seconds + self.compute_seconds


class Route(NamedTuple):
    """The nodes that serve a request, and the time to first token that is predicted on them."""

    decode: Leg
    prefill: Leg | None  # None leaves the prompt to the decode node
    ttft_seconds: float
    upstream: tuple[Leg, ...] = ()  # in a chain, the links before `prefill`

    @property
    def chain(self) -> list[Leg]:
        """The prefill nodes, in the order of their tokens."""
        return [*self.upstream, self.prefill] if self.prefill else []

    @property
    def legs(self) -> list[Leg]:
        return [self.decode, *self.chain]

    @property
    def prefill_name(self) -> str:
        return self.prefill.node.address if self.prefill else "local"


def prefill_leg(
    node: Candidate, demand: Demand, now: float, *, begin: int = 0, end: int | None = None
) -> Leg:
    """Predicts the whole prompt on a prefill node, or a link's positions [begin, end) of it."""
    if end is None:
        end = demand.transfer_end(node)
    leg = _leg(node, demand, now, begin=begin, end=end, room_wait=0.0)
    if leg.num_overtaken:  # only once the running piece has ended
        return leg._replace(wait_seconds=max(leg.wait_seconds, node.prompt_step_seconds / 2))
    return leg


def decode_leg(node: Candidate, demand: Demand, now: float) -> Leg:
    return _leg(node, demand, now, begin=0, end=demand.tokens, room_wait=_room_wait(node, demand))


def local_seconds(decode: Leg, max_stall: float) -> float:
    """Predicts the time to first token if the decode node computes the prompt itself."""
    node = decode.node
    shared = 0.0
    if decode.num_overtaken:  # their running step ends first, and they fill up its own last step
        running = _prompt_step_seconds(node, max_stall) / 2
        shared = running + max(max_stall - decode.compute_seconds, 0)
    if not node.num_streaming:
        new_tokens = decode.end - decode.cached_tokens
        further_steps = (new_tokens - 1) // node.step_tokens if node.step_tokens else 0
        return decode.seconds + further_steps * node.cost.fixed + shared
    # Prompts get `max_stall` of each step, and first the running step must end.
    slowdown = 1 + node.step_seconds / max_stall
    turn = decode.ready_seconds + (decode.wait_seconds - decode.ready_seconds) * slowdown
    return turn + (decode.compute_seconds - node.cost.fixed) * slowdown + node.step_seconds + shared


def remote_seconds(decode: Leg, prefill: Leg, tokens: int, max_stall: float, now: float) -> float:
    """Predicts the time to first token if the prefill node computes the prompt."""
    node = decode.node
    missing = node.windows.kv_tokens(tokens - 1 - decode.cached_tokens)
    transfer = (missing + node.state_tokens) * node.token_seconds_from(prefill.node)
    # Layers leave while later ones are computed, so at best only the last is waited for.
    exposed = max(transfer / node.kv_layers, transfer - prefill.compute_seconds)
    transfer_wait = node.transfer_room_at - now if missing > node.transfer_limit_tokens else 0
    start = max(decode.ready_seconds, transfer_wait, prefill.wait_seconds)
    start += min(decode.load_seconds, prefill.load_seconds)  # one loads after the other
    computed = start + prefill.compute_seconds
    computed += node.cost.linear * (tokens - 1 - node.windows.transfer_end(tokens))
    return computed + exposed + HANDOVER_SECONDS + _last_step_seconds(decode, max_stall)


def _last_step_seconds(decode: Leg, max_stall: float) -> float:
    """Counts the step of the prompt's last token, and half of the step that is running."""
    node = decode.node
    steps_have_prompts = decode.num_overtaken or decode.wait_seconds > decode.ready_seconds
    if steps_have_prompts:
        return _prompt_step_seconds(node, max_stall) / 2 + node.step_seconds + max_stall
    return node.step_seconds * (1.5 if node.num_streaming else 1)


def _prompt_step_seconds(node: Candidate, max_stall: float) -> float:
    """Predicts a decode node's step that has prompts in it. Only a live stream keeps it short."""
    limited = node.step_seconds + max_stall
    return limited if node.num_streaming else node.prompt_step_seconds or limited


def _room_wait(node: Candidate, demand: Demand) -> float:
    """Predicts the wait for room on a decode node. Room comes as the requests ahead end."""
    overtaken = [each for each in node.waiters if each.priority > demand.priority]
    room_tokens = node.room_tokens + sum(each.tokens for each in overtaken)
    room_requests = node.room_requests + sum(each.requests for each in overtaken)
    needed = node.windows.kv_tokens(demand.tokens - node.usable_blocks(demand.keys) * BLOCK_TOKENS)
    share_lacking = max(
        (needed - room_tokens) / max(node.total_tokens, 1),
        (1 - room_requests) / max(node.num_requests + node.room_requests, 1),
    )
    if share_lacking <= 0 or not node.num_requests or _is_owed_room(node, demand):
        return 0.0
    return node.hold_seconds * max(share_lacking, 1 / node.num_requests)  # at least one must end


def _is_owed_room(node: Candidate, demand: Demand) -> bool:
    """Whether another tenant will be preempted for it. It goes by places, and not by pages."""
    own = sum(each.running + each.waiting for each in node.tenants if each.tenant == demand.tenant)
    if any(each.waiting and each.priority < demand.priority for each in node.tenants):
        return False
    return any(each.running >= own + 2 for each in node.tenants if each.priority >= demand.priority)


def _wait_among_tenants(
    node: Candidate, demand: Demand, ahead: int, compute: float, now: float
) -> float:
    """Predicts the wait in a queue that has other tenants' prompts. `ahead` rank before it."""
    urgent = 0.0
    own = 0.0
    others: dict[bytes, float] = defaultdict(float)
    begins_at = now
    for index, (priority, _) in enumerate(node.queue_ranks):
        seconds = max(node.queue_ends_at[index] - begins_at, 0.0)
        begins_at += seconds
        tenant = node.queue_tenants[index] or demand.tenant
        if priority < demand.priority:
            urgent += seconds
        elif priority == demand.priority and tenant != demand.tenant:
            others[tenant] += seconds
        elif index < ahead:
            own += seconds
    return urgent + own + shared_wait(own + compute, others.values())


def _leg(
    node: Candidate, demand: Demand, now: float, *, begin: int, end: int, room_wait: float
) -> Leg:
    """Predicts what it takes the node to have the KV of positions [begin, end)."""
    keys = demand.keys[: end // BLOCK_TOKENS]
    feeds_link = end < demand.transfer_end(node)
    leaders = [
        each
        for each in node.pending_prefixes
        if each.priority is None or each.priority <= demand.priority
        if not (feeds_link and each.fetching)
    ]
    usable, load_seconds = node.stored.plan_load(
        keys, node.usable_blocks(keys), node.cost, needs_snapshot=node.windows.is_state
    )
    blocks, leader = find_leader(keys, end, max(usable, begin // BLOCK_TOKENS), leaders)
    cached = (blocks if leader else usable) * BLOCK_TOKENS
    leader_wait = max(leader.ends_at - now, 0.0) if leader else 0.0
    compute = demand.seconds_on(node, max(cached, begin), end)
    ready = max(leader_wait, room_wait)
    wait = ready
    overtaken = 0
    if node.busy_until > now:
        own_rank = rank(demand.priority, leader_wait + compute, demand.arrival)
        ahead = bisect_right(node.queue_ranks, own_rank)
        overtaken = len(node.queue_ranks) - ahead
        if not {demand.tenant, b""}.issuperset(node.queue_tenants):
            wait = max(ready, _wait_among_tenants(node, demand, ahead, compute, now))
        elif ahead:
            wait = max(ready, node.queue_ends_at[ahead - 1] - now)
    # A load begins when the prompt's turn has come, and takes no turn from others.
    load = 0.0 if leader else load_seconds
    awaits = leader is not None
    return Leg(node, cached, awaits, ready + load, wait + load, compute, overtaken, end, load)


def encode_seconds(node: Candidate, demand: Demand) -> float:
    """Predicts the compute of an Encode call, as if all its inputs were as long as the longest."""
    return node.cost.fixed + demand.tokens * (node.cost.linear + node.cost.squared * demand.length)
