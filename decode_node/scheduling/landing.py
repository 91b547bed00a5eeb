"""Where incoming KV lands. The scheduler asks this, and so is the same on a CPU and on a GPU."""

import math
from collections import abc
from typing import Generic, NamedTuple, Protocol

from decode_node.scheduling.sequence import S, Sequence, Transfer
from engine.kv.block_pool import BlockPool, Spans
from engine.kv.block_table import BlockTable

# A reservation lasts a whole remote prefill, so transfers get only this share of the pool. The
# largest is not counted, or a long prompt would shut out the short ones that could overtake it.
_TRANSFER_SHARE = 1 / 3


class Arrivals(NamedTuple, Generic[S]):
    complete: abc.Sequence[S] = ()  # their KV has reached their own pages
    in_the_way: abc.Sequence[S] = ()  # must be preempted, or another's KV could never get there


class Landing(Protocol[S]):
    allows_overtaking: bool  # a small transfer may pass a large one that has no room yet

    def transfer_limit(self) -> float:
        """Returns the most pages that a new transfer may reserve now."""

    def transfer_end(self, sequence: S, wanted: int) -> int:
        """Returns the position, up to `wanted`, to which KV can be fetched."""

    def reserve(self, sequence: S, positions: range, spans: Spans) -> Transfer:
        """Takes the pages that a transfer will write. The sequence has pinned its cached prefix."""

    def commit(self, sequence: S) -> bool:
        """Notes that all its KV has come. Returns False if it must wait for `poll` to list it."""

    def poll(self, sequences: abc.Sequence[S]) -> Arrivals[S]:
        """Moves committed KV along, once in each step. `sequences` is all of them, by seniority."""

    def awaits_pages(self) -> bool:
        """Says whether committed KV has the first claim on the pool's free pages."""

    def free(self, sequence: S) -> None:
        """Lets go of whatever it keeps for the sequence, which may be nothing."""


class DirectLanding(Landing[S]):
    """A transfer writes the very pages that steps will read."""

    allows_overtaking = True

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self._reserved: dict[Sequence, int] = {}  # pages

    def transfer_limit(self) -> float:
        sizes = self._reserved.values()
        largest = max(sizes, default=0)
        room = self._pool.num_pages * _TRANSFER_SHARE - (sum(sizes) - largest)
        return room if largest > room else math.inf

    def transfer_end(self, sequence: S, wanted: int) -> int:
        return wanted

    def reserve(self, sequence: S, positions: range, spans: Spans) -> Transfer:
        self._pool.allocate(sequence.block_table, spans)
        transfer = transfer_into(sequence.block_table, positions, spans)
        if sequence.state:
            transfer = transfer._replace(state_slot=sequence.state.slots.targets[positions.stop])
        self._reserved[sequence] = len(transfer.pages)
        return transfer

    def commit(self, sequence: S) -> bool:
        self.free(sequence)
        return True

    def poll(self, sequences: abc.Sequence[S]) -> Arrivals[S]:
        return Arrivals()

    def awaits_pages(self) -> bool:
        return False

    def free(self, sequence: S) -> None:
        self._reserved.pop(sequence, None)


def transfer_into(table: BlockTable, positions: range, spans: Spans) -> Transfer:
    """Describes a transfer that writes the table's blocks, but for those from the prefix cache."""
    own = (block for blocks in table.blocks for block in blocks if block.key is None)
    pages = tuple(page for block in own for page in block.pages)
    return Transfer(positions, tuple(spans), tuple(table.pages), pages)
