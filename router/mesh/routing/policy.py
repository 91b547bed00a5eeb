"""Chooses the nodes for a request. Pure: no clock, no I/O, and nothing remembered.

A route's score is its predicted time to first token, plus the seconds that it costs others.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvrelay.internal.scheduling.pictures import pictures_end
from router.mesh.routing.candidate import Candidate, Demand, Rules
from router.mesh.routing.chain import Chain, as_one_leg, mend_chain, plan_chains, plan_fetches
from router.mesh.routing.estimate import (
    Leg,
    Route,
    decode_leg,
    encode_seconds,
    local_seconds,
    prefill_leg,
    remote_seconds,
)
from router.mesh.routing.shortlist import pick_by_policy, shortlist

# Compute that is spent is not there for the next request. This settles near ties in favour of the
# node that has the prefix, or that is faster.
_WORK_CHARGE = 0.25
# For a second taken from a request that is already there. More than 1, since it then stays longer
# in the way of others too.
_DELAY_CHARGE = 2.0
# For each request on the decode node that takes in the KV. Without it, noise in the timing of like
# nodes' steps would send a whole burst to one of them.
_CROWD_SECONDS = 0.001
# For each link of a chain but one, which must save at least this. It takes a slot, evicts cached
# prefixes, and is one more node that can fail.
_LINK_SECONDS = 0.25


class _Scored(NamedTuple):
    score: float
    route: Route


def choose_route(
    demand: Demand,
    prefills: Sequence[Candidate],
    decodes: Sequence[Candidate],
    rules: Rules,
    now: float,
    turn: int = 0,
) -> Route | None:
    """Returns the route with the lowest score, or None if no nodes can serve the request.

    `turn` counts the router's choices, for the policies that take turns.
    """
    decodes = [node for node in decodes if demand.length <= node.max_model_len]
    decodes = shortlist(pick_by_policy(decodes, rules.policy, turn), demand, now, {})
    decode_legs = [decode_leg(node, demand, now) for node in decodes]

    routes: list[_Scored] = []
    # A decode node that lacks only what it must compute itself has nothing to fetch.
    lacks = _lacks_pictures if rules.disaggregate == "never" else _lacks_kv
    if lacking := [leg for leg in decode_legs if lacks(leg, demand)]:
        usable = _usable_prefills(prefills, lacking, demand)
        sources = pick_by_policy(usable, rules.policy, turn)
        sources = shortlist(sources, demand, now, lacking[0].node.link_token_seconds)
        prefill_legs = [prefill_leg(node, demand, now) for node in sources]
        routes += _remote_routes(demand, prefill_legs, lacking, rules, now)
        if routes and rules.policy == "ttft" and rules.max_chain > 1:
            routes += _chain_routes(demand, usable, routes, rules, now)
    if routes and rules.disaggregate == "always":
        decode_legs = [leg for leg in decode_legs if not _lacks_kv(leg, demand)]
    routes += _local_routes([leg for leg in decode_legs if not _lacks_pictures(leg, demand)], rules)
    if not routes:
        return None

    if rules.ttft_slo is not None:
        routes = _prefer_timely(routes, seconds_left=demand.arrival + rules.ttft_slo - now)
    return min(routes, key=lambda each: (each.score, each.route.decode.node.num_requests)).route


def choose_encoder(
    demand: Demand, prefills: Sequence[Candidate], rules: Rules, now: float, turn: int = 0
) -> Candidate | None:
    """Returns the node that would end its queue and this Encode call first, if any can take it."""

    def score(node: Candidate) -> tuple[float, int]:
        return max(node.busy_until, now) + encode_seconds(node, demand), node.num_requests

    fitting = [node for node in prefills if demand.length <= node.max_model_len]
    return min(pick_by_policy(fitting, rules.policy, turn), key=score, default=None)


def _lacks_kv(decode: Leg, demand: Demand) -> bool:
    return demand.needs_prefill or decode.cached_tokens < demand.transfer_end(decode.node)


def _lacks_pictures(decode: Leg, demand: Demand) -> bool:
    """Whether a decode node would have to compute a picture's positions, which it cannot."""
    return demand.needs_prefill or decode.cached_tokens < pictures_end(demand.pictures)


def _prefer_timely(routes: list[_Scored], seconds_left: float) -> list[_Scored]:
    """Keeps the routes that meet the SLO. If none does, all are scored by their time alone."""
    timely = [each for each in routes if each.route.ttft_seconds <= seconds_left]
    return timely or [_Scored(route.ttft_seconds, route) for _, route in routes]


