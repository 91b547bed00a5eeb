"""Predicts a request's time to first token on a route, by the rules that the nodes follow."""

from bisect import bisect_right
from typing import NamedTuple

from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS, held_blocks
from kvrelay.internal.scheduling.queueing import blocks_to_await, rank
from router.mesh.routing.candidate import Candidate, Demand

# What a remote prefill adds on the best of links: a connection, a call and a commit.
HANDOVER_SECONDS = 0.01


class Leg(NamedTuple):
    """What it would take one node to have the KV of a prompt, by computing it."""

    node: Candidate
    cached: int  # leading tokens that it holds, or will
    follows: bool  # it waits for those, since another request is making them
    ready: float  # seconds until it has them, and on a decode node, room for the rest
    wait: float  # seconds until the work's turn, which is no sooner
    work: float  # seconds of compute
    overtaken: int  # prompts that the work would hold up


class Route(NamedTuple):
    decode: Leg
    prefill: Leg | None  # None leaves the prompt to the decode node
    ttft_seconds: float

    @property
    def legs(self) -> list[Leg]:
        return [self.decode, self.prefill] if self.prefill else [self.decode]

    @property
    def prefill_name(self) -> str:
        return self.prefill.node.address if self.prefill else "local"


def prefill_leg(node: Candidate, demand: Demand, now: float) -> Leg:
    # The decode node computes the last token, since it alone samples.
    return _leg(node, demand, demand.tokens - 1, now, 0.0)


def decode_leg(node: Candidate, demand: Demand, now: float) -> Leg:
    return _leg(node, demand, demand.tokens, now, _room_wait(node, demand))


def _room_wait(node: Candidate, demand: Demand) -> float:
    """Room comes as the requests ahead end, and at least one must."""
    passed = [each for each in node.waiters if each.priority > demand.priority]
    room_tokens = node.room_tokens + sum(each.tokens for each in passed)
    room_requests = node.room_requests + sum(each.requests for each in passed)
    needed = demand.tokens - held_blocks(demand.keys, node.held) * BLOCK_TOKENS
    lacking = max(
        (needed - room_tokens) / max(node.total_tokens, 1),
        (1 - room_requests) / max(node.requests + node.room_requests, 1),
    )
    if lacking <= 0 or not node.requests:
        return 0.0
    return node.hold_seconds * max(lacking, 1 / node.requests)


def local_seconds(decode: Leg, max_stall: float) -> float:
    node = decode.node
    if not node.streaming:
        return decode.wait + decode.work
    # The prompt gets `max_stall` of each step, and first the running step must end.
    pace = 1 + node.step_seconds / max_stall
    turn = decode.ready + (decode.wait - decode.ready) * pace
    return turn + (decode.work - node.cost.fixed) * pace + node.step_seconds


def remote_seconds(decode: Leg, prefill: Leg, tokens: int, max_stall: float, now: float) -> float:
    node, missing = decode.node, tokens - 1 - decode.cached
    link = node.links.get(prefill.node.peer_address, node.default_link)
    transfer = missing * link
    # Layers leave while later ones are computed.
    exposed = max(transfer / node.kv_layers, transfer - prefill.work)
    reserved = node.transfer_room_at - now if missing > node.transfer_limit else 0
    computed = max(decode.ready, reserved, prefill.wait) + prefill.work
    return computed + exposed + HANDOVER_SECONDS + _last_step_seconds(decode, max_stall)


def _last_step_seconds(decode: Leg, max_stall: float) -> float:
    """The step of the prompt's last token, and half of the one that is running."""
    node = decode.node
    if decode.overtaken or decode.wait > decode.ready:  # the steps have prompts in them
        return 1.5 * (node.step_seconds + max_stall)
    return node.step_seconds * (1.5 if node.streaming else 1)


def _leg(node: Candidate, demand: Demand, end: int, now: float, room_wait: float) -> Leg:
    keys, awaited = demand.keys, 0.0
    blocks = held = held_blocks(keys, node.held)
    for leader, tokens_left, ends_at, priority in node.coming:
        shared = blocks_to_await(keys, end - held * BLOCK_TOKENS, held, leader, tokens_left)
        if shared > blocks and (priority is None or priority <= demand.priority):
            blocks, awaited = shared, max(ends_at - now, 0.0)
    work = node.cost.seconds(blocks * BLOCK_TOKENS, end)
    wait = ready = max(awaited, room_wait)
    overtaken = 0
    if node.busy_until > now:
        ahead = bisect_right(node.ranks, rank(demand.priority, awaited + work, demand.arrival))
        overtaken = len(node.ranks) - ahead
        if ahead:
            wait = max(ready, node.ends_at[ahead - 1] - now)
    return Leg(node, blocks * BLOCK_TOKENS, blocks > held, ready, wait, work, overtaken)
