"""The nodes that a router fronts, as they come and go."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Iterable, Iterator

from kvrelay.v1.common_pb2 import Fingerprint
from router.errors import Unavailable
from router.mesh import discovery
from router.mesh.candidate import Candidate
from router.mesh.node import SHUTTING_DOWN, Node, Role

logger = logging.getLogger(__name__)


class Registry:
    """Starts to look for its nodes at once, and goes on until it is closed."""

    def __init__(
        self, expected: Fingerprint, prefill: Iterable[str], decode: Iterable[str]
    ) -> None:
        self.turns = itertools.count()  # of routing choices
        self.unresolved: dict[tuple[Role, str], str] = {}  # names without an address, and why
        self._expected = expected
        self._changed = asyncio.Event()
        self._closed = False
        self._nodes: dict[tuple[Role, str], Node] = {}
        self._addresses: dict[tuple[Role, str], set[str]] = {}  # by name
        self._resolvers: list[asyncio.Task[None]] = []
        names: dict[Role, Iterable[str]] = {"prefill": prefill, "decode": decode}
        for role, listed in names.items():
            for name in dict.fromkeys(listed):
                if discovery.is_literal(name):
                    self._list(role, name, {name})
                else:
                    self.unresolved[role, name] = "not resolved yet"
                    self._resolvers.append(asyncio.create_task(self._follow(role, name)))

    def __iter__(self) -> Iterator[Node]:
        return iter(self._nodes.values())

    def node(self, role: Role, address: str) -> Node:
        return self._nodes[role, address]

    def candidates(self, role: Role) -> list[Candidate]:
        """A node with several addresses counts once."""
        distinct = {node.boot_id: node for node in self._ready(role)}
        return [node.ledger.candidate() for node in distinct.values()]

    def longest_sequence(self) -> int:
        """The most tokens that any ready decode node holds, or 0 if there is none."""
        return max((node.ledger.status.max_model_len for node in self._ready("decode")), default=0)

    def check_serving(self) -> None:
        if self._closed:
            raise Unavailable(SHUTTING_DOWN)
        if not self._ready("decode"):
            raise Unavailable("No decode node is ready. GET /mesh says why.")

    async def serving_changes(self) -> AsyncIterator[bool]:
        """Whether a request can be served: now, and after each change. For one reader."""
        while True:
            self._changed.clear()
            yield bool(self._ready("decode"))
            await self._changed.wait()

    async def close(self) -> None:
        """Ends the open streams with Unavailable, and refuses new ones."""
        self._closed = True
        self._changed.set()
        for resolver in self._resolvers:
            resolver.cancel()
        await asyncio.gather(*(node.close() for node in self))

    def _ready(self, role: Role) -> list[Node]:
        if self._closed:
            return []
        return [node for node in self if node.role == role and node.state == "ready"]

    async def _follow(self, role: Role, name: str) -> None:
        while True:
            try:
                self._list(role, name, await discovery.resolve(name))
                reason = "the name has no address"
            except OSError as error:  # nodes outlive a failure of DNS
                reason = f"the name cannot be resolved: {error}"
            if self._addresses.get((role, name)):
                self.unresolved.pop((role, name), None)
            elif self.unresolved.get((role, name)) != reason:
                self.unresolved[role, name] = reason
                logger.warning("The %s node %s: %s", role, name, reason)
            gone = [key for key, node in self._nodes.items() if not node.listed and node.unused]
            await asyncio.gather(*[self._nodes.pop(key).close() for key in gone])
            await asyncio.sleep(discovery.REFRESH_SECONDS)

    def _list(self, role: Role, name: str, addresses: set[str]) -> None:
        """A node that no name lists any more takes no new work, and keeps its streams."""
        self._addresses[role, name] = addresses
        for address in sorted(addresses):
            if (role, address) not in self._nodes:
                self._nodes[role, address] = Node(address, role, self._expected, self._changed.set)
        listed = {(r, address) for (r, _), each in self._addresses.items() for address in each}
        for key, node in self._nodes.items():
            node.listed = key in listed
        self._changed.set()
