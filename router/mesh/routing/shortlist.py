"""Narrows the nodes of one kind to those that are worth a full prediction."""

import itertools
from collections.abc import Mapping, Sequence

from kvrelay.internal.scheduling.prefix_keys import held_blocks
from router.mesh.routing.candidate import Candidate, Demand
from router.settings import Policy

_NUM_QUIETEST = 8  # more than a request can have broken links
_NUM_HOLDERS = 2  # for each longer stretch of the prefix


def pick_by_policy(nodes: Sequence[Candidate], policy: Policy, turn: int) -> Sequence[Candidate]:
    """Returns the one node that `round-robin` or `least-requests` picks. `ttft` keeps them all."""
    if policy == "ttft" or not nodes:
        return nodes
    if policy == "least-requests":
        fewest = min(node.num_requests for node in nodes)
        nodes = [node for node in nodes if node.num_requests == fewest]
    return [nodes[turn % len(nodes)]]


def shortlist(
    nodes: Sequence[Candidate],
    demand: Demand,
    now: float,
    links: Mapping[str, float],
    least: int = 0,
) -> Sequence[Candidate]:
    """Keeps the quietest nodes, then the quietest of those with more of the prefix, and so on.

    `links` has the seconds to fetch a token's KV from each. This costs a tenth of a prediction.
    A chain needs at `least` as many of the quietest as it may have links.
    """
    count = max(_NUM_QUIETEST, least)
    if len(nodes) <= count:
        return nodes

    def load(node: Candidate) -> tuple[bool, float]:
        backlog = node.busy_until - now if node.busy_until > now else 0
        token_seconds = node.crowded_token_seconds + links.get(node.peer_address, 0)
        lacks_room = node.room_tokens < demand.tokens
        return lacks_room, backlog + demand.tokens * token_seconds

    picked: list[Candidate] = []
    rest = sorted(nodes, key=load)
    while rest:
        picked += rest[:count]
        blocks = max(_held_blocks(node, demand) for node in rest[:count])
        if blocks == len(demand.keys):
            break
        key = demand.keys[blocks]  # the first block that none of them has
        rest = [
            node
            for node in rest[count:]
            if key in node.cached_keys
            or key in node.pending_keys
            or node.stored.match_prefix(demand.keys) > blocks
        ]
        count = _NUM_HOLDERS
    if demand.pictures:
        addresses = {node.address for node in picked}
        picked += _picture_holders([n for n in nodes if n.address not in addresses], demand)
    return picked


def _picture_holders(nodes: Sequence[Candidate], demand: Demand) -> list[Candidate]:
    """Returns a few nodes that have a picture's features, whatever the words before it."""
    holders = (n for n in nodes if any(key in n.cached_pictures for key in demand.picture_keys))
    return list(itertools.islice(holders, _NUM_HOLDERS))


def _held_blocks(node: Candidate, demand: Demand) -> int:
    """Counts the leading blocks that the node has in memory or on disk."""
    return max(held_blocks(demand.keys, node.cached_keys), node.stored.match_prefix(demand.keys))
