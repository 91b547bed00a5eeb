"""What one request has learnt from its failures, and whether it may try again."""

from collections.abc import Sequence

from kvrelay.v1.decode_pb2 import Interruption
from router.errors import ApiError, Overloaded, Unavailable
from router.mesh.candidate import Candidate
from router.mesh.estimate import Route

# Failures in a row, with no token between them. Bounded, since the request may be their cause.
MAX_RETRIES = 3
# Long enough for a dead or restarted node's status to catch up. Doubles with each failure.
_PAUSE_SECONDS = 0.05

_PREFILL_CAUSES = (Interruption.CAUSE_PREFILL_FAILED, Interruption.CAUSE_PREFILL_UNREACHABLE)


class Retries:
    def __init__(self) -> None:
        # Pairs, not nodes: the link between two healthy nodes can be cut.
        self.broken_links: set[tuple[str, str]] = set()
        self._failed: set[str] = set()  # boot ids, so that a restarted node has a clean record
        self._draining: set[str] = set()
        self._full: set[str] = set()
        self._failures = 0

    @property
    def last_chance(self) -> bool:
        return self._failures == MAX_RETRIES

    def decode_choices(self, ready: Sequence[Candidate]) -> list[Sequence[Candidate]]:
        """The sets of decode nodes to try, in order. One that has failed is a last resort."""
        if not (self._draining or self._full or self._failed):
            return [ready]
        closed = self._draining | self._full  # a node says so before its status does
        usable = [node for node in ready if node.identity.boot_id not in closed]
        return [[node for node in usable if node.identity.boot_id not in self._failed], usable]

    def no_route(self) -> ApiError:
        if self._full:
            return Overloaded(
                "The decode nodes' queues are full.", code="queue_full", retry_seconds=1
            )
        return Unavailable("No ready decode node can serve this request.")

    def record(self, route: Route, interruption: Interruption, *, progressed: bool) -> float:
        """Returns the seconds to wait before the next attempt, or raises if none is left."""
        decode = route.decode.node
        if progressed:
            self._failures, self._full = 0, set()
        if interruption.cause == Interruption.CAUSE_DRAINING:
            self._draining.add(decode.identity.boot_id)
            return 0
        if interruption.cause == Interruption.CAUSE_FULL:
            self._full.add(decode.identity.boot_id)
            if len(self._full) > MAX_RETRIES:  # those were the likeliest to have room
                raise self.no_route()
            return 0
        if interruption.cause == Interruption.CAUSE_PREEMPTED:
            return 0 if progressed else _PAUSE_SECONDS
        if interruption.cause in _PREFILL_CAUSES and route.prefill:
            self.broken_links.add((route.prefill.node.address, decode.address))
        else:
            self._failed.add(decode.identity.boot_id)
        if self.last_chance:
            raise Unavailable(
                f"The request failed {MAX_RETRIES + 1} times in a row. "
                f"Last, on {decode.address}: {describe(interruption)}"
            )
        self._failures += 1
        return _PAUSE_SECONDS * (1 << (self._failures - 1))


def describe(interruption: Interruption) -> str:
    """A cause that this release does not know has no name, like a broken stream."""
    names = {number: name for name, number in Interruption.Cause.items() if number}
    name = names.get(interruption.cause, "failed").removeprefix("CAUSE_")
    cause = name.lower().replace("_", " ")
    return f"{cause} ({interruption.detail})" if interruption.detail else cause
