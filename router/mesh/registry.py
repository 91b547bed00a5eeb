"""The nodes that a router fronts."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator

from kvrelay.v1.common_pb2 import Fingerprint
from router.errors import Unavailable
from router.mesh.node import SHUTTING_DOWN, Node, Role
from router.mesh.policy import Candidate


class Registry:
    """Starts to watch its nodes at once, and goes on until it is closed."""

    def __init__(
        self, expected: Fingerprint, prefill: Iterable[str], decode: Iterable[str]
    ) -> None:
        self._changed = asyncio.Event()
        self._closed = False
        self._nodes: dict[tuple[Role, str], Node] = {}
        addresses: dict[Role, Iterable[str]] = {"prefill": prefill, "decode": decode}
        for role, listed in addresses.items():
            for address in dict.fromkeys(listed):
                self._nodes[role, address] = Node(address, role, expected, self._changed.set)

    def __iter__(self) -> Iterator[Node]:
        return iter(self._nodes.values())

    def node(self, role: Role, address: str) -> Node:
        return self._nodes[role, address]

    def candidates(self, role: Role) -> list[Candidate]:
        return [node.candidate() for node in self._ready(role)]

    def longest_sequence(self) -> int:
        """The most tokens that any ready decode node holds, or 0 if there is none."""
        return max((node.status.max_model_len for node in self._ready("decode")), default=0)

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
        await asyncio.gather(*(node.close() for node in self))

    def _ready(self, role: Role) -> list[Node]:
        if self._closed:
            return []
        return [node for node in self if node.role == role and node.state == "ready"]
