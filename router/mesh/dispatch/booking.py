"""One call's claim on the nodes of its route."""

import time
from typing import Self, TypeVar

from router.mesh.nodes.call import Call, UnaryCall
from router.mesh.nodes.node import Node
from router.mesh.routing.candidate import Demand
from router.mesh.routing.estimate import Route

R = TypeVar("R")


class Booking:
    """Inside its block, the nodes' ledgers count the call, and a node that hangs cancels it.

    Leaving the block cancels the call, which frees the nodes' memory.
    """

    def __init__(
        self, call: Call, call_id: str, nodes: list[Node], demand: Demand, route: Route
    ) -> None:
        """`nodes` are the route's decode node, and then its prefill nodes."""
        self._call = call
        self._call_id = call_id
        self._nodes = list(nodes)
        self._demand = demand
        self._route = route

    def __enter__(self) -> Self:
        now = time.monotonic()
        for node in self._nodes:
            node.ledger.book(self._call_id, self._demand, self._route, now)
            node.calls.add(self._call)
        self._nodes[0].routes.open(self._call_id, [node.address for node in self._nodes[1:]])
        return self

    def __exit__(self, *_: object) -> None:
        self._call.cancel()
        self._nodes[0].routes.close(self._call_id)
        for node in self._nodes:
            self._release(node)

    def release_prefill(self) -> None:
        """Lets go of the prefill nodes, if it still has any. Their part ends at the first token."""
        self._nodes[0].routes.begin_output(self._call_id)
        while len(self._nodes) > 1:
            self._release(self._nodes.pop())

    def _release(self, node: Node) -> None:
        node.ledger.release(self._call_id)
        node.calls.discard(self._call)


async def booked_response(node: Node, call: UnaryCall[R], call_id: str, demand: Demand) -> R:
    """Awaits a call that needs one node alone, and books it there in the same way meanwhile."""
    node.ledger.book_encode(call_id, demand, time.monotonic())
    node.calls.add(call)
    try:
        return await call.response(node.role)
    finally:
        call.cancel()
        node.calls.discard(call)
        node.ledger.release(call_id)