def _usable_prefills(
    prefills: Sequence[Candidate], decodes: list[Leg], demand: Demand
) -> list[Candidate]:
    """Keeps the prefill nodes that hold the prompt, and have a link to one of the decode nodes."""
    fitting = [node for node in prefills if demand.tokens - 1 <= node.max_model_len]
    if not demand.broken_links:
        return fitting
    return [
        node
        for node in fitting
        if any((node.address, leg.node.address) not in demand.broken_links for leg in decodes)
    ]


def _local_routes(decodes: list[Leg], rules: Rules) -> Iterator[_Scored]:
    for leg in decodes:
        seconds = local_seconds(leg, rules.max_stall_seconds)
        charge = leg.compute_seconds * (_WORK_CHARGE + _DELAY_CHARGE * leg.node.num_requests)
        # For the streams that may begin in the meantime. So on an idle mesh, a long prompt stays
        # here only if a prefill node would take about twice as long.
        charge += max(leg.compute_seconds - rules.max_stall_seconds, 0)
        yield _Scored(seconds + charge, Route(leg, None, seconds))


def _remote_routes(
    demand: Demand, prefills: list[Leg], decodes: list[Leg], rules: Rules, now: float
) -> Iterator[_Scored]:
    for prefill in prefills:
        charge = _compute_charge(prefill)
        for decode in decodes:
            if (prefill.node.address, decode.node.address) in demand.broken_links:
                continue
            seconds = remote_seconds(decode, prefill, demand.tokens, rules.max_stall_seconds, now)
            crowding = _CROWD_SECONDS * decode.node.num_requests
            yield _Scored(seconds + charge + crowding, Route(decode, prefill, seconds))


def _compute_charge(prefill: Leg) -> float:
    return prefill.compute_seconds * (_WORK_CHARGE + _DELAY_CHARGE * prefill.num_overtaken)


def _chain_routes(
    demand: Demand, prefills: list[Candidate], singles: list[_Scored], rules: Rules, now: float
) -> list[_Scored]:
    """Scores the chains that may beat the best route over one prefill node, to its decode node."""
    best = min(singles, key=lambda each: each.score).route
    decode = best.decode
    if not decode.node.chains or (best.ttft_seconds < _LINK_SECONDS and not demand.broken_chain):
        return []
    nodes = [
        node
        for node in prefills
        if node.chains
        and node.address not in demand.barred_nodes
        and (node.address, decode.node.address) not in demand.broken_links
    ]
    backlogs = [max(node.busy_until - now, 0) for node in prefills]

    def score(chain: Chain, link_seconds: float = _LINK_SECONDS) -> _Scored:
        whole = as_one_leg(chain, decode.node)
        seconds = remote_seconds(decode, whole, demand.tokens, rules.max_stall_seconds, now)
        charge = _CROWD_SECONDS * decode.node.num_requests + link_seconds * (len(chain) - 1)
        charge += _chain_charge(chain, _busy_share(backlogs, seconds))
        return _Scored(seconds + charge, Route(decode, chain[-1], seconds, chain[:-1]))

    routes = []
    if mended := mend_chain(demand, nodes, now):
        routes.append(score(mended, link_seconds=0))  # its links have their slots already
    if len(nodes) < 2:
        return routes
    # The n-th link saves a share of about 1 / (n * n) of the time.
    most_links = min(rules.max_chain, 2 + int(math.sqrt(best.ttft_seconds / _LINK_SECONDS)))
    is_busy = _DELAY_CHARGE * _busy_share(backlogs, best.ttft_seconds) >= 1
    nodes = list(shortlist(nodes, demand, now, decode.node.link_token_seconds, most_links))
    legs = [prefill_leg(node, demand, now) for node in nodes]
    routes += map(score, plan_fetches(demand, legs, decode.node, 2 if is_busy else most_links, now))
    if not is_busy:
        routes += map(score, plan_chains(demand, legs, decode.node, most_links, now))
    return routes


def _busy_share(backlogs: list[float], seconds: float) -> float:
    """Returns the share of the prefill nodes' time that is taken, over the next `seconds`."""
    return sum(min(backlog / seconds, 1) for backlog in backlogs) / len(backlogs)


def _chain_charge(chain: Chain, busy_share: float) -> float:
    """Counts the seconds that a chain costs other requests.

    The busier the mesh, the likelier that they will want its further nodes. With half of the mesh
    busy, that cancels all that it gains.
    """
    computes = [leg.compute_seconds for leg in chain]
    further = sum(computes) - max(computes)
    # Relaying KV takes a core about as long as a link takes that has not been timed.
    relaying = sum(leg.end * leg.node.default_link_token_seconds for leg in chain[:-1])
    return sum(map(_compute_charge, chain)) + _DELAY_CHARGE * busy_share * (further + relaying)
