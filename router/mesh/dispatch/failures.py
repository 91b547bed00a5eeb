"""What one request has learnt from its failed attempts, and whether it may try again.

Failures are bounded, since the request may be their cause. An attempt goes to a node, which may
fetch from sources: a decode node's sources are its prefill node, or the links of a chain.
"""

from collections.abc import Sequence

from kvrelay.v1.decode_pb2 import Interruption
from router.errors import Overloaded, RetriesExhausted
from router.mesh.nodes.call import Hung, Interrupted
from router.mesh.nodes.expectation import Role
from router.mesh.routing.candidate import Candidate

# These four count failures with no progress between them.
MAX_NODE_FAILURES = 3  # and the request fails
MAX_CHAIN_FAILURES = 3  # and one source does all the work
MAX_SOURCE_FAILURES = 2  # and the node does the work itself
MAX_PICTURE_FAILURES = 4  # of sources, which pictures cannot do without, and the request fails
MAX_NODE_FAILURES_IN_ALL = 8
MAX_FULL_NODES = 4  # the first ones tried were the likeliest to have room
# Long enough for a dead or restarted node's status to catch up.
_PAUSE_SECONDS = 0.1

_SOURCE_CAUSES = (Interruption.CAUSE_PREFILL_FAILED, Interruption.CAUSE_PREFILL_UNREACHABLE)

CAUSE_NAMES = {
    number: name.removeprefix("CAUSE_").lower() if number else "failed"
    for name, number in Interruption.Cause.items()
}


class Failures:
    def __init__(self, role: Role) -> None:
        """`role` is that of the nodes that the router calls."""
        self.num_attempts = 0  # that were interrupted, for any cause
        # (source, node) addresses. Pairs, since the link between two healthy nodes can be cut.
        self.broken_links: set[tuple[str, str]] = set()
        self.barred_nodes: set[str] = set()  # the addresses of the sources that have failed a chain
        self.needs_prefill = False  # a node lacked the pictures' KV that its status had promised
        self._role = role
        self._last_source_failure = ""
        # These sets hold boot ids, so that a restarted node has a clean record.
        self._failed: set[str] = set()
        self._hung: set[str] = set()  # failed, but forgiven if they come back to life
        self._draining: set[str] = set()
        self._full: set[str] = set()
        self._was_accepted = False  # by a node, so that a full queue is no cause for a 429
        self._chain_failures = 0
        self._source_failures = 0
        self._node_failures = 0
        self._node_failures_in_all = 0

    @property
    def chains_exhausted(self) -> bool:
        """Whether the next attempt should have one source at most."""
        return self._chain_failures >= MAX_CHAIN_FAILURES

    @property
    def sources_exhausted(self) -> bool:
        """Whether the next attempt should do without a source."""
        return self._source_failures >= MAX_SOURCE_FAILURES

    def check_sources(self) -> None:
        """Raises if a request that cannot do without a source has had too many fail."""
        if self._source_failures >= MAX_PICTURE_FAILURES:
            raise RetriesExhausted(
                f"Prefill nodes failed {self._source_failures} times on this request's pictures. "
                f"Last: {self._last_source_failure}"
            )

    def nodes_to_try(self, ready: Sequence[Candidate]) -> list[Sequence[Candidate]]:
        """Returns sets of nodes to choose from, best first. One that failed is a last resort."""
        if not (self._draining or self._full or self._failed):
            return [ready]
        closed = self._draining | self._full  # a node says so before its status does
        usable = [node for node in ready if node.identity.boot_id not in closed]
        return [[node for node in usable if node.identity.boot_id not in self._failed], usable]

    def forgive_recovered(self, ready: Sequence[Candidate]) -> None:
        """Stops counting the hangs of nodes that are ready again without a restart."""
        if self._hung:
            recovered = self._hung & {node.identity.boot_id for node in ready}
            self._hung -= recovered
            self._node_failures -= len(recovered)

    def count_as_accepted(self) -> None:
        """Makes the request wait for room, and not get a 429, if it finds the queues full."""
        self._was_accepted = True

    def reopen_full_nodes(self) -> None:
        """Lets the request try full nodes again. Raises a 429 if no node has ever accepted it."""
        if self._full and not self._was_accepted:
            raise Overloaded(
                f"The {self._role} nodes' queues are full.", code="queue_full", retry_seconds=1
            )
        self._full.clear()

    def record(
        self, node: Candidate, sources: Sequence[Candidate], stop: Interrupted, *, progressed: bool
    ) -> float:
        """Returns the seconds to wait before the next attempt, or raises if none is left."""
        cause = stop.interruption.cause
        self.num_attempts += 1
        if progressed:
            self._chain_failures = 0
            self._source_failures = 0
            self._node_failures = 0
            self.needs_prefill = False
            self._full.clear()
            self._hung.clear()
        if cause != Interruption.CAUSE_FULL:
            self._was_accepted = True

        if cause == Interruption.CAUSE_DRAINING:
            self._draining.add(node.identity.boot_id)
            return 0
        if cause == Interruption.CAUSE_FULL:
            self._full.add(node.identity.boot_id)
            if len(self._full) >= MAX_FULL_NODES:
                self.reopen_full_nodes()
            return _PAUSE_SECONDS if self._was_accepted else 0
        if cause == Interruption.CAUSE_PREEMPTED:
            return 0 if progressed else _PAUSE_SECONDS
        if cause == Interruption.CAUSE_NEEDS_PREFILL and not sources:
            self.needs_prefill = True
            return 0
        if cause in _SOURCE_CAUSES and sources:
            self._last_source_failure = describe(stop.interruption)
            self._record_source_failure(node, sources, stop.interruption.failed_link)
            return _PAUSE_SECONDS
        return self._record_node_failure(node, stop)

    def _record_source_failure(
        self, node: Candidate, sources: Sequence[Candidate], failed_link: str
    ) -> None:
        last = sources[-1]
        failed = next((each for each in sources if each.peer_address == failed_link), last)
        if failed.address == last.address:
            self.broken_links.add((last.address, node.address))
        if len(sources) > 1:
            self.barred_nodes.add(failed.address)
            self._chain_failures += 1
        else:
            self._source_failures += 1

    def _record_node_failure(self, node: Candidate, stop: Interrupted) -> float:
        self._failed.add(node.identity.boot_id)
        if isinstance(stop, Hung):
            self._hung.add(node.identity.boot_id)
        self._node_failures += 1
        self._node_failures_in_all += 1
        if (
            self._node_failures >= MAX_NODE_FAILURES
            or self._node_failures_in_all >= MAX_NODE_FAILURES_IN_ALL
        ):
            raise RetriesExhausted(
                f"{self._role.capitalize()} nodes failed {self._node_failures_in_all} times on "
                f"this request. Last, {node.address}: {describe(stop.interruption)}"
            )
        return _PAUSE_SECONDS * self._node_failures**2


def cause_name(interruption: Interruption) -> str:
    """Returns the label for metrics. An unknown cause is "failed", like a broken stream."""
    return CAUSE_NAMES.get(interruption.cause, "failed")


def describe(interruption: Interruption) -> str:
    cause = cause_name(interruption).replace("_", " ")
    return f"{cause} ({interruption.detail})" if interruption.detail else cause
