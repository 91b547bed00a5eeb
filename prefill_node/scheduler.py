"""Which pass runs next. No tensors.

No token of a pass is complete before its last layer. So a prompt that shares a prefix with a pass
in progress follows it: it lends the pass its turn, and then finds the prefix in the cache.

A link of a chain holds its slot while it waits for the link before it. Three rules keep chains that
cross from waiting for each other: a pass that lacks a layer gives up its turn, a pass that feeds a
link follows none that is fetching, and `break_deadlocks` limits who may wait for room.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

from kvrelay.internal.scheduling.cost import Cost
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS, Keys
from kvrelay.internal.scheduling.queueing import Rank, after_running, blocks_to_await, rank
from prefill_node.slots import Lease, Slots


@dataclass(eq=False, kw_only=True)
class Job:
    request_id: str = ""
    tokens: list[int]
    keys: Keys
    waiting_since: float
    priority: int = 0
    lease: Lease | None = None  # from the start of its pass until its KV has been sent
    share: float = 0.0  # of the pass that has run
    computed: bool = False
    expired: bool = False  # paused for too long, so it goes once nothing follows it
    # Until it has a lease, these two are the latest plan.
    begin: int = 0  # the first position that it computes itself
    leader: Self | None = None
    # In a chain:
    feeds_link: bool = False  # its caller is the next link
    refused: bool = False  # it lacks room, and may not wait for it
    upstream_end: int = 0  # the KV before this position comes from the link before, unless cached
    upstream_layers: int = 0  # that have come from there
    needed_layers: int = 0  # that must have come before its next piece
    fetched: bool = False  # the link before has committed

    @property
    def fetching(self) -> bool:
        """Whether it holds a slot that the link before has yet to fill."""
        return self.lease is not None and self.lease.cached < self.upstream_end and not self.fetched

    @property
    def blocked(self) -> bool:
        return self.fetching and self.upstream_layers < self.needed_layers

    @property
    def tokens_left(self) -> int:
        return round((len(self.tokens) - self.begin) * (1 - self.share))

    def seconds_left(self, cost: Cost) -> float:
        return cost.seconds(self.begin, len(self.tokens)) * (1 - self.share)

    def rank(self, cost: Cost) -> Rank:
        awaited = leader.seconds_left(cost) if (leader := self.leader) else 0
        return rank(self.priority, awaited + self.seconds_left(cost), self.waiting_since)


J = TypeVar("J", bound=Job)


class Scheduler(Generic[J]):
    def __init__(self, slots: Slots, cost: Callable[[], Cost]) -> None:
        self.slots = slots
        self.cost = cost
        # Both are replaced and never changed, since other threads read them.
        self.jobs: list[J] = []  # by rank
        self.paused: list[J] = []  # passes whose caller has gone, oldest first

    def add(self, job: J) -> None:
        self._plan([*self.jobs, job])

    def next_job(self) -> J | None:
        """The pass to run a piece of. It has a lease."""
        room = True  # later jobs must not take the room that an earlier one waits for
        for job in self.jobs:
            job = job.leader or job
            if room and not job.lease and not job.refused:
                room = self._begin(job)
            if job.lease and not job.computed and not job.blocked:
                return job
        return None

    def break_deadlocks(self) -> list[J]:
        """Gives a slot out of turn to each link that may not wait for one, or else refuses it.

        Call it when no pass can run. It returns those links. One may wait only for the slots of
        chains with a greater request id, so the waits of a mesh form no cycle.
        """
        holders = [job.request_id for job in self.jobs if job.fetching]
        waiting = [job for job in self.jobs if job.feeds_link and not (job.lease or job.refused)]
        at_risk = [job for job in waiting if any(held <= job.request_id for held in holders)]
        for job in at_risk:
            job.refused = not self._begin(job)
        return at_risk

    def ran(self, job: J, seconds: float, now: float) -> None:
        for each in self.jobs:
            if job in (each, each.leader):
                each.waiting_since = after_running(each.waiting_since, seconds, now)

    def receive(self, job: J, layers: int) -> None:
        """Notes that so many layers have come from the link before."""
        job.upstream_layers = layers

    def finish_fetch(self, job: J) -> None:
        job.fetched = True

    def finish(self, job: J) -> None:
        assert job.lease
        self.slots.publish(job.lease, job.keys)
        job.computed = True
        if job in self.paused:
            self._drop(job)
        self._plan(self.jobs)

    def remove(self, job: J) -> None:
        """The caller has gone. A pass in progress pauses, since a retry is likely.

        One that is fetching cannot, because its call to the link before has ended too.
        """
        if job.lease and job.keys and not job.computed and not job.fetching:
            self.paused = [*self.paused, job]
        elif job.lease:
            self.slots.release(job.lease)
        self._plan([each for each in self.jobs if each is not job])

    def expire(self, job: J) -> None:
        job.expired = True
        self._plan(self.jobs)

    def _begin(self, job: J) -> bool:
        while not (lease := self.slots.acquire(len(job.tokens), job.keys)):
            if not (unwanted := self._unwanted()):
                return False
            self._drop(unwanted[0])
        job.lease = lease
        job.begin = max(lease.cached, job.upstream_end)
        job.leader = None
        self._plan(self.jobs)
        return True

    def _plan(self, jobs: list[J]) -> None:
        passes = [job for job in (*jobs, *self.paused) if job.lease and not job.computed]
        for job in jobs:
            if not job.lease:
                self._find_prefix(job, passes)
        cost = self.cost()
        self.jobs = sorted(jobs, key=lambda job: job.rank(cost))
        for job in self._unwanted():
            if job.expired:
                self._drop(job)

    def _find_prefix(self, job: J, passes: list[J]) -> None:
        cached = self.slots.prefixes.blocks_of(job.keys)
        blocks = held = max(cached, job.upstream_end // BLOCK_TOKENS)
        new, leader = len(job.tokens) - held * BLOCK_TOKENS, None
        for other in passes:
            if job.feeds_link and other.fetching:
                continue
            shared = blocks_to_await(job.keys, new, held, other.keys, other.tokens_left)
            if shared > blocks:
                blocks, leader = shared, other
        job.begin = max(blocks * BLOCK_TOKENS, job.upstream_end)
        job.leader = leader

    def _unwanted(self) -> list[J]:
        return [job for job in self.paused if all(each.leader is not job for each in self.jobs)]

    def _drop(self, job: J) -> None:
        assert job.lease
        self.paused = [each for each in self.paused if each is not job]
        self.slots.release(job.lease)
