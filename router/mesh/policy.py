"""Chooses the nodes for a request. Pure: no clock, no I/O, and nothing remembered."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass

from kvrelay.internal.cost import compute_seconds
from kvrelay.v1.common_pb2 import Fingerprint, NodeIdentity
from kvrelay.v1.node_pb2 import CostModel
from router.settings import Disaggregate

# Under `auto`, the longest prefill that a decode node may do itself. Beside live streams it must be
# too short to notice. Without any, it must still not hold up those that begin in the meantime.
LOCAL_SECONDS_BESIDE_STREAMS = 0.1
LOCAL_SECONDS_WITHOUT_STREAMS = 1.0
# Roughly what a remote prefill adds: the call, the last layer's transfer, and one more step.
HANDOVER_SECONDS = 0.02


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A ready node, with the load that this router has booked on it counted in."""

    address: str
    identity: NodeIdentity
    max_model_len: int
    cost: CostModel
    backlog_seconds: float
    requests: int
    free_tokens: int  # of KV, that a new request could have at once
    streaming: int  # requests that have begun their output


@dataclass(frozen=True, kw_only=True)
class Demand:
    tokens: int  # to compute before the next one is drawn: the prompt, and any output so far
    length: int  # that the decode node must be able to hold
    fingerprint: Fingerprint | None = None  # of the weights that wrote the output so far
    broken_links: Set[tuple[str, str]] = frozenset()  # (prefill, decode) addresses


@dataclass(frozen=True)
class Leg:
    """One node's part in a route."""

    node: Candidate
    work_seconds: float

    @property
    def seconds(self) -> float:
        return self.node.backlog_seconds + self.work_seconds


@dataclass(frozen=True)
class Route:
    decode: Leg
    prefill: Leg | None = None  # None leaves the prompt to the decode node

    @property
    def ttft_seconds(self) -> float:
        return self.decode.seconds + (
            self.prefill.seconds + HANDOVER_SECONDS if self.prefill else 0
        )

    @property
    def prefill_name(self) -> str:
        return self.prefill.node.address if self.prefill else "local"


def choose_route(
    demand: Demand, prefills: Sequence[Candidate], decodes: Sequence[Candidate], mode: Disaggregate
) -> Route | None:
    """The route of the allowed kind with the earliest first token. None if no decode node fits."""
    decodes = [node for node in decodes if _can_decode(node, demand)]
    if not decodes:
        return None
    local = [Route(_leg(node, 0, demand.tokens)) for node in decodes]
    routes: list[Route] = []
    if mode != "never" and demand.tokens > 1:
        routes += _remote_routes(demand, prefills, decodes)
    if mode == "auto" and routes:
        routes += [route for route in local if _holds_up_little(route.decode)]
    return min(routes or local, key=lambda route: _rank(route, demand))


def _holds_up_little(leg: Leg) -> bool:
    limit = LOCAL_SECONDS_BESIDE_STREAMS if leg.node.streaming else LOCAL_SECONDS_WITHOUT_STREAMS
    return leg.work_seconds < limit


def _can_decode(node: Candidate, demand: Demand) -> bool:
    same_weights = demand.fingerprint is None or demand.fingerprint == node.identity.fingerprint
    return same_weights and demand.length <= node.max_model_len


def _remote_routes(
    demand: Demand, prefills: Sequence[Candidate], decodes: Sequence[Candidate]
) -> Iterator[Route]:
    """Each decode node with the best prefill node that can feed it."""
    split = demand.tokens - 1  # the decode node computes the last token, since it alone samples
    legs = [_leg(node, 0, split) for node in prefills if split <= node.max_model_len]
    legs.sort(key=lambda leg: (leg.seconds, leg.node.requests))
    for decode in decodes:
        for leg in legs:
            broken = (leg.node.address, decode.address) in demand.broken_links
            if not broken and leg.node.identity.fingerprint == decode.identity.fingerprint:
                yield Route(_leg(decode, split, demand.tokens), leg)
                break


def _leg(node: Candidate, begin: int, end: int) -> Leg:
    return Leg(node, compute_seconds(node.cost, begin, end))


def _rank(route: Route, demand: Demand) -> tuple[bool, float, int]:
    """Waiting for room lasts until another stream ends, which no backlog tells."""
    decode = route.decode.node
    return decode.free_tokens < demand.tokens, route.ttft_seconds, decode.requests
