"""Narrows the nodes of one kind to those that are worth a full prediction."""

from collections.abc import Mapping, Sequence

from kvrelay.internal.scheduling.prefix_keys import held_blocks
from router.mesh.routing.candidate import Candidate, Demand
from router.settings import Policy

_QUIETEST = 8  # more than a request can have broken links
_HOLDERS = 2


def by_turns(nodes: Sequence[Candidate], policy: Policy, turn: int) -> Sequence[Candidate]:
    """The one node that a plain policy picks. `ttft` keeps them all."""
    if policy == "ttft" or not nodes:
        return nodes
    if policy == "least-requests":
        fewest = min(node.requests for node in nodes)
        nodes = [node for node in nodes if node.requests == fewest]
    return [nodes[turn % len(nodes)]]


def promising(
    nodes: Sequence[Candidate], demand: Demand, now: float, links: Mapping[str, float]
) -> Sequence[Candidate]:
    """The quietest, then the quietest of those with more of the prefix, and so on.

    `links` has the seconds to fetch a token's KV from each. This costs a tenth of a prediction.
    """
    if len(nodes) <= _QUIETEST:
        return nodes
    tokens, keys = demand.tokens, demand.keys

    def load(node: Candidate) -> tuple[bool, float]:
        backlog = node.busy_until - now if node.busy_until > now else 0
        pace = node.crowded_token_seconds + links.get(node.peer_address, 0)
        return node.room_tokens < tokens, backlog + tokens * pace

    rest, count = sorted(nodes, key=load), _QUIETEST
    picked: list[Candidate] = []
    while rest:
        picked += rest[:count]
        blocks = max(held_blocks(keys, node.held) for node in rest[:count])
        if blocks == len(keys):
            break
        key = keys[blocks]
        rest = [node for node in rest[count:] if key in node.held or key in node.coming_keys]
        count = _HOLDERS
    return picked
