"""Cuts one prompt among several prefill nodes, so that all of them end together. Pure.

A link computes a range of tokens, and fetches the KV before it from the link before. So a node that
holds a prefix serves any other as a first link with nothing to compute.
"""

import math
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from kvrelay.internal.scheduling.pictures import outside_pictures
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS
from kvrelay.v1.node_pb2 import PassStatus
from router.mesh.routing.candidate import Candidate, Demand
from router.mesh.routing.estimate import HANDOVER_SECONDS, Leg, prefill_leg

Chain = tuple[Leg, ...]  # in the order of their tokens

_BISECTIONS = 12


def plan_chains(
    demand: Demand, legs: Sequence[Leg], decode: Candidate, most_links: int, now: float
) -> Iterator[Chain]:
    """Yields a chain of each length, for each order of the nodes that may be the best.

    `legs` say what the whole prompt would take each node alone.
    """
    holder = _best_holder(legs)
    soonest = min(legs, key=lambda leg: leg.seconds)
    for head in [holder] if holder is soonest else [holder, soonest]:
        with_no_more = [leg for leg in legs if leg.cached_tokens <= head.cached_tokens]
        others = _partners(demand, head, with_no_more, most_links - 1)
        for count in range(1, len(others) + 1):
            for order in _orders(head, others[:count], decode):
                if chain := _cut(demand, order, 0, now):
                    yield chain


def plan_fetches(
    demand: Demand, legs: Sequence[Leg], decode: Candidate, most_links: int, now: float
) -> Iterator[Chain]:
    """Yields chains whose first link only sends the longest cached prefix."""
    holder = _best_holder(legs)
    held = outside_pictures(demand.pictures, holder.cached_tokens)
    if not 0 < held < holder.end:
        return
    source = prefill_leg(holder.node, demand, now, end=held)
    lacking = [leg for leg in legs if leg.cached_tokens < held]
    others = _partners(demand, source, lacking, most_links - 1)
    for count in range(1, len(others) + 1):
        order = sorted(others[:count], key=lambda leg: _slowest_link_first(leg, decode))
        if rest := _cut(demand, order, source.end, now):
            yield (source, *rest)


def mend_chain(demand: Demand, nodes: Sequence[Candidate], now: float) -> Chain | None:
    """Plans the last attempt's chain again, with other nodes for the ranges that were lost.

    The cuts stay, so that each surviving link takes up its paused pass. A survivor may get a lost
    range too, and is then in the chain twice.
    """
    broken = demand.broken_chain
    if not broken or not nodes:
        return None
    by_address = {node.address: node for node in nodes}
    spans = list(pairwise([0, *broken.ends]))
    links: dict[tuple[int, int], Leg] = {}
    for address, span in zip(broken.addresses, spans, strict=True):
        if address in by_address:
            links[span] = _survivor(by_address[address], demand, broken.call_id, span, now)
    for begin, end in spans:
        if (begin, end) not in links:
            work = _work_by_node(list(links.values()))
            options = [prefill_leg(node, demand, now, begin=begin, end=end) for node in nodes]
            links[begin, end] = min(options, key=lambda leg: work[leg.node.address] + leg.seconds)
    chain = tuple(links[span] for span in spans)
    return chain if _has_room(chain) and _is_connected(demand, chain) else None


def as_one_leg(chain: Chain, decode: Candidate) -> Leg:
    """Returns the last link, with the wait and the compute time of the whole chain.

    A link needs a layer of the link before only at its own attention of that layer. So it cannot
    begin before that link does, but from then on they run side by side.
    """
    work = _work_by_node(chain)
    start = 0.0
    finish = 0.0
    longest_transfer = 0.0
    for leg, following in zip(chain, [*chain[1:], None], strict=True):
        start = max(start, leg.wait_seconds)
        transfer = 0.0
        if following:
            sent = max(leg.end - following.cached_tokens, 0)
            if sent:
                sent += round(leg.node.state_tokens)
            transfer = sent * following.node.token_seconds_from(leg.node)
        finish = max(finish, start + max(work[leg.node.address], transfer))
        longest_transfer = max(longest_transfer, transfer)
    # Links pass on what comes as it comes, so the last layer's transfer counts only once.
    finish += longest_transfer / decode.kv_layers + HANDOVER_SECONDS * (len(chain) - 1)
    return chain[-1]._replace(wait_seconds=start, compute_seconds=finish - start)


def _best_holder(legs: Sequence[Leg]) -> Leg:
    return min(legs, key=lambda leg: (-leg.cached_tokens, leg.seconds))


def _partners(demand: Demand, head: Leg, legs: Sequence[Leg], count: int) -> list[Leg]:
    """Picks up to `count` other nodes that can be in one chain with the head, best first."""

    def seconds(leg: Leg) -> float:
        return leg.seconds + leg.end * leg.node.token_seconds_from(head.node) / 2

    chosen: list[Leg] = []
    for leg in sorted(legs, key=seconds):
        if len(chosen) == count:
            break
        if leg is not head and all(_can_join(demand, leg, each) for each in (head, *chosen)):
            chosen.append(leg)
    return chosen


