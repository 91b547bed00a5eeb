"""Chooses the nodes for a request. Pure: no clock, no I/O, and nothing remembered.

A route's score is its predicted time to first token, plus the seconds that it costs others.
"""

from collections.abc import Iterator, Sequence

from router.mesh.candidate import Candidate, Demand, Rules
from router.mesh.estimate import (
    Leg,
    Route,
    decode_leg,
    last_step_seconds,
    local_seconds,
    prefill_leg,
    remote_seconds,
)
from router.settings import Policy

# Compute that is spent is not there for the next request. This settles near ties in favour of the
# node that has the prefix, or that is faster.
_WORK_CHARGE = 0.25
# For a second taken from a request that is already there. More than 1, since it then stays longer
# in the way of others too.
_DELAY_CHARGE = 2.0
# The nodes of each kind that are tried in pairs. More than a request can have broken links.
_SHORTLIST = 6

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
    decodes = [
        node
        for node in decodes
        if demand.length <= node.max_model_len and demand.weights in (None, node.weights)
    ]
    legs = [decode_leg(node, demand, now) for node in _narrow(decodes, rules.policy, turn)]
    if not legs:
        return None
    # A decode node that lacks only the last token has nothing to fetch.
    local = [leg for leg in legs if leg.cached == demand.tokens - 1]
    lacking = [leg for leg in legs if leg.cached < demand.tokens - 1]
    routes: list[_Scored] = []
    if rules.disaggregate != "never":
        for weights in dict.fromkeys(leg.node.weights for leg in lacking):
            takers = [leg for leg in lacking if leg.node.weights == weights]
            routes += _remote_routes(demand, prefills, takers, rules, now, turn)
    routes += _local_routes(local if routes and rules.disaggregate == "always" else legs, rules)

    if rules.ttft_slo is not None:
        allowed = demand.arrival + rules.ttft_slo - now
        timely = [each for each in routes if each[1].ttft_seconds <= allowed]
        routes = timely or [(route.ttft_seconds, route) for _, route in routes]
    return min(routes, key=lambda each: (each[0], each[1].decode.node.requests))[1]


def _narrow(nodes: Sequence[Candidate], policy: Policy, turn: int) -> Sequence[Candidate]:
    if policy == "ttft" or not nodes:
        return nodes
    if policy == "least-requests":
        fewest = min(node.requests for node in nodes)
        nodes = [node for node in nodes if node.requests == fewest]
    return [nodes[turn % len(nodes)]]


def _local_routes(decodes: list[Leg], rules: Rules) -> Iterator[_Scored]:
    for leg in decodes:
        seconds = local_seconds(leg, rules.max_stall_seconds)
        # The longer it takes, the likelier that more streams begin in the meantime.
        stalled = _DELAY_CHARGE * leg.node.requests + min(leg.work / 4, 1)
        yield seconds + leg.work * (_WORK_CHARGE + stalled), Route(leg, None, seconds)


def _remote_routes(
    demand: Demand,
    prefills: Sequence[Candidate],
    decodes: list[Leg],
    rules: Rules,
    now: float,
    turn: int,
) -> Iterator[_Scored]:
    """The likeliest pairs, for decode nodes of the same weights."""
    tokens, stall, weights = demand.tokens, rules.max_stall_seconds, decodes[0].node.weights

    def decode_seconds(leg: Leg) -> tuple[float, int]:
        transfer = (tokens - leg.cached) * leg.node.default_link
        return leg.ready + transfer + last_step_seconds(leg, stall), leg.node.requests

    decodes = sorted(decodes, key=decode_seconds)[:_SHORTLIST]
    fitting = [n for n in prefills if tokens - 1 <= n.max_model_len and n.weights == weights]
    if broken := demand.broken_links:
        fitting = [
            n for n in fitting if any((n.address, d.node.address) not in broken for d in decodes)
        ]
    legs = [prefill_leg(node, demand, now) for node in _narrow(fitting, rules.policy, turn)]
    legs.sort(key=lambda leg: (leg.wait + leg.work + _charge(leg), leg.node.requests))
    for prefill in legs[:_SHORTLIST]:
        for decode in decodes:
            if (prefill.node.address, decode.node.address) not in broken:
                seconds = remote_seconds(decode, prefill, tokens, stall)
                yield seconds + _charge(prefill), Route(decode, prefill, seconds)


def _charge(prefill: Leg) -> float:
    return prefill.work * (_WORK_CHARGE + _DELAY_CHARGE * prefill.overtaken)
