"""Chooses the nodes for a request. Pure: no clock, no I/O, and nothing remembered.

A route's score is its predicted time to first token, plus the seconds that it costs others.
"""

from collections.abc import Iterator, Sequence

from router.mesh.routing.candidate import Candidate, Demand, Rules
from router.mesh.routing.estimate import (
    Leg,
    Route,
    decode_leg,
    local_seconds,
    prefill_leg,
    remote_seconds,
)
from router.mesh.routing.shortlist import by_turns, promising

# Compute that is spent is not there for the next request. This settles near ties in favour of the
# node that has the prefix, or that is faster.
_WORK_CHARGE = 0.25
# For a second taken from a request that is already there. More than 1, since it then stays longer
# in the way of others too.
_DELAY_CHARGE = 2.0
# For each request on the decode node that takes in the KV. Without it, noise in the timing of like
# nodes' steps would send a whole burst to one of them.
_CROWD_SECONDS = 0.001

_Scored = tuple[float, Route]


def choose_route(
    demand: Demand,
    prefills: Sequence[Candidate],
    decodes: Sequence[Candidate],
    rules: Rules,
    now: float,
    turn: int = 0,
) -> Route | None:
    """None if no decode node fits. `turn` counts the choices, for the policies that take turns."""
    decodes = [node for node in decodes if demand.length <= node.max_model_len]
    decodes = promising(by_turns(decodes, rules.policy, turn), demand, now, {})
    legs = [decode_leg(node, demand, now) for node in decodes]
    routes: list[_Scored] = []
    # A decode node that lacks only the last token has nothing to fetch.
    lacking = [leg for leg in legs if leg.cached < demand.tokens - 1]
    if lacking and rules.disaggregate != "never":
        sources = by_turns(_able_to_feed(lacking, prefills, demand), rules.policy, turn)
        sources = promising(sources, demand, now, lacking[0].node.links)
        passes = [prefill_leg(node, demand, now) for node in sources]
        routes += _remote_routes(demand, passes, lacking, rules, now)
    if routes and rules.disaggregate == "always":
        legs = [leg for leg in legs if leg.cached == demand.tokens - 1]
    routes += _local_routes(legs, rules)
    if not routes:
        return None

    if rules.ttft_slo is not None:
        allowed = demand.arrival + rules.ttft_slo - now
        timely = [each for each in routes if each[1].ttft_seconds <= allowed]
        routes = timely or [(route.ttft_seconds, route) for _, route in routes]
    return min(routes, key=lambda each: (each[0], each[1].decode.node.requests))[1]


def _able_to_feed(
    decodes: list[Leg], prefills: Sequence[Candidate], demand: Demand
) -> list[Candidate]:
    nodes = [node for node in prefills if demand.tokens - 1 <= node.max_model_len]
    if broken := demand.broken_links:
        return [n for n in nodes if any((n.address, d.node.address) not in broken for d in decodes)]
    return nodes


def _local_routes(decodes: list[Leg], rules: Rules) -> Iterator[_Scored]:
    for leg in decodes:
        seconds = local_seconds(leg, rules.max_stall_seconds)
        # The longer it takes, the likelier that more streams begin in the meantime.
        stalled = _DELAY_CHARGE * leg.node.requests + min(leg.work / 4, 1)
        yield seconds + leg.work * (_WORK_CHARGE + stalled), Route(leg, None, seconds)


def _remote_routes(
    demand: Demand, prefills: list[Leg], decodes: list[Leg], rules: Rules, now: float
) -> Iterator[_Scored]:
    stall = rules.max_stall_seconds
    for prefill in prefills:
        charge = prefill.work * (_WORK_CHARGE + _DELAY_CHARGE * prefill.overtaken)
        for decode in decodes:
            if (prefill.node.address, decode.node.address) not in demand.broken_links:
                seconds = remote_seconds(decode, prefill, demand.tokens, stall, now)
                crowding = _CROWD_SECONDS * decode.node.requests
                yield seconds + charge + crowding, Route(decode, prefill, seconds)
