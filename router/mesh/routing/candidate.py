"""What the policy is given: the nodes, the request and the rules. Times are on one clock."""

from collections.abc import Container, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.internal.scheduling.cost import Cost
from kvrelay.internal.scheduling.prefix_keys import Keys
from kvrelay.internal.scheduling.queueing import Rank
from kvrelay.v1.common_pb2 import NodeIdentity
from kvrelay.v1.node_pb2 import Waiters
from router.settings import Disaggregate, Policy


class Coming(NamedTuple):
    """A prefix that a node is making."""

    keys: Keys
    tokens_left: int
    ends_at: float
    priority: int | None  # if set, requests with a lower number do not wait for it


@dataclass(frozen=True, slots=True, kw_only=True)
class Candidate:
    """A ready node, with the load that this router has booked on it counted in."""

    address: str
    peer_address: str  # where other nodes reach it
    identity: NodeIdentity
    max_model_len: int
    cost: Cost
    requests: int
    ranks: Sequence[Rank]  # of the prompts that wait for compute, in order
    ends_at: Sequence[float]  # for each of those
    busy_until: float  # the last of those
    crowded_token_seconds: float  # a token's time if it were shared with each request here
    held: Container[bytes]
    coming: Sequence[Coming]
    coming_keys: Container[bytes]

    # Of a decode node.
    streaming: int
    step_seconds: float  # once the requests that it has are all streaming
    room_tokens: int
    room_requests: int
    waiters: Sequence[Waiters]
    transfer_limit: float  # in tokens; a larger transfer waits until transfer_room_at
    transfer_room_at: float
    total_tokens: int
    hold_seconds: float
    links: Mapping[str, float]  # seconds for a token's KV, by the peer's address
    default_link: float
    kv_layers: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Demand:
    tokens: int  # to compute before the next one is drawn: the prompt, and any output so far
    length: int  # that the decode node must be able to hold
    keys: Keys = ()  # of all those tokens but the last, which is never taken from a cache
    arrival: float = 0.0
    priority: int = 0
    broken_links: Set[tuple[str, str]] = frozenset()  # (prefill, decode) addresses


class Rules(NamedTuple):
    disaggregate: Disaggregate = "auto"
    policy: Policy = "ttft"
    max_stall_seconds: float = 0.1
    ttft_slo: float | None = None
