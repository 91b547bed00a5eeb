"""Which pass runs next. No tensors.

No token of a pass is complete before its last layer. So a prompt that shares a prefix with a pass
in progress follows it: it lends the pass its turn, and then finds the prefix in the cache.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

from kvrelay.internal.cost import Cost
from kvrelay.internal.prefix import BLOCK_TOKENS, Keys
from kvrelay.internal.queueing import Rank, after_running, blocks_to_await, rank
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
            if room and not job.lease:
                room = self._begin(job)
            if job.lease and not job.computed:
                return job
        return None

    def ran(self, job: J, seconds: float, now: float) -> None:
        for each in self.jobs:
            if job in (each, each.leader):
                each.waiting_since = after_running(each.waiting_since, seconds, now)

    def finish(self, job: J) -> None:
        assert job.lease
        self.slots.publish(job.lease, job.keys)
        job.computed = True
        if job in self.paused:
            self._drop(job)
        self._plan(self.jobs)

    def remove(self, job: J) -> None:
        """The caller has gone. A pass in progress pauses, since a retry is likely."""
        if job.lease and job.keys and not job.computed:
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
        job.lease, job.begin = lease, lease.cached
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
        blocks = held = self.slots.prefixes.blocks_of(job.keys)
        new, leader = len(job.tokens) - held * BLOCK_TOKENS, None
        for other in passes:
            shared = blocks_to_await(job.keys, new, held, other.keys, other.tokens_left)
            if shared > blocks:
                blocks, leader = shared, other
        job.begin, job.leader = blocks * BLOCK_TOKENS, leader

    def _unwanted(self) -> list[J]:
        return [job for job in self.paused if all(each.leader is not job for each in self.jobs)]

    def _drop(self, job: J) -> None:
        assert job.lease
        self.paused = [each for each in self.paused if each is not job]
        self.slots.release(job.lease)
