"""The nodes that a router fronts, of whatever model, as they come and go."""

import asyncio
import logging
from collections.abc import Iterator, Sequence

from kvrelay.internal.host import awake
from kvrelay.internal.host.cpus import CpuList
from kvrelay.internal.net.membership import Membership
from kvrelay.v1.node_pb2 import NodeStatus
from router.mesh.nodes import discovery
from router.mesh.nodes.expectation import Expectation, Role
from router.mesh.nodes.node import Node
from router.mesh.nodes.registry import Place, Registry

logger = logging.getLogger(__name__)

_SWEEP_SECONDS = 0.25


class NodePool:
    """Watches each node once, and puts it in the registry of every model that it serves."""

    def __init__(self, membership: Membership) -> None:
        self.unresolved: dict[Place, str] = {}  # names without an address, and why
        self.changed = asyncio.Event()  # set when a node's state changes. For one reader to clear
        self.clock = awake.Clock()  # a router that was paused has not waited for its nodes
        self._membership = membership
        self._nodes: dict[Place, Node] = {}
        self._registries: list[Registry] = []
        self._sources: set[str] = set()  # of every model that it has had
        self._addresses: dict[Place, set[str]] = {}  # by name
        self._resolvers: dict[Place, asyncio.Task[None]] = {}
        self._tasks = [asyncio.create_task(self.clock.run()), asyncio.create_task(self._sweep())]

    def __iter__(self) -> Iterator[Node]:
        return iter(self._nodes.values())

    def serve(self, registries: Sequence[Registry]) -> None:
        """Looks for the nodes that these registries name, and for no others."""
        self._registries = list(registries)
        self._sources |= {registry.expected.source for registry in registries}
        names = dict.fromkeys(name for registry in registries for name in registry.names)
        for name in self._addresses.keys() - names:
            del self._addresses[name]
            self.unresolved.pop(name, None)
            if name in self._resolvers:
                self._resolvers.pop(name).cancel()
        for name in names:
            if name not in self._addresses:
                self._look_for(name)
        self._relist()

    def streaming_cpus(self) -> set[int]:
        """Returns the CPUs of this host on which decode nodes serve this router's streams."""
        cpus: set[int] = set()
        for node in self:
            own = node.ledger.status.cpus
            if own and node.role == "decode" and node.calls and node.is_on_loopback:
                cpus.update(CpuList.parse(own))
        return cpus

    async def close(self) -> None:
        """Ends the open streams with an error."""
        for task in (*self._tasks, *self._resolvers.values()):
            task.cancel()
        await asyncio.gather(*(node.close() for node in self))

    def _look_for(self, name: Place) -> None:
        _, host_and_port = name
        if discovery.is_literal(host_and_port):
            self._addresses[name] = {host_and_port}
            return
        self._addresses[name] = set()
        self.unresolved[name] = "not resolved yet"
        self._resolvers[name] = asyncio.create_task(self._keep_resolving(name))

    async def _keep_resolving(self, name: Place) -> None:
        role, host_and_port = name
        while True:
            try:
                self._addresses[name] = await discovery.resolve(host_and_port)
                self._relist()
                reason = "the name has no address"
            except OSError as error:  # nodes outlive a failure of DNS
                reason = f"the name cannot be resolved: {error}"
            if self._addresses[name]:
                self.unresolved.pop(name, None)
            elif self.unresolved.get(name) != reason:
                self.unresolved[name] = reason
                logger.warning("The %s node %s: %s", role, host_and_port, reason)
            await asyncio.sleep(discovery.REFRESH_SECONDS)

    def _relist(self) -> None:
        """Starts to watch new addresses. A node that no name lists keeps only its streams."""
        listed = self._behind(list(self._addresses))
        for role, address in listed:
            if (role, address) not in self._nodes:
                self._nodes[role, address] = self._watch(role, address)
        for place, node in self._nodes.items():
            node.listed = place in listed
        for registry in self._registries:
            registry.list_only(self._behind(registry.names))
        self.changed.set()

    def _behind(self, names: Sequence[Place]) -> dict[Place, None]:
        """Returns the addresses behind the names, in order."""
        return {(name[0], each): None for name in names for each in sorted(self._addresses[name])}

    def _watch(self, role: Role, address: str) -> Node:
        return Node(address, role, self._admit, self._membership, self.clock, self.changed.set)

    async def _sweep(self) -> None:
        """Drops the nodes that are no longer listed, once their calls have ended."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            gone = [node for node in self if not node.listed and not node.calls]
            for node in gone:
                del self._nodes[node.role, node.address]
            await asyncio.gather(*(node.close() for node in gone))

    def _admit(self, node: Node, status: NodeStatus) -> str | None:
        """Puts the node in the registries that its status fits, or says why there is none."""
        listing = [each for each in self._registries if each.lists(node)]
        fitting = [each for each in listing if not each.expected.mismatch(node.role, status)]
        sources = self._sources_of(status, [each.expected for each in fitting])
        for registry in listing:
            fits = registry in fitting and registry.expected.source in sources
            if registry.set_member(node, status, fits):
                self.changed.set()
        if sources or not listing:
            return None
        return _refusal(node.role, status, [each.expected for each in fitting or listing])

    def _sources_of(self, status: NodeStatus, fitting: Sequence[Expectation]) -> set[str]:
        """Returns which of the models that fit a node's digests it serves.

        Two fine-tunes have one config and one tokenizer. A router that lacks their weights can tell
        them apart only by the MODEL that the node was given.
        """
        if certain := {each.source for each in fitting if each.is_certain_of(status)}:
            return certain
        possible = {each.source for each in fitting}
        return possible if len(possible) == 1 and status.model not in self._sources else set()


def _refusal(role: Role, status: NodeStatus, expected: Sequence[Expectation]) -> str:
    """Says why a node joins none of these models."""
    namesakes = [each for each in expected if each.source == status.model]
    sources = list(dict.fromkeys(each.source for each in namesakes or expected))
    serves = f"it serves {status.model or 'a model that it does not name'}"
    mismatch = (namesakes or expected)[0].mismatch(role, status)
    if not mismatch:
        return (
            f"{serves}, and without the weights this router cannot tell that from "
            f"{' or '.join(sources)}. Give the node and the router the same MODEL"
        )
    if namesakes:
        return f"{serves}, but {mismatch}"
    return f"{serves}, which is not {' or '.join(sources)}: {mismatch}"
