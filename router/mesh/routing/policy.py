"""Chooses the nodes for a request. Pure: no clock, no I/O, and nothing remembered.

A route's score is its predicted time to first token, plus the seconds that it costs others.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from router.mesh.routing.candidate import Candidate, Demand, Rules
from router.mesh.routing.estimate import (
    Leg,
    Route,
    decode_leg,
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
    """Returns the route with the lowest score, or None if no decode node can hold the request.

    `turn` counts the router's choices, for the policies that take turns.
    """
    decodes = [node for node in decodes if demand.length <= node.max_model_len]
    decodes = shortlist(pick_by_policy(decodes, rules.policy, turn), demand, now, {})
    decode_legs = [decode_leg(node, demand, now) for node in decodes]

    routes: list[_Scored] = []
    # A decode node that lacks only the last token has nothing to fetch.
    lacking = [leg for leg in decode_legs if leg.cached_tokens < demand.tokens - 1]
    if lacking and rules.disaggregate != "never":
        sources = pick_by_policy(_usable_prefills(prefills, lacking, demand), rules.policy, turn)
        sources = shortlist(sources, demand, now, lacking[0].node.link_token_seconds)
        prefill_legs = [prefill_leg(node, demand, now) for node in sources]
        routes += _remote_routes(demand, prefill_legs, lacking, rules, now)
    if routes and rules.disaggregate == "always":
        decode_legs = [leg for leg in decode_legs if leg.cached_tokens == demand.tokens - 1]
    routes += _local_routes(decode_legs, rules)
    if not routes:
        return None

    if rules.ttft_slo is not None:
        routes = _prefer_timely(routes, seconds_left=demand.arrival + rules.ttft_slo - now)
    return min(routes, key=lambda each: (each.score, each.route.decode.node.num_requests)).route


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
        # The longer it takes, the likelier that more streams begin in the meantime.
        stall_charge = _DELAY_CHARGE * leg.node.num_requests + min(leg.compute_seconds / 4, 1)
        charge = leg.compute_seconds * (_WORK_CHARGE + stall_charge)
        yield _Scored(seconds + charge, Route(leg, None, seconds))


def _remote_routes(
    demand: Demand, prefills: list[Leg], decodes: list[Leg], rules: Rules, now: float
) -> Iterator[_Scored]:
    for prefill in prefills:
        charge = prefill.compute_seconds * (_WORK_CHARGE + _DELAY_CHARGE * prefill.num_overtaken)
        for decode in decodes:
            if (prefill.node.address, decode.node.address) in demand.broken_links:
                continue
            seconds = remote_seconds(decode, prefill, demand.tokens, rules.max_stall_seconds, now)
            crowding = _CROWD_SECONDS * decode.node.num_requests
            yield _Scored(seconds + charge + crowding, Route(decode, prefill, seconds))
