"""A request as the scheduler sees it."""

import math
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Self

from kvrelay.internal.scheduling.cost import Cost
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS
from kvrelay.internal.scheduling.queueing import Rank, after_running, rank


class State(Enum):
    WAITING = auto()  # holds nothing
    RECEIVING = auto()  # a transfer may write its pages
    RUNNING = auto()
    LEAVING = auto()  # preempted while receiving; keeps its pages until the transfer has ended
    DONE = auto()


@dataclass(eq=False, kw_only=True)
class Sequence:
    request_id: str = ""
    tokens: list[int]  # prompt, then output
    arrival: float
    priority: int = 0
    salt: bytes | None = None  # None keeps it out of the prefix cache
    keys: list[bytes] = field(default_factory=list)
    remote: bool = False  # its KV comes from a prefill node
    resumed: bool = False  # its output began elsewhere, so it must not be turned away
    max_stall: float = math.inf  # seconds that prompts may add to one of its steps
    expected_at: float = 0.0  # its first token, by the router's prediction

    state: State = State.WAITING
    blocks: list[int] = field(default_factory=list)
    cached: int = 0  # leading tokens that it found in the cache, or is waiting to
    computed: int = 0  # leading tokens whose KV is in its pages
    landing: list[int] = field(default_factory=list)  # the table of pages that its transfer writes
    fetch_end: int = 0  # the position at which its transfer ends
    leader: Self | None = None  # is making a prefix that this one waits for
    has_followed: bool = False
    has_output: bool = False
    waiting_since: float = field(init=False)

    def __post_init__(self) -> None:
        self.waiting_since = self.arrival

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def missing_blocks(self) -> int:
        return -(-len(self.tokens) // BLOCK_TOKENS) - len(self.blocks)

    @property
    def seniority(self) -> tuple[int, float]:
        """The lowest is admitted first and preempted last."""
        return self.priority, self.arrival

    def seconds_left(self, cost: Cost) -> float:
        return cost.seconds(max(self.cached, self.computed), len(self.tokens))

    def rank(self, cost: Cost) -> Rank:
        return rank(self.priority, self.seconds_left(cost), self.waiting_since)

    def ran(self, seconds: float, now: float) -> None:
        self.waiting_since = after_running(self.waiting_since, seconds, now)
