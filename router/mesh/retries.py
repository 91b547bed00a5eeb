"""What one request has learnt from its failures, and whether it may try again."""

from collections.abc import Sequence

from kvrelay.v1.decode_pb2 import Interruption
from router.errors import Unavailable
from router.mesh.policy import Candidate, Route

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
        self._failures = 0

    @property
    def last_chance(self) -> bool:
        return self._failures == MAX_RETRIES

    def decode_choices(self, ready: Sequence[Candidate]) -> list[list[Candidate]]:
        """The sets of decode nodes to try, in order. One that has failed is a last resort."""
        # A node says that it is draining before its status does.
        usable = [node for node in ready if node.identity.boot_id not in self._draining]
        return [[node for node in usable if node.identity.boot_id not in self._failed], usable]

    def record(self, route: Route, interruption: Interruption, *, progressed: bool) -> float:
        """Returns the seconds to wait before the next attempt, or raises if none is left."""
        decode = route.decode.node
        if progressed:
            self._failures = 0
        if interruption.cause == Interruption.CAUSE_DRAINING:
            self._draining.add(decode.identity.boot_id)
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
