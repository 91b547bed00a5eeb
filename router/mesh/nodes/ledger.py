"""A router's picture of one node: its latest status, and the load booked since. No I/O."""

import math
from typing import NamedTuple

from kvrelay.internal.scheduling.cost import Cost
from kvrelay.internal.scheduling.queueing import AGEING, Rank, rank
from kvrelay.v1.node_pb2 import NodeStatus
from router.mesh.routing.candidate import Candidate, Coming, Demand
from router.mesh.routing.estimate import Route


class _Work(NamedTuple):
    rank: Rank
    seconds: float
    since: float  # when it had those seconds left


class _Booking(NamedTuple):
    work: _Work | None  # None for a prompt that another node computes
    tokens: int  # of KV
    coming: Coming | None


class Ledger:
    def __init__(self, address: str) -> None:
        self.address = address
        self.status = NodeStatus()  # empty while the node is down
        self._at = 0.0
        self._held: set[bytes] = set()
        self._bookings: dict[str, _Booking] = {}
        self._candidate: Candidate | None = None

    @property
    def peer_address(self) -> str:
        return self.status.advertised_address or self.address

    def take(self, status: NodeStatus, now: float) -> None:
        self.status, self._at = status, now
        self._held.difference_update(status.prefixes.removed)
        self._held.update(status.prefixes.added)
        for request_id in status.request_ids if self._bookings else ():
            self.release(request_id)
        self._candidate = self._describe()  # now, so that no request waits for it

    def forget(self) -> None:
        """The status stream has ended. The next one starts again from nothing."""
        self.status, self._held, self._candidate = NodeStatus(), set(), None

    def book(self, request_id: str, demand: Demand, route: Route, now: float) -> None:
        """Counts this node's part in a route, until its status lists it or it is released."""
        decodes = route.decode.node.address == self.address
        leg = route.decode if decodes or not route.prefill else route.prefill
        work, coming, tokens = None, None, demand.tokens - leg.cached
        if not (decodes and route.prefill):
            work = _Work(rank(demand.priority, leg.work, demand.arrival), leg.work, now)
        if self.status.caches_prefixes and not leg.follows:
            ends_at = now + (route.ttft_seconds if decodes else leg.work)
            coming = Coming(demand.keys, tokens, ends_at, demand.priority if decodes else None)
        self._bookings[request_id] = _Booking(work, tokens, coming)
        self._candidate = None

    def release(self, request_id: str) -> None:
        if self._bookings.pop(request_id, None):
            self._candidate = None

    @property
    def backlog_seconds(self) -> float:
        return sum(work.seconds for work in self._queue())

    def candidate(self) -> Candidate:
        self._candidate = self._candidate or self._describe()
        return self._candidate

    def _queue(self) -> list[_Work]:
        aged = AGEING * self._at
        reported = [
            _Work((each.priority, each.rank_seconds + aged), each.seconds, self._at)
            for each in self.status.queue
        ]
        return sorted(reported + [each.work for each in self._bookings.values() if each.work])

    def _coming(self) -> list[Coming]:
        reported = [
            Coming(
                each.keys,
                each.tokens,
                self._at + each.seconds,
                each.priority if each.HasField("priority") else None,
            )
            for each in self.status.coming
        ]
        return reported + [each.coming for each in self._bookings.values() if each.coming]

    def _describe(self) -> Candidate:
        status, bookings, queue = self.status, self._bookings.values(), self._queue()
        decode, cost, coming = status.decode, Cost.of(status.cost), self._coming()
        ends_at, clock = [], 0.0
        for work in queue:
            clock = max(clock, work.since) + work.seconds
            ends_at.append(clock)
        requests = status.running + status.waiting + len(bookings)
        step = decode.step_seconds if decode.streaming else cost.fixed
        limited = decode.HasField("transfer_limit_tokens")
        return Candidate(
            address=self.address,
            peer_address=self.peer_address,
            identity=status.identity,
            max_model_len=status.max_model_len,
            cost=cost,
            requests=requests,
            ranks=[work.rank for work in queue],
            ends_at=ends_at,
            busy_until=clock,
            crowded_token_seconds=cost.linear * (requests + 1),
            held=self._held,
            coming=coming,
            coming_keys={key for each in coming for key in each.keys},
            streaming=decode.streaming,
            step_seconds=step + cost.linear * (requests - decode.streaming + 1),
            room_tokens=decode.room_tokens - sum(each.tokens for each in bookings),
            room_requests=decode.room_requests - len(bookings),
            waiters=decode.waiters,
            transfer_limit=decode.transfer_limit_tokens if limited else math.inf,
            transfer_room_at=self._at + decode.transfer_wait_seconds,
            total_tokens=status.kv_tokens_total,
            hold_seconds=decode.hold_seconds,
            links=dict(decode.link_token_seconds),
            default_link=decode.default_link_token_seconds,
            kv_layers=decode.kv_layers or 1,
        )
