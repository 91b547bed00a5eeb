"""The nodes that a router fronts, as they come and go."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Iterable, Iterator
from functools import partial

from kvrelay.internal.host import awake
from kvrelay.internal.net.membership import Membership
from kvrelay.v1.common_pb2 import Fingerprint
from router.errors import ShuttingDown, Unavailable
from router.mesh.nodes import discovery
from router.mesh.nodes.expectation import Expectation, Role
from router.mesh.nodes.link_survey import survey_links
from router.mesh.nodes.node import Node
from router.mesh.routing.candidate import Candidate
from router.settings import RouterSettings

logger = logging.getLogger(__name__)


class Registry:
    """Starts to look for its nodes at once, and goes on until it is closed."""

    def __init__(self, own: Fingerprint, settings: RouterSettings) -> None:
        self.turns = itertools.count()  # of routing choices
        self.unresolved: dict[tuple[Role, str], str] = {}  # names without an address, and why
        self.draining = False
        self._expected = Expectation(own)
        self.serving_role = self._expected.serving_role
        self._membership = Membership.of(settings)
        self._resume_seconds = settings.resume_timeout
        self.clock = awake.Clock()  # a router that was paused has not waited for its nodes
        self._ticking = asyncio.create_task(self.clock.run())
        self._departed: dict[int, float] = {}  # when a serving node of each size was last up
        self._changed = asyncio.Event()
        self._closed = False
        self._nodes: dict[tuple[Role, str], Node] = {}
        self._addresses: dict[tuple[Role, str], set[str]] = {}  # by name
        self._tasks: list[asyncio.Task[None]] = []
        names: dict[Role, Iterable[str]] = {"prefill": settings.prefill, "decode": settings.decode}
        for role, listed in names.items():
            for name in dict.fromkeys(listed):
                if discovery.is_literal(name):
                    self._set_addresses(role, name, {name})
                else:
                    self.unresolved[role, name] = "not resolved yet"
                    self._tasks.append(asyncio.create_task(self._keep_resolving(role, name)))
        if settings.max_prefill_chain > 1 and not own.encoder:
            self._tasks.append(asyncio.create_task(survey_links(partial(self._ready, "prefill"))))

    def __iter__(self) -> Iterator[Node]:
        return iter(self._nodes.values())

    def node(self, role: Role, address: str) -> Node:
        return self._nodes[role, address]

    def candidates(self, role: Role) -> list[Candidate]:
        """Returns the ready nodes of a role. A node with several addresses counts once."""
        distinct = {node.boot_id: node for node in self._ready(role)}
        return [node.ledger.candidate() for node in distinct.values()]

    def broken_links(self) -> set[tuple[str, str]]:
        """Returns the (sender, receiver) addresses of the links that cannot be used.

        Those are the ones reported as failed, and those from a prefill node on loopback to one that
        is not, which would call its own host.
        """
        failed = [(peer, node.address) for node in self for peer in node.failed_links]
        prefills = self._ready("prefill")
        named = {node.ledger.peer_address: node.address for node in prefills}
        reported = {(named[peer], receiver) for peer, receiver in failed if peer in named}
        local = [node.address for node in prefills if node.is_on_loopback]
        remote = [node.address for node in prefills if not node.is_on_loopback]
        return reported.union(itertools.product(local, remote))

    def longest_sequence(self) -> int:
        """Returns the largest max_model_len of the serving nodes that are ready or may return.

        It is 0 if there is no such node.
        """
        since = self.clock.now() - self._resume_seconds
        present = [
            node.max_model_len
            for node in self
            if node.role == self.serving_role and (node.state == "ready" or node.last_up > since)
        ]
        departed = [size for size, last_up in self._departed.items() if last_up > since]
        return max(present + departed, default=0)

    def check_expected(self, length: int) -> None:
        """Raises unless it is worth waiting for a serving node that holds so many tokens."""
        if self._closed:
            raise ShuttingDown
        if length > self.longest_sequence():
            raise Unavailable(
                f"No {self.serving_role} node that can serve this is ready. GET /mesh says why."
            )

    def check_serving(self) -> None:
        """Raises unless a new request could be served at once."""
        if self.draining:
            raise ShuttingDown
        if not self._ready(self.serving_role):
            raise Unavailable(f"No {self.serving_role} node is ready. GET /mesh says why.")

    async def serving_changes(self) -> AsyncIterator[bool]:
        """Yields whether a request can be served, at once and after each change. For one reader."""
        while True:
            self._changed.clear()
            yield bool(self._ready(self.serving_role)) and not self.draining
            await self._changed.wait()

    def begin_drain(self) -> None:
        """Makes health checks fail. Open requests are still routed."""
        self.draining = True
        self._changed.set()

    async def close(self) -> None:
        """Ends the open streams with an error."""
        self._closed = True
        self.begin_drain()
        self._ticking.cancel()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*(node.close() for node in self))

    def _ready(self, role: Role) -> list[Node]:
        if self._closed:
            return []
        # A prefill node is only refused for its weights at its first status after a decode node's.
        ready = (node for node in self if node.role == role and node.state == "ready")
        return [node for node in ready if node.weights == self._expected.weights]

    async def _keep_resolving(self, role: Role, name: str) -> None:
        while True:
            try:
                self._set_addresses(role, name, await discovery.resolve(name))
                reason = "the name has no address"
            except OSError as error:  # nodes outlive a failure of DNS
                reason = f"the name cannot be resolved: {error}"
            if self._addresses.get((role, name)):
                self.unresolved.pop((role, name), None)
            elif self.unresolved.get((role, name)) != reason:
                self.unresolved[role, name] = reason
                logger.warning("The %s node %s: %s", role, name, reason)
            await self._drop_unlisted()
            await asyncio.sleep(discovery.REFRESH_SECONDS)

    async def _drop_unlisted(self) -> None:
        gone = [node for node in self if not node.listed and not node.calls]
        for node in gone:
            del self._nodes[node.role, node.address]
            if node.role == self.serving_role:  # its successor may come at another address
                size = node.max_model_len
                self._departed[size] = max(node.last_up, self._departed.get(size, node.last_up))
        await asyncio.gather(*(node.close() for node in gone))

    def _set_addresses(self, role: Role, name: str, addresses: set[str]) -> None:
        """Records a name's addresses, and starts to watch the new ones.

        A node that no name lists any more takes no new work, and keeps its streams.
        """
        self._addresses[role, name] = addresses
        for address in sorted(addresses):
            if (role, address) not in self._nodes:
                self._nodes[role, address] = Node(
                    address, role, self._expected, self._membership, self.clock, self._changed.set
                )
        listed = {
            (listed_role, address)
            for (listed_role, _), behind_name in self._addresses.items()
            for address in behind_name
        }
        for key, node in self._nodes.items():
            node.listed = key in listed
        self._changed.set()
