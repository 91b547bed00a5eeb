"""The one budget of a router: its open requests, and the bytes of their bodies and replies.

One key may use all of it. When it is spent, a new request takes the room of one whose client has
stalled, or else of one whose key holds more than the newcomer's would. Otherwise it is refused.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import islice, takewhile

from kvrelay.internal.host import awake
from router.errors import ApiError, Overloaded, TooLarge, TooSlow
from router.requests.request import Arrival
from router.settings import RouterSettings

# A client has stalled if it takes longer than this to send, or to read, so many bytes.
STALL_SECONDS = 2.0
PIECE_BYTES = 64 << 10

# All bytes together may be as many as in so many of the largest bodies, and one key's replies in so
# many. A reply can be a hundred times the size of its request.
_LARGEST_BODIES = 32
_LARGEST_BODIES_IN_REPLIES = 8
_LARGEST_SETS_OF_PICTURES = 8  # on top of those
_LARGEST_UPLOADS = 4  # which are on disk, but for their start
UPLOAD_MEMORY_BYTES = 1 << 20
_CANDIDATES = 64  # for an eviction, which must stay cheap with thousands open


class Resource(StrEnum):
    PLACES = "requests"  # one for each choice
    BYTES = "large requests"  # of bodies and of replies
    REPLY_BYTES = "unread replies"
    UPLOAD_BYTES = "large uploads"


@dataclass
class _Account:
    """What one key holds."""

    held: Counter[Resource] = field(default_factory=Counter)
    tickets: dict["Ticket", None] = field(default_factory=dict)  # oldest first


class Admission:
    def __init__(self, settings: RouterSettings, clock: awake.Clock) -> None:
        self.clock = clock
        self.max_body_bytes = settings.max_body_bytes
        self.max_picture_bytes = settings.max_picture_bytes
        self.max_upload_bytes = settings.max_upload_bytes
        self.max_reply_bytes = _LARGEST_BODIES_IN_REPLIES * settings.max_body_bytes
        self.waiting_for_client: dict[Ticket, float] = {}  # since when, oldest first
        self._limits = {
            Resource.PLACES: settings.max_concurrent_requests,
            Resource.BYTES: _LARGEST_BODIES * settings.max_body_bytes,
            Resource.UPLOAD_BYTES: _LARGEST_UPLOADS * settings.max_upload_bytes,
        }
        self._held: Counter[Resource] = Counter()
        self._accounts: dict[str, _Account] = {}
        self._allows_pictures = False

    @property
    def open_requests(self) -> int:
        return self._held[Resource.PLACES]

    def allow_pictures(self) -> None:
        """Makes room for pictures in base64, from now on, in a body and in the budget."""
        if not self._allows_pictures:
            self._allows_pictures = True
            room = self.max_picture_bytes * 4 // 3
            self.max_body_bytes += room
            self._limits[Resource.BYTES] += _LARGEST_SETS_OF_PICTURES * room

    def check_size(self, size: int, *, upload: bool = False) -> None:
        limit = self.max_upload_bytes if upload else self.max_body_bytes
        if size > limit:
            raise TooLarge(limit)

    @contextmanager
    def admit(self, arrival: Arrival) -> Iterator["Ticket"]:
        """Holds a request's place for the block."""
        ticket = Ticket(self, arrival)
        self._accounts.setdefault(ticket.key, _Account()).tickets[ticket] = None
        try:
            self.take(ticket, Resource.PLACES, 1)
            with ticket.resources:
                yield ticket
        finally:
            self._close(ticket)

    def take(self, ticket: "Ticket", resource: Resource, amount: int) -> None:
        """Gives the ticket so much more, or raises Overloaded."""
        if not self.make_room(ticket, resource, amount):
            limit = self._limits[resource]
            what = f"its limit of {limit}" if resource is Resource.PLACES else "too many"
            raise _full(f"The router has {what} {resource.value} open.")
        self.count(ticket, resource, amount)

    def count(self, ticket: "Ticket", resource: Resource, amount: int) -> None:
        """Adds to what the ticket holds, whatever the limit. An evicted one holds nothing."""
        if not ticket.eviction:
            ticket.held[resource] += amount
            self._accounts[ticket.key].held[resource] += amount
            self._held[resource] += amount

    def make_room(self, ticket: "Ticket", resource: Resource, amount: int) -> bool:
        """Evicts others until so much more fits. Returns False if too few of them may be."""
        if ticket.eviction:
            raise ticket.eviction
        account = self._accounts[ticket.key]
        # Replies are limited for each key, and the rest for the router.
        own_only = resource is Resource.REPLY_BYTES
        held = account.held if own_only else self._held
        limit = self.max_reply_bytes if own_only else self._limits[resource]
        while held[resource] + amount > limit:
            stalled = (
                each
                for each in self._stalled()
                if each is not ticket and (each.key == ticket.key or not own_only)
            )
            if victim := _largest(stalled, resource):
                message = "The router is full, and this client was too slow to send or to read."
                self._evict(victim, TooSlow(message))
                continue
            richest = max(self._accounts.values(), key=lambda each: each.held[resource])
            if own_only or richest.held[resource] <= account.held[resource] + amount:
                return False
            victim = _largest(reversed(richest.tickets), resource)
            if victim is None:
                return False
            self._evict(victim, _full("The router is full, and this key held the most of it."))
        return True

    def evict_if_stalled(self, ticket: "Ticket", seconds: float) -> None:
        """Ends a request whose client has kept it waiting for so long."""
        now = self.clock.now()
        stalled_for = now - self.waiting_for_client.get(ticket, now)
        if ticket.is_evictable and stalled_for > max(seconds, STALL_SECONDS):
            self._evict(ticket, TooSlow("The model is being unloaded, and this client stalled."))

    def _stalled(self) -> Iterator["Ticket"]:
        waiting = self.waiting_for_client
        before = self.clock.now() - STALL_SECONDS
        return takewhile(lambda ticket: waiting[ticket] < before, waiting)

    def _evict(self, ticket: "Ticket", error: ApiError) -> None:
        self._close(ticket)
        ticket.interrupt(error)

    def _close(self, ticket: "Ticket") -> None:
        self.waiting_for_client.pop(ticket, None)
        if ticket.eviction:
            return
        account = self._accounts[ticket.key]
        self._held.subtract(ticket.held)
        account.held.subtract(ticket.held)
        ticket.held.clear()
        del account.tickets[ticket]
        if not account.tickets:
            del self._accounts[ticket.key]


