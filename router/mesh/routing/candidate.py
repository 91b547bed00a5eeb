"""What the policy is given: the nodes, the request and the rules. Times are on one clock."""

from collections.abc import Container, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.internal.scheduling.cost import Cost
from kvrelay.internal.scheduling.pictures import Pictures, tower_seconds
from kvrelay.internal.scheduling.prefix_keys import Keys
from kvrelay.internal.scheduling.queueing import Rank
from kvrelay.internal.scheduling.stored_prefixes import StoredPrefixes
from kvrelay.internal.scheduling.windows import Windows
from kvrelay.v1.common_pb2 import NodeIdentity
from kvrelay.v1.node_pb2 import PassStatus, TenantLoad, Waiters
from kvrelay.v1.prefill_pb2 import Range
from router.settings import Disaggregate, Policy

_FREE = Cost(0, 0, 0)


class PendingPrefix(NamedTuple):
    """A prefix that a node is computing or receiving. A later request may wait for it."""

    keys: Keys
    tokens_left: int
    ends_at: float
    priority: int | None  # if set, requests with a lower number do not wait for it
    min_shared_blocks: int = 0  # a request that shares fewer cannot use it
    fetching: bool = False  # from an earlier link. A pass that feeds a link does not wait for it


@dataclass(frozen=True, slots=True, kw_only=True)
class Candidate:
    """A ready node, with the load that this router has booked on it counted in."""

    address: str
    peer_address: str  # where other nodes reach it
    identity: NodeIdentity
    max_model_len: int
    cost: Cost
    num_requests: int  # running, waiting and booked
    queue_ranks: Sequence[Rank]  # of the prompts that wait for compute, in the order of running
    queue_ends_at: Sequence[float]  # when each of those prompts will be done
    queue_tenants: Sequence[bytes]  # whose they are. Empty from a node that knows no tenants
    busy_until: float  # when the last of them will be done
    crowded_token_seconds: float  # a token's time if it were shared with each request here
    caches_prefixes: bool
    cached_keys: Container[bytes]  # the blocks in its prefix cache
    stored: StoredPrefixes  # those on its disk
    pending_prefixes: Sequence[PendingPrefix]
    pending_keys: Container[bytes]  # the blocks of all those prefixes
    prompt_step_seconds: float  # of the step that is running, if it has prompts in it
    total_tokens: int  # the size of its KV cache
    link_token_seconds: Mapping[str, float]  # to fetch a token's KV, by the peer's address
    default_link_token_seconds: float  # from a peer that it has not timed
    chains: bool  # it can take part in one
    core_pool: str  # the same for nodes that borrow each other's cores
    passes: Sequence[PassStatus]
    state_tokens: float  # the size of its model's recurrent state, in tokens of KV
    takes_pictures: bool = False  # a prefill node encodes them, and a decode node passes them on
    picture_cost: Cost = _FREE
    cached_pictures: Container[int] = frozenset()  # the announced keys of their features

    # The rest describes a decode node only.
    num_streaming: int  # requests that have had their first token
    step_seconds: float  # once the requests that it has are all streaming
    step_tokens: int  # the most in a step, or 0 if it does not say
    room_tokens: int  # KV that is left for a new request
    room_requests: int  # places that are left in the batch
    waiters: Sequence[Waiters]  # what the waiting requests will take, by priority
    tenants: Sequence[TenantLoad]
    transfer_limit_tokens: float  # a larger transfer waits until transfer_room_at
    transfer_room_at: float
    hold_seconds: float  # the mean time for which a request holds its KV
    kv_layers: int
    windows: Windows
    cached_window_keys: Container[bytes]  # the blocks whose windows, or snapshots, are cached

    def usable_blocks(self, keys: Keys) -> int:
        """Counts the leading blocks that the node can take from its cache."""
        return self.windows.usable_blocks(keys, self.cached_keys, self.cached_window_keys)

    def token_seconds_from(self, sender: "Candidate") -> float:
        """Predicts the time for one token's KV to come from a prefill node."""
        return self.link_token_seconds.get(sender.peer_address, self.default_link_token_seconds)


class BrokenChain(NamedTuple):
    """The chain of an attempt that failed. Its surviving links keep their work for a while."""

    call_id: str
    addresses: Sequence[str]
    ends: Sequence[int]


@dataclass(frozen=True, slots=True, kw_only=True)
class Demand:
    """What one attempt at a request needs from its nodes."""

    tokens: int  # to compute before the next one is drawn: the prompt, and any output so far
    length: int  # that the decode node must be able to hold
    keys: Keys = ()  # of all those tokens but the last, which is never taken from a cache
    adapter: str = ""  # the digest of a LoRA adapter, which all its nodes must have
    pictures: Pictures = ()  # which only a prefill node can compute
    picture_keys: Sequence[int] = ()  # of their features, as statuses announce them
    needs_prefill: bool = False  # whatever a decode node's status says that it has cached
    arrival: float = 0.0
    priority: int = 0
    tenant: bytes = b""
    broken_links: Set[tuple[str, str]] = frozenset()  # (sender, receiver) addresses
    barred_nodes: Set[str] = frozenset()  # the addresses of nodes that have failed its chains
    broken_chain: BrokenChain | None = None

    def transfer_end(self, node: Candidate) -> int:
        """Returns the position up to which a prefill node would compute it."""
        return node.windows.transfer_end(self.tokens, self.pictures)

    def towers_on(self, node: Candidate, begin: int) -> Iterator[tuple[Range, float]]:
        """Yields each picture that ends after `begin`, with its seconds in the node's tower."""
        for picture, key in zip(self.pictures, self.picture_keys, strict=True):
            if picture.positions.end > begin:
                is_cached = key in node.cached_pictures
                yield (
                    picture.positions,
                    0 if is_cached else tower_seconds(node.picture_cost, picture),
                )

    def seconds_on(self, node: Candidate, begin: int, end: int) -> float:
        """Predicts the time for a node to compute positions [begin, end), and their pictures."""
        seconds = node.cost.seconds(begin, end)
        if not (self.pictures and seconds):
            return seconds
        return seconds + sum(each for span, each in self.towers_on(node, begin) if span.begin < end)


class Rules(NamedTuple):
    """The router's settings that bear on the choice."""

    disaggregate: Disaggregate = "auto"
    policy: Policy = "ttft"
    max_stall_seconds: float = 0.1
    ttft_slo: float | None = None
    max_chain: int = 1  # the most prefill nodes on one prompt
