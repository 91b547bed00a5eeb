"""What one request has learnt from its failures, and whether it may try again.

Failures are bounded, since the request may be their cause.
"""

from collections.abc import Sequence

from kvrelay.v1.decode_pb2 import Interruption
from router.errors import GivenUp, Overloaded
from router.mesh.nodes.call import Hung, Interrupted
from router.mesh.routing.candidate import Candidate
from router.mesh.routing.estimate import Route

# These two count failures with no token between them.
MAX_DECODE_FAILURES = 3  # and the request fails
MAX_PREFILL_FAILURES = 2  # and a decode node computes the prompt
MAX_DECODE_FAILURES_IN_ALL = 8
MAX_FULL_NODES = 4  # the first ones tried were the likeliest to have room
# Long enough for a dead or restarted node's status to catch up.
_PAUSE_SECONDS = 0.1

_PREFILL_CAUSES = (Interruption.CAUSE_PREFILL_FAILED, Interruption.CAUSE_PREFILL_UNREACHABLE)

CAUSE_NAMES = {
    number: name.removeprefix("CAUSE_").lower() if number else "failed"
    for name, number in Interruption.Cause.items()
}


class Retries:
    def __init__(self) -> None:
        # Pairs, not nodes: the link between two healthy nodes can be cut.
        self.broken_links: set[tuple[str, str]] = set()
        self._failed: set[str] = set()  # boot ids, so that a restarted node has a clean record
        self._hung: set[str] = set()  # those of them that count, unless they come back to life
        self._draining: set[str] = set()
        self._full: set[str] = set()
        self._was_taken = False  # by a node, so that a full queue is no longer cause for a 429
        self._prefill_failures = self._decode_failures = self._decode_failures_in_all = 0

    @property
    def must_prefill_locally(self) -> bool:
        return self._prefill_failures >= MAX_PREFILL_FAILURES

    def decode_choices(self, ready: Sequence[Candidate]) -> list[Sequence[Candidate]]:
        """The sets of decode nodes to try, in order. One that has failed is a last resort."""
        if self._hung:
            recovered = self._hung & {node.identity.boot_id for node in ready}
            self._hung -= recovered
            self._decode_failures -= len(recovered)
        if not (self._draining or self._full or self._failed):
            return [ready]
        closed = self._draining | self._full  # a node says so before its status does
        usable = [node for node in ready if node.identity.boot_id not in closed]
        return [[node for node in usable if node.identity.boot_id not in self._failed], usable]

    def raise_if_any_was_full(self) -> None:
        """Or lets a request that has had a place try those nodes again."""
        if self._was_taken:
            self._full = set()
        elif self._full:
            raise Overloaded(
                "The decode nodes' queues are full.", code="queue_full", retry_seconds=1
            )

    def record(self, route: Route, stop: Interrupted, *, progressed: bool) -> float:
        """Returns the seconds to wait before the next attempt, or raises if none is left."""
        decode, interruption = route.decode.node, stop.interruption
        if progressed:
            self._prefill_failures = self._decode_failures = 0
            self._full, self._hung = set(), set()
        self._was_taken |= interruption.cause != Interruption.CAUSE_FULL
        if interruption.cause == Interruption.CAUSE_DRAINING:
            self._draining.add(decode.identity.boot_id)
            return 0
        if interruption.cause == Interruption.CAUSE_FULL:
            self._full.add(decode.identity.boot_id)
            if len(self._full) >= MAX_FULL_NODES:
                self.raise_if_any_was_full()
            return _PAUSE_SECONDS if self._was_taken else 0
        if interruption.cause == Interruption.CAUSE_PREEMPTED:
            return 0 if progressed else _PAUSE_SECONDS
        if interruption.cause in _PREFILL_CAUSES and route.prefill:
            self.broken_links.add((route.prefill.node.address, decode.address))
            self._prefill_failures += 1
            return _PAUSE_SECONDS

        self._failed.add(decode.identity.boot_id)
        if isinstance(stop, Hung):
            self._hung.add(decode.identity.boot_id)
        self._decode_failures += 1
        self._decode_failures_in_all += 1
        if (
            self._decode_failures >= MAX_DECODE_FAILURES
            or self._decode_failures_in_all >= MAX_DECODE_FAILURES_IN_ALL
        ):
            raise GivenUp(
                f"Decode nodes failed {self._decode_failures_in_all} times on this request. "
                f"Last, {decode.address}: {describe(interruption)}"
            )
        return _PAUSE_SECONDS * self._decode_failures**2


def cause_name(interruption: Interruption) -> str:
    """A cause that this release does not know has no name, like a broken stream."""
    return CAUSE_NAMES.get(interruption.cause, "failed")


def describe(interruption: Interruption) -> str:
    cause = cause_name(interruption).replace("_", " ")
    return f"{cause} ({interruption.detail})" if interruption.detail else cause
