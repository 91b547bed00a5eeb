"""A request as the scheduler sees it."""

import math
import sys
from collections import abc
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, Self, TypeVar

from decode_node.scheduling.states import SequenceState
from engine.graph.cache_layout import ZERO_STATE
from engine.kv.block_pool import Spans
from engine.kv.block_table import BlockTable
from kvrelay.internal.scheduling.pictures import Pictures
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS
from kvrelay.internal.scheduling.queueing import after_running


class Status(Enum):
    WAITING = auto()  # holds nothing
    RECEIVING = auto()  # a transfer may write its pages
    RUNNING = auto()
    PREEMPTED = auto()  # while receiving; it keeps its pages until the transfer has ended
    FINISHED = auto()


class Transfer(NamedTuple):
    """The KV to fetch, and where it goes. It is immutable, for the event loop."""

    positions: range  # from the end of the cached prefix
    spans: Spans  # the blocks that the sequence needs to go on from there
    block_table: abc.Sequence[int]  # of the pages to write
    pages: abc.Sequence[int]  # just those pages
    state_slot: int = ZERO_STATE  # to write, if the model has recurrent layers

    @property
    def group_begins(self) -> list[int]:
        """Each cache group's first position to fetch. Empty if no window leaves anything out."""
        begins = [max(span.start * BLOCK_TOKENS, self.positions.start) for span in self.spans]
        return begins if max(begins) > self.positions.start else []


@dataclass(eq=False, kw_only=True)
class Sequence:
    request_id: str = ""
    tokens: list[int]  # prompt, then output
    max_length: int = sys.maxsize  # of prompt and output
    stop_tokens: frozenset[int] = frozenset()
    arrival: float
    priority: int = 0
    tenant: bytes = b""  # the digest of its API key
    salt: bytes | None = None  # None keeps it out of the prefix cache
    keys: list[bytes] = field(default_factory=list)  # replaced and never changed, for snapshots
    remote: bool = False  # its KV comes from a prefill node
    fetch_end: int | None = None  # where its transfer must end, if not at the usual place
    fork_points: abc.Sequence[int] = ()  # where later prompts may part from it
    pictures: Pictures = ()  # whose positions it must get from the cache or from its transfer
    lacks_pictures: bool = False  # it could get them from neither, and has been refused
    resumed: bool = False  # its output began elsewhere, so it must not be turned away
    max_stall: float = math.inf  # seconds that prompts may add to one of its steps
    expected_at: float = 0.0  # its first token, by the router's prediction

    status: Status = Status.WAITING
    block_table: BlockTable = field(init=False)  # from when it is added
    state: SequenceState | None = None  # once it is admitted, if the model has recurrent layers
    num_cached: int = 0  # leading tokens that it found in the cache, or is waiting to
    num_computed: int = 0  # leading tokens whose KV is complete
    transfer: Transfer | None = None
    leader: Self | None = None  # is computing a prefix that this one waits for
    first_resumable_block: int = 0  # its transfer brings no window for a shorter prefix
    has_followed: bool = False
    has_output: bool = False
    waiting_since: float = field(init=False)

    def __post_init__(self) -> None:
        self.waiting_since = self.arrival

    @property
    def tokens_left(self) -> int:
        """Counts the tokens without KV. For a live stream that is 1, its newest token."""
        return len(self.tokens) - self.num_computed

    @property
    def min_shared_blocks(self) -> int:
        """The shortest prefix that is worth waiting for. What it has passed is cached or gone."""
        return max(self.num_computed // BLOCK_TOKENS + 1, self.first_resumable_block)

    @property
    def is_active(self) -> bool:
        return self.status is Status.RUNNING or self.status is Status.RECEIVING

    @property
    def seniority(self) -> tuple[int, float]:
        """The lowest is admitted first and preempted last."""
        return self.priority, self.arrival

    @property
    def uncomputed(self) -> tuple[int, int]:
        """The [begin, end) of the positions that no cache gives it."""
        return max(self.num_cached, self.num_computed), len(self.tokens)

    def charge(self, seconds: float, now: float) -> None:
        """Takes the time that its prompt has run from what it has earned by waiting."""
        self.waiting_since = after_running(self.waiting_since, seconds, now)


S = TypeVar("S", bound=Sequence)
