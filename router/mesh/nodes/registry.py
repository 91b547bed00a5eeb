"""The nodes of one model."""

import asyncio
import itertools
from collections.abc import Collection, Iterator
from functools import partial

from kvrelay.internal.host import awake
from kvrelay.v1.common_pb2 import Fingerprint
from kvrelay.v1.node_pb2 import NodeStatus
from router.errors import InvalidRequest, ShuttingDown, Unavailable
from router.mesh.nodes.expectation import Expectation, Role
from router.mesh.nodes.link_survey import survey_links
from router.mesh.nodes.node import Node
from router.mesh.routing.candidate import Candidate
from router.settings import RouterSettings

Place = tuple[Role, str]  # a role, and HOST:PORT as a name or as an address


class Registry:
    """The router's NodePool fills it, from the addresses behind `names`."""

    def __init__(self, own: Fingerprint, settings: RouterSettings, clock: awake.Clock) -> None:
        self.expected = Expectation(own, settings.model_source)
        self.serving_role = self.expected.serving_role
        self.turns = itertools.count()  # of routing choices
        self.names: list[Place] = []
        self.clock = clock
        self._model_name = settings.model_name
        self._resume_seconds = settings.resume_timeout
        self._listed: Collection[Place] = ()
        self._nodes: dict[Place, Node] = {}
        # When a serving node that has gone was last up, by its size and each of its adapters.
        self._departed: dict[tuple[int, str], float] = {}
        self._departed_with_pictures: dict[Role, float] = {}  # the same, if it took those
        self._closed = False
        self._survey = None
        if settings.max_prefill_chain > 1 and not own.encoder:
            self._survey = asyncio.create_task(survey_links(partial(self._ready, "prefill")))

    def __iter__(self) -> Iterator[Node]:
        return iter(self._nodes.values())

    def node(self, role: Role, address: str) -> Node:
        return self._nodes[role, address]

    def candidates(self, role: Role, adapter: str = "") -> list[Candidate]:
        """Returns a role's ready nodes that have the adapter. Each counts once, at one address."""
        distinct = {node.boot_id: node for node in self._ready(role) if adapter in node.adapters}
        return [node.ledger.candidate() for node in distinct.values()]

    def failed_links(self) -> set[tuple[str, str]]:
        """Returns the (sender, receiver) addresses of the failed links whose sender is ready."""
        failed = [(peer, node.address) for node in self for peer in node.failed_links]
        named = {node.ledger.peer_address: node.address for node in self._ready("prefill")}
        return {(named[peer], receiver) for peer, receiver in failed if peer in named}

    def broken_links(self) -> set[tuple[str, str]]:
        """Returns the links that cannot be used.

        Those are the failed ones, and those from a prefill node on loopback to one that is not,
        which would call its own host.
        """
        prefills = self._ready("prefill")
        local = [node.address for node in prefills if node.is_on_loopback]
        remote = [node.address for node in prefills if not node.is_on_loopback]
        return self.failed_links().union(itertools.product(local, remote))

    def longest_sequence(self, adapter: str = "") -> int:
        """Returns the largest max_model_len of the serving nodes that are ready or may return.

        It is 0 if no such node has the adapter.
        """
        since = self.clock.now() - self._resume_seconds
        present = [
            node.max_model_len
            for node in self
            if node.role == self.serving_role and (node.state == "ready" or node.last_up > since)
            if adapter in node.adapters
        ]
        departed = [
            size
            for (size, had), last_up in self._departed.items()
            if had == adapter and last_up > since
        ]
        return max(present + departed, default=0)

    @property
    def can_serve(self) -> bool:
        return bool(self._ready(self.serving_role))

    def check_expected(self, length: int, adapter: str = "") -> None:
        """Raises unless it is worth waiting for a serving node that holds so many tokens."""
        if self._closed:
            raise ShuttingDown
        longest = self.longest_sequence(adapter)
        if adapter and not longest and self.can_serve:
            raise Unavailable(
                f"No decode node has this adapter, whose digest is {adapter}. "
                "Give the nodes the same --lora-modules as the router."
            )
        if length > longest:
            raise Unavailable(
                f"No {self.serving_role} node that can serve this is ready for "
                f"{self._model_name}. GET /mesh says why."
            )

    def check_expected_for_pictures(self, role: Role, length: int, adapter: str) -> None:
        """Raises unless it is worth waiting for a node that takes pictures in so many tokens."""
        if not any(named == role for named, _ in self.names):
            raise _no_pictures("They are encoded on prefill nodes, and it has none.")
        since = self.clock.now() - self._resume_seconds
        if self._departed_with_pictures.get(role, since) > since:
            return
        recent = [n for n in self if n.role == role and (n.state == "ready" or n.last_up > since)]
        able = [node for node in recent if node.takes_pictures]
        if recent and not able:
            refusal = recent[0].ledger.status.prefill.picture_refusal
            reason = refusal or "Its release is too old, or it is restarting."
            raise _no_pictures(f"The {role} node {recent[0].address} takes none. {reason}")
        if not any(adapter in node.adapters and length <= node.max_model_len for node in able):
            raise Unavailable(
                f"No {role} node that can take this request's pictures is ready for "
                f"{self._model_name}. GET /mesh says why."
            )

    def check_serving(self) -> None:
        """Raises unless a new request could be served at once."""
        if not self.can_serve:
            raise Unavailable(
                f"No {self.serving_role} node is ready for {self._model_name}. GET /mesh says why."
            )

    def name_nodes(self, settings: RouterSettings) -> None:
        """Takes --prefill and --decode. NodePool.serve must follow."""
        prefills: list[Place] = [("prefill", name) for name in settings.prefill]
        decodes: list[Place] = [("decode", name) for name in settings.decode]
        self.names = prefills + decodes

    def lists(self, node: Node) -> bool:
        return (node.role, node.address) in self._listed

    def list_only(self, places: Collection[Place]) -> None:
        """Takes the addresses behind its names, and lets go of the nodes at any others."""
        self._listed = places
        for node in [node for node in self if not self.lists(node)]:
            self._remove(node)
        if not self.names:  # it has been unloaded, and its next nodes may have another size
            self._departed.clear()
            self._departed_with_pictures.clear()

    def set_member(self, node: Node, status: NodeStatus, is_member: bool) -> bool:
        """Adds or removes a node, and returns whether that changed anything."""
        place = node.role, node.address
        was_member = place in self._nodes
        if is_member:
            self._nodes[place] = node
            if node.role == self.serving_role:
                self.expected.adopt_weights(node.address, status)
        elif was_member:
            self._remove(node)
        return is_member != was_member

    def close(self) -> None:
        """Makes the requests that still look for a node fail."""
        self._closed = True
        if self._survey:
            self._survey.cancel()

    def _remove(self, node: Node) -> None:
        del self._nodes[node.role, node.address]
        if node.takes_pictures:
            last_up = self._departed_with_pictures.get(node.role, node.last_up)
            self._departed_with_pictures[node.role] = max(node.last_up, last_up)
        if node.role == self.serving_role:  # its successor may come at another address
            for adapter in node.adapters:
                kind = node.max_model_len, adapter
                self._departed[kind] = max(node.last_up, self._departed.get(kind, node.last_up))

    def _ready(self, role: Role) -> list[Node]:
        if self._closed:
            return []
        # A prefill node is only refused for its weights at its first status after a decode node's.
        ready = (node for node in self if node.role == role and node.state == "ready")
        return [node for node in ready if node.weights == self.expected.weights]


def _no_pictures(reason: str) -> InvalidRequest:
    """It is no 503, since trying again would not help."""
    message = f"This mesh cannot take pictures. {reason}"
    return InvalidRequest(message, param="messages", code="pictures_not_served")
