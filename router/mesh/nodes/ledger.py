"""A router's picture of one node: its latest status, and the load booked since. No I/O."""

import math
from typing import NamedTuple

from kvrelay.internal.scheduling.cost import Cost
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS
from kvrelay.internal.scheduling.queueing import AGEING, Rank, rank
from kvrelay.internal.scheduling.stored_prefixes import StoredPrefixes
from kvrelay.internal.scheduling.windows import Windows
from kvrelay.v1.node_pb2 import DecodeLoad, NodeStatus, PassStatus, PrefillLoad
from router.mesh.routing.candidate import Candidate, Demand, PendingPrefix
from router.mesh.routing.estimate import Route, encode_seconds


class _Work(NamedTuple):
    """A prompt in a node's queue."""

    rank: Rank
    seconds: float
    since: float  # when it had those seconds left
    tenant: bytes


class _Booking(NamedTuple):
    """A request that this router has sent, and that the node's status does not list yet."""

    work: _Work | None  # None for a prompt that another node computes
    kv_tokens: int
    prefix: PendingPrefix | None


class Ledger:
    def __init__(self, address: str) -> None:
        self.address = address
        self.status = NodeStatus()  # empty while the node is down
        self._status_at = 0.0
        self._cached_keys: set[bytes] = set()
        self._cached_window_keys: set[bytes] = set()
        self._stored = StoredPrefixes()
        self._bookings: dict[str, _Booking] = {}
        self._candidate: Candidate | None = None  # None while it is out of date

    @property
    def peer_address(self) -> str:
        return self.status.advertised_address or self.address

    @property
    def backlog_seconds(self) -> float:
        return sum(work.seconds for work in self._queue())

    @property
    def num_snapshots(self) -> int | None:
        """The snapshots in the node's memory, or None if its model has no recurrent layers."""
        return len(self._cached_window_keys) if self.status.state_tokens else None

    @property
    def takes_pictures(self) -> bool:
        return self.status.prefill.HasField("picture_cost") or self.status.decode.relays_pictures

    @property
    def links(self) -> DecodeLoad | PrefillLoad:
        """What the node reports of its links from prefill nodes."""
        return self.status.prefill if self.status.HasField("prefill") else self.status.decode

    def passes_of(self, request_id: str) -> list[PassStatus]:
        return [each for each in self.status.passes if each.request_id == request_id]

    def update(self, status: NodeStatus, now: float) -> None:
        """Takes in a new status, and drops the bookings of the requests that it lists."""
        self.status = status
        self._status_at = now
        self._cached_keys.difference_update(status.prefixes.removed)
        self._cached_keys.update(status.prefixes.added)
        self._cached_window_keys.difference_update(status.window_prefixes.removed)
        self._cached_window_keys.update(status.window_prefixes.added)
        self._stored.update(status.store)
        if self._bookings:
            for request_id in status.request_ids:
                self.release(request_id)
        self._candidate = self._build_candidate()  # here, so that no request waits for it

    def reset(self) -> None:
        """Forgets what a status stream has told. The next stream starts again from nothing."""
        self.status = NodeStatus()
        self._cached_keys = set()
        self._cached_window_keys = set()
        self._stored = StoredPrefixes()
        self._candidate = None

    def book(self, request_id: str, demand: Demand, route: Route, now: float) -> None:
        """Counts this node's part in a route, until its status lists it or it is released."""
        decodes = route.decode.node.address == self.address
        links = [leg for leg in route.chain if leg.node.address == self.address]
        legs = [route.decode] if decodes else links
        leg = legs[-1]
        compute_seconds = sum(each.compute_seconds for each in legs)
        new_tokens = leg.end - leg.cached_tokens
        windows = leg.node.windows

        work = None
        if not (decodes and route.prefill):  # this node computes the prompt, or a part of it
            queue_rank = rank(demand.priority, compute_seconds, demand.arrival)
            work = _Work(queue_rank, compute_seconds, now, demand.tenant)
        prefix = None
        if self.status.caches_prefixes and not leg.awaits_leader:
            ends_at = now + (route.ttft_seconds if decodes else compute_seconds)
            priority = demand.priority if decodes else None
            min_shared = (
                windows.min_shared_blocks(demand.tokens) if decodes and route.prefill else 0
            )
            keys = demand.keys[: leg.end // BLOCK_TOKENS]
            fetching = not decodes and leg is not route.chain[0]
            prefix = PendingPrefix(keys, new_tokens, ends_at, priority, min_shared, fetching)
        self._bookings[request_id] = _Booking(work, windows.kv_tokens(new_tokens), prefix)
        self._candidate = None

    def book_encode(self, request_id: str, demand: Demand, now: float) -> None:
        """Counts an Encode call in the same way."""
        seconds = encode_seconds(self.candidate(), demand)
        work = _Work(rank(demand.priority, seconds, demand.arrival), seconds, now, demand.tenant)
        self._bookings[request_id] = _Booking(work, kv_tokens=0, prefix=None)
        self._candidate = None

    def release(self, request_id: str) -> None:
        """Drops the request's booking, if it still has one."""
        if request_id in self._bookings:
            del self._bookings[request_id]
            self._candidate = None

    def candidate(self) -> Candidate:
        """Returns the node as the routing policy sees it."""
        if self._candidate is None:
            self._candidate = self._build_candidate()
        return self._candidate

    def _queue(self) -> list[_Work]:
        """Lists the reported and the booked prompts, in the order in which they will run."""
        to_own_clock = AGEING * self._status_at
        reported = [
            _Work(
                (each.priority, each.rank_seconds + to_own_clock),
                each.seconds,
                self._status_at,
                each.tenant,
            )
            for each in self.status.queue
        ]
        return sorted(reported + [each.work for each in self._bookings.values() if each.work])

    def _pending_prefixes(self) -> list[PendingPrefix]:
        reported = [
            PendingPrefix(
                keys=each.keys,
                tokens_left=each.tokens,
                ends_at=self._status_at + each.seconds,
                priority=each.priority if each.HasField("priority") else None,
                min_shared_blocks=each.min_shared_blocks,
                fetching=each.fetching,
            )
            for each in self.status.coming
        ]
        return reported + [each.prefix for each in self._bookings.values() if each.prefix]

    def _build_candidate(self) -> Candidate:
        status = self.status
        decode = status.decode
        bookings = self._bookings.values()
        cost = Cost.of(status.cost)
        pending = self._pending_prefixes()
        queue = self._queue()

        queue_ends_at = []
        busy_until = 0.0
        for work in queue:
            busy_until = max(busy_until, work.since) + work.seconds
            queue_ends_at.append(busy_until)
        num_requests = status.running + status.waiting + len(bookings)
        step_seconds = decode.step_seconds if decode.streaming else cost.fixed
        limited = decode.HasField("transfer_limit_tokens")
        return Candidate(
            address=self.address,
            peer_address=self.peer_address,
            identity=status.identity,
            max_model_len=status.max_model_len,
            cost=cost,
            num_requests=num_requests,
            queue_ranks=[work.rank for work in queue],
            queue_ends_at=queue_ends_at,
            queue_tenants=[work.tenant for work in queue],
            busy_until=busy_until,
            crowded_token_seconds=cost.linear * (num_requests + 1),
            caches_prefixes=status.caches_prefixes,
            cached_keys=self._cached_keys,
            stored=self._stored,
            pending_prefixes=pending,
            pending_keys={key for each in pending for key in each.keys},
            prompt_step_seconds=status.prompt_step_seconds,
            total_tokens=status.kv_tokens_total,
            link_token_seconds=dict(self.links.link_token_seconds),
            default_link_token_seconds=self.links.default_link_token_seconds,
            chains=status.chains,
            core_pool=status.core_pool,
            passes=status.passes,
            num_streaming=decode.streaming,
            step_seconds=step_seconds + cost.linear * (num_requests - decode.streaming + 1),
            step_tokens=decode.step_tokens,
            room_tokens=decode.room_tokens - sum(each.kv_tokens for each in bookings),
            room_requests=decode.room_requests - len(bookings),
            waiters=decode.waiters,
            tenants=decode.tenants,
            transfer_limit_tokens=decode.transfer_limit_tokens if limited else math.inf,
            transfer_room_at=self._status_at + decode.transfer_wait_seconds,
            hold_seconds=decode.hold_seconds,
            kv_layers=decode.kv_layers or 1,
            windows=Windows.of_state() if status.state_tokens else Windows.of(decode.window),
            state_tokens=status.state_tokens,
            cached_window_keys=self._cached_window_keys,
            takes_pictures=self.takes_pictures,
            picture_cost=Cost.of(status.prefill.picture_cost),
            cached_pictures=frozenset(status.prefill.cached_pictures),
        )
