"""Has the prefill nodes time their links from each other, before a chain depends on one."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator

from router.mesh.nodes.node import Node

_POLL_SECONDS = 0.2
_MOST_PEERS = 16  # of each node. In a larger mesh, the other links are learnt by use.
# A link that looks slow gets no chain to prove otherwise, so it is timed again.
_REPEAT_SECONDS = 300.0


async def survey_links(ready_nodes: Callable[[], list[Node]]) -> None:
    """Times one link after another, for ever. Busy nodes wait, since work would distort it."""
    timed_at: dict[tuple[str, str], float] = {}  # by the two boot ids
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        nodes = [node for node in ready_nodes() if node.ledger.status.chains]
        boot_ids = {node.boot_id for node in nodes}
        timed_at = {pair: at for pair, at in timed_at.items() if boot_ids.issuperset(pair)}
        for sender, receiver in _pairs(nodes):
            pair = sender.boot_id, receiver.boot_id
            age = time.monotonic() - timed_at.get(pair, -math.inf)
            if age > _REPEAT_SECONDS and _is_idle(sender) and _is_idle(receiver):
                timed_at[pair] = time.monotonic()
                # In a task of its own, since a node that is dropped meanwhile cancels the call.
                timing = receiver.time_link_from(sender.ledger.peer_address)
                await asyncio.gather(timing, return_exceptions=True)
                break


def _pairs(nodes: list[Node]) -> Iterator[tuple[Node, Node]]:
    distinct = {node.boot_id: node for node in nodes}
    ring = sorted(distinct.values(), key=lambda node: node.address)
    for distance in range(1, min(len(ring), _MOST_PEERS + 1)):
        for index, receiver in enumerate(ring):
            sender = ring[index - distance]
            if (
                receiver.is_on_loopback or not sender.is_on_loopback
            ):  # or it would call its own host
                yield sender, receiver


def _is_idle(node: Node) -> bool:
    return not node.calls and not node.ledger.status.request_ids