def _can_join(demand: Demand, one: Leg, other: Leg) -> bool:
    """Whether two nodes reach each other, and gain by computing at once.

    They gain nothing if either alone would borrow the other's cores.
    """
    pair = one.node.address, other.node.address
    pool = one.node.core_pool
    shares_cores = bool(pool) and pool == other.node.core_pool
    if shares_cores and one.compute_seconds and other.compute_seconds:
        return False
    return demand.broken_links.isdisjoint([pair, pair[::-1]])


def _orders(head: Leg, others: list[Leg], decode: Candidate) -> Iterator[list[Leg]]:
    """Yields two orders. A node with a longer cached prefix than the others is first in both.

    A link that begins late delays all after it, so in one the busy nodes come last. A link sends
    all the KV up to its end, so in the other the nodes with slow links come first.
    """
    leads = all(head.cached_tokens > leg.cached_tokens for leg in others)
    first, rest = ([head], others) if leads else ([], [head, *others])
    by_link = sorted(rest, key=lambda leg: _slowest_link_first(leg, decode))
    by_wait = sorted(by_link, key=lambda leg: leg.wait_seconds)
    yield first + by_wait
    if any(one is not other for one, other in zip(by_link, by_wait, strict=True)):
        yield first + by_link


def _slowest_link_first(leg: Leg, decode: Candidate) -> float:
    return -decode.token_seconds_from(leg.node)


def _cut(demand: Demand, order: list[Leg], begin: int, now: float) -> Chain | None:
    """Shares out the tokens from `begin` on, or returns None if a node would add nothing."""
    last = order[-1].end
    too_soon = 0.0
    enough = max(leg.wait_seconds for leg in order) + order[-1].compute_seconds
    for _ in range(_BISECTIONS):
        middle = (too_soon + enough) / 2
        if _reach(demand, order, begin, middle)[-1] >= last:
            enough = middle
        else:
            too_soon = middle
    cuts = [_rounded(demand, end) for end in _reach(demand, order, begin, enough)[:-1]]
    spans = list(pairwise([begin, *cuts, last]))
    if any(first >= end for first, end in spans):
        return None
    return tuple(
        prefill_leg(leg.node, demand, now, begin=first, end=end)
        for leg, (first, end) in zip(order, spans, strict=True)
    )


def _rounded(demand: Demand, end: int) -> int:
    """Rounds a link's end to a block, since only those are cached, unless that cuts a picture."""
    rounded = round(end / BLOCK_TOKENS) * BLOCK_TOKENS
    return rounded if outside_pictures(demand.pictures, rounded) == rounded else end


def _reach(demand: Demand, order: list[Leg], begin: int, seconds: float) -> list[int]:
    """Returns the furthest position that each link can compute, and send on, within that time."""
    ends = []
    start = 0.0
    for leg, following in zip(order, [*order[1:], None], strict=True):
        start = max(start, leg.wait_seconds)
        left = max(seconds - start, 0)
        end = _computable(demand, leg.node, max(begin, leg.cached_tokens), left)
        if following:
            hop = following.node.token_seconds_from(leg.node)
            end = int(min(end, following.cached_tokens + left / hop if hop else math.inf))
        begin = max(begin, outside_pictures(demand.pictures, end))
        ends.append(begin)
    return ends


def _computable(demand: Demand, node: Candidate, first: int, seconds: float) -> int:
    """Returns the position up to which a node can compute in that time, pictures included."""
    cost = node.cost
    limit = sys.maxsize  # the start of the first picture that it has no time for
    for span, in_tower in demand.towers_on(node, first):
        if cost.seconds(first, span.end) + in_tower > seconds:
            limit = span.begin
            break
        seconds -= in_tower
    return min(first + cost.tokens_within(max(seconds - cost.fixed, 0), first), limit)


def _survivor(
    node: Candidate, demand: Demand, call_id: str, span: tuple[int, int], now: float
) -> Leg:
    """Predicts a link's old range, of which its pass may have computed some layers."""
    begin, end = span
    leg = prefill_leg(node, demand, now, begin=begin, end=end)
    for each in node.passes:
        if (each.request_id, each.end) == (call_id, end):
            left = demand.seconds_on(node, each.begin, end) * (1 - each.share)
            # It does not wait for that pass, as another request would. It is that pass.
            is_queued = leg.awaits_leader or each.state == PassStatus.STATE_COMPUTING
            wait = 0.0 if is_queued else leg.wait_seconds
            return leg._replace(
                cached_tokens=each.cached_tokens, wait_seconds=wait, compute_seconds=left
            )
    return leg


def _work_by_node(links: Sequence[Leg]) -> dict[str, float]:
    work: dict[str, float] = defaultdict(float)
    for leg in links:
        work[leg.node.address] += leg.compute_seconds
    return work


def _has_room(chain: Chain) -> bool:
    """Whether each node can hold a slot for every link that it has."""
    held: Counter[str] = Counter()
    for leg in chain:
        held[leg.node.address] += leg.end
    return all(held[leg.node.address] <= leg.node.total_tokens for leg in chain)


def _is_connected(demand: Demand, chain: Chain) -> bool:
    return demand.broken_links.isdisjoint(pairwise(leg.node.address for leg in chain))