class Ticket:
    """One request's share of the budget, from its first byte to its answer's last."""

    def __init__(self, admission: Admission, arrival: Arrival) -> None:
        self.arrival = arrival
        self.key = arrival.api_key
        self.max_picture_bytes = admission.max_picture_bytes
        self.max_upload_bytes = admission.max_upload_bytes
        self.held: Counter[Resource] = Counter()
        self.eviction: ApiError | None = None
        self.resources = ExitStack()  # released when the request ends
        self._admission = admission
        self._body_bytes = 0
        self._interrupter: asyncio.Timeout | None = None

    @property
    def is_evictable(self) -> bool:
        return self._interrupter is not None

    @asynccontextmanager
    async def evictable(self) -> AsyncIterator[None]:
        """Lets others take this request's room during the block, which then raises an ApiError."""
        if self.eviction:  # just as an earlier block ended
            raise self.eviction
        try:
            async with asyncio.timeout(None) as self._interrupter:
                yield
        except TimeoutError:
            if not self.eviction:
                raise
            raise self.eviction from None
        finally:
            self._interrupter = None
            self.end_wait()

    def interrupt(self, error: ApiError) -> None:
        assert self._interrupter
        self.eviction = error
        self._interrupter.reschedule(0)

    def evict_if_stalled(self, seconds: float) -> None:
        self._admission.evict_if_stalled(self, seconds)

    def begin_wait(self) -> None:
        """Notes that the request waits for its client to send, or to read, the next piece."""
        self.end_wait()
        self._admission.waiting_for_client[self] = self._admission.clock.now()

    def end_wait(self) -> None:
        self._admission.waiting_for_client.pop(self, None)

    def add_body_bytes(self, size: int) -> None:
        """Counts more of the body. It stays counted, for what is kept of it once it is parsed."""
        self._body_bytes += size
        self._admission.check_size(self._body_bytes)
        self._admission.take(self, Resource.BYTES, size)

    def add_upload_bytes(self, size: int) -> None:
        """Counts more of a body that has a recording, of which only the start is in memory."""
        in_memory = min(size, UPLOAD_MEMORY_BYTES - self._body_bytes)
        self._body_bytes += size
        self._admission.check_size(self._body_bytes, upload=True)
        self._admission.take(self, Resource.UPLOAD_BYTES, size)
        if in_memory > 0:
            self.add_derived_bytes(in_memory)

    def add_derived_bytes(self, size: int) -> None:
        """Counts what the body has grown into. Any one request finds room on an idle router."""
        self._admission.take(self, Resource.BYTES, min(size, self._admission.max_reply_bytes))

    @contextmanager
    def admit_more(self, choices: int) -> Iterator[None]:
        """Holds places for a request's further choices, each as much work as another request."""
        self._admission.take(self, Resource.PLACES, choices)
        try:
            yield
        finally:
            self._admission.count(self, Resource.PLACES, -choices)

    def check_reply(self, size: int) -> None:
        """Raises Overloaded if a reply that is cheap to ask for again finds no room.

        A key's only reply may have any size.
        """
        admission = self._admission
        counted = min(size, admission.max_reply_bytes)
        for resource in (Resource.REPLY_BYTES, Resource.BYTES):
            if size > PIECE_BYTES and not admission.make_room(self, resource, counted):
                raise _full(f"The router has too many {resource.value} open.")

    @contextmanager
    def holding_reply(self, size: int) -> Iterator[None]:
        """Counts a reply while it is sent. It may overdraw the budget, since its work is done."""
        resources = (Resource.REPLY_BYTES, Resource.BYTES)
        for resource in resources:
            self._admission.make_room(self, resource, size)
            self._admission.count(self, resource, size)
        try:
            yield
        finally:
            for resource in resources:
                self._admission.count(self, resource, -size)


def _largest(tickets: Iterable[Ticket], resource: Resource) -> Ticket | None:
    """Returns the ticket that holds the most, among the first few that can be evicted."""
    holders = (each for each in tickets if each.is_evictable and each.held[resource])
    return max(islice(holders, _CANDIDATES), key=lambda each: each.held[resource], default=None)


def _full(message: str) -> Overloaded:
    return Overloaded(message, code="queue_full", retry_seconds=1)
