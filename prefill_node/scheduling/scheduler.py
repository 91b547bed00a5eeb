"""Which pass runs next. No tensors.

No token of a pass is complete before its last layer. So a prompt that shares a prefix with a pass
in progress follows it: it lends the pass its turn, and then finds the prefix in the cache.

A link of a chain holds its slot while it waits for the link before it. Three rules keep chains that
cross from waiting for each other: a pass that lacks a layer gives up its turn, a pass that feeds a
link follows none that is fetching, and `break_deadlocks` limits who may wait for room.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, Self, TypeVar

from kvrelay.internal.scheduling.cost import Cost
from kvrelay.internal.scheduling.fair_share import ComputeShares
from kvrelay.internal.scheduling.pictures import Pictures
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS, Keys, held_blocks
from kvrelay.internal.scheduling.queueing import Rank, after_running, find_leader, rank
from kvrelay.internal.scheduling.snapshots import resumable_blocks, snapshot_positions
from prefill_node.scheduling.slots import Lease, SlotPool
from prefill_node.scheduling.states import PassStates

# A pass's own pace counts as much as its prediction once this share of it has run.
_TRUSTED_SHARE = 0.05


@dataclass(eq=False, kw_only=True)
class Job:
    """A prompt as the scheduler sees it."""

    min_shared_blocks: ClassVar[int] = 0  # a slot keeps everything, so any prefix of it is usable

    request_id: str = ""
    tokens: list[int]
    keys: Keys
    waiting_since: float
    priority: int = 0
    tenant: bytes = b""  # the digest of its API key
    fork_points: Sequence[int] = ()  # where later prompts may part from it
    pictures: Pictures = ()
    picture_seconds: Sequence[float] = ()  # that each was predicted to take in the tower
    encoding: bool = False  # its pictures, which come before any of its layers
    awaits_pixels: bool = False  # another thread is decoding its next picture
    failure: str = ""  # why it cannot go on
    lease: Lease | None = None  # from the start of its pass until its KV has been sent
    progress: float = 0.0  # the share of the pass that has run
    run_seconds: float = 0.0  # that this share took
    computed: bool = False
    expired: bool = False  # paused for too long, so it goes once nothing follows it
    # Until it has a lease, these two are the latest plan.
    begin: int = 0  # the first position that it computes itself
    leader: Self | None = None
    stored_end: int = 0  # the KV before this position comes from the store, unless it is cached
    awaits_load: bool = False  # it has come as far as it can without that
    # In a chain:
    feeds_link: bool = False  # its caller is the next link
    refused: bool = False  # it lacks room, and may not wait for it
    upstream_end: int = 0  # the KV before this position comes from the link before, unless cached
    upstream_layers: int = 0  # that have come from there
    needed_layers: int = 0  # that must have come before its next piece
    fetched: bool = False  # the link before has committed

    @property
    def loading(self) -> bool:
        """Whether it holds a slot that the store has yet to fill."""
        return self.lease is not None and self.lease.cached < self.stored_end

    @property
    def fetching(self) -> bool:
        """Whether it holds a slot that the link before has yet to fill."""
        return self.lease is not None and self.lease.cached < self.upstream_end and not self.fetched

    @property
    def needs_upstream(self) -> bool:
        """Whether it is fetching, or is planned to once it has a slot."""
        return self.fetching if self.lease else 0 < self.upstream_end == self.begin

    @property
    def blocked(self) -> bool:
        """Whether its next piece needs what has not come: KV from elsewhere, or pixels."""
        if self.awaits_pixels or self.failure:
            return True
        if self.loading:
            return self.awaits_load
        return self.fetching and self.upstream_layers < self.needed_layers

    @property
    def tokens_left(self) -> int:
        return round((len(self.tokens) - self.begin) * (1 - self.progress))

    @property
    def work(self) -> object:
        """What is equal for two jobs that compute the same KV. Keys omit the last few tokens."""
        return self.upstream_end, self.keys, self.tokens, [each.digest for each in self.pictures]

    def seconds_from(self, begin: int, cost: Cost) -> float:
        """Predicts the time of a pass that begins there, with the pictures that reach into it."""
        pictures = zip(self.pictures, self.picture_seconds, strict=True)
        in_tower = sum(seconds for each, seconds in pictures if each.positions.end > begin)
        return in_tower + cost.seconds(begin, len(self.tokens))

    def tower_share(self, cost: Cost) -> float:
        """Predicts the share of the pass that goes on its pictures."""
        return 1 - cost.seconds(self.begin, len(self.tokens)) / self.seconds_from(self.begin, cost)

    def seconds_left(self, cost: Cost) -> float:
        return self.seconds_from(self.begin, cost) * (1 - self.progress)

    def seconds_left_at_pace(self, cost: Cost) -> float:
        """Corrects the prediction by the time that the pass has taken so far."""
        predicted = self.seconds_from(self.begin, cost)
        whole = (self.run_seconds + _TRUSTED_SHARE * predicted) / (self.progress + _TRUSTED_SHARE)
        return whole * (1 - self.progress)

    def rank(self, cost: Cost) -> Rank:
        awaited = self.leader.seconds_left(cost) if self.leader else 0
        return rank(self.priority, awaited + self.seconds_left(cost), self.waiting_since)


J = TypeVar("J", bound=Job)


class Scheduler(Generic[J]):
    def __init__(self, slots: SlotPool, cost: Callable[[], Cost]) -> None:
        self.slots = slots
        self.cost = cost
        self.version = 0  # grows whenever a job comes, goes, begins or ends
        # Both are replaced and never changed, since the queue is planned anew in mid-loop.
        self.jobs: list[J] = []  # in the order of running
        self.paused: list[J] = []  # passes whose caller has gone, oldest first
        self._shares = ComputeShares()

    def add(self, job: J) -> None:
        self._plan([*self.jobs, job])

    def take_up(self, job: J) -> J | None:
        """Queues the paused pass that does just the job's work in its place, and returns it.

        It is for the links of a chain, whose callers need each layer as soon as it is computed.
        Any other job follows the paused pass, and gets its KV at the end, as a cached prefix.
        """
        if not (job.feeds_link or job.upstream_end):
            return None
        paused = next((each for each in self.paused if each.work == job.work), None)
        if paused is None:
            return None
        paused.request_id = job.request_id
        paused.waiting_since = job.waiting_since
        paused.priority = job.priority
        paused.tenant = job.tenant
        paused.feeds_link = job.feeds_link
        paused.expired = False
        paused.upstream_layers = 0  # the new call fetches them all
        paused.fetched = False
        self.paused = [each for each in self.paused if each is not paused]
        self.add(paused)
        return paused

    def next_job(self) -> J | None:
        """Picks the pass to run a piece of, and gives it a slot if it has none."""
        room = True  # later jobs must not take the room that an earlier one waits for
        is_decoding = any(job.awaits_pixels for job in self.jobs)
        for queued in self.jobs:
            job = queued.leader or queued
            if is_decoding and job.pictures and not job.lease:
                continue  # or a whole queue would take slots, and then hold its pixels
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

    def charge(self, job: J, seconds: float, now: float) -> None:
        """Takes the time that a pass has run from what it and its followers earned by waiting."""
        job.run_seconds += seconds
        if job.encoding:  # a tower does not say how far it is
            cost = self.cost()
            expected = job.run_seconds / job.seconds_from(job.begin, cost)
            job.progress = min(expected, job.tower_share(cost))
        for each in self.jobs:
            if job in (each, each.leader):
                each.waiting_since = after_running(each.waiting_since, seconds, now)
        # A paused pass runs only for a follower, which then pays for it.
        payer = next((each for each in self.jobs if job in (each, each.leader)), job)
        self._shares.charge(payer, seconds)
        if self._shares.is_shared:
            self._sort(self.jobs)

    def receive(self, job: J, layers: int) -> None:
        """Notes that so many layers have come from the link before."""
        job.upstream_layers = layers

    def finish_fetch(self, job: J) -> None:
        """Notes that the link before has committed."""
        job.fetched = True

    def finish_load(self, job: J, end: int) -> None:
        """Notes that the store has filled the slot up to `end`, which may fall short."""
        assert job.lease
        job.lease.cached = end
        job.stored_end = end
        job.begin = max(end, job.upstream_end)
        if job.lease.states:
            job.lease.states.begin_at(job.begin)
        self._plan(self.jobs)

    def finish(self, job: J) -> None:
        """Caches the prefix of a pass that has ended. It keeps its slot until it is removed."""
        assert job.lease
        self.slots.insert_prefix(job.lease, job.keys)
        job.computed = True
        if job in self.paused:
            self._drop(job)
        self._plan(self.jobs)

    def fail(self, job: J, reason: str) -> None:
        """Stops a pass for good. It keeps its slot until it is removed, and leads no other."""
        job.failure = reason
        if job in self.paused:
            self._drop(job)
        self._plan(self.jobs)

    def remove(self, job: J) -> None:
        """Removes a job whose caller has gone. A pass in progress pauses, since a retry is likely.

        One that is fetching leads no other, because its call to the link before has ended too.
        """
        if job.lease and job.keys and not (job.computed or job.loading or job.failure):
            self.paused = [*self.paused, job]
        elif job.lease:
            self.slots.free(job.lease)
        self._plan([each for each in self.jobs if each is not job])

    def expire(self, job: J) -> None:
        """Drops a paused pass, as soon as nothing follows it."""
        job.expired = True
        self._plan(self.jobs)

    def _begin(self, job: J) -> bool:
        """Gives the job a slot, at the cost of paused passes. Returns False if there is none."""
        # Where its cached KV ends, an earlier prompt has parted from it, and so may later ones.
        parting = held_blocks(job.keys, self.slots.cached_keys) * BLOCK_TOKENS
        lease = self.slots.allocate(len(job.tokens), job.keys)
        while lease is None:
            unwanted = self._unwanted()
            if not unwanted:
                return False
            self._drop(unwanted[0])
            lease = self.slots.allocate(len(job.tokens), job.keys)
        job.lease = lease
        job.begin = max(lease.cached, job.stored_end, job.upstream_end)
        job.leader = None
        if self.slots.states:
            prefix = job.keys[: lease.cached // BLOCK_TOKENS]
            end = len(job.tokens)
            lease.states = PassStates(self.slots.states, prefix, job.begin, end)
            if job.keys:
                forks = [parting, *job.fork_points]
                lease.states.reserve_snapshots(snapshot_positions(job.begin, end, forks))
            if lease.states.foreign:
                lease.slot.foreign_from = min(lease.slot.foreign_from, lease.cached - 1)
        self._plan(self.jobs)
        return True

    def _plan(self, jobs: list[J]) -> None:
        """Makes these the queue: finds each waiting job's prefix, and sorts them."""
        self.version += 1
        able = [*jobs, *(job for job in self.paused if not job.fetching)]
        passes = [job for job in able if job.lease and not (job.computed or job.failure)]
        for job in jobs:
            if not job.lease:
                self._plan_prefix(job, passes)
        self._sort(jobs)
        for job in self._unwanted():
            if job.expired:
                self._drop(job)

    def _sort(self, jobs: list[J]) -> None:
        cost = self.cost()
        self.jobs = self._shares.order(jobs, lambda job: job.rank(cost))

    def _plan_prefix(self, job: J, passes: list[J]) -> None:
        """Sets where the job will begin, and which of the passes it waits for."""
        supplied = max(job.stored_end, job.upstream_end) // BLOCK_TOKENS
        cached = max(self.slots.match_prefix(job.keys), supplied)
        candidates = [other for other in passes if not (job.feeds_link and other.fetching)]
        blocks, leader = find_leader(job.keys, len(job.tokens), cached, candidates)
        if leader and leader.lease and leader.lease.states:
            blocks = max(resumable_blocks(blocks, leader.lease.states.snapshots), cached)
        job.begin = max(blocks * BLOCK_TOKENS, job.upstream_end)
        job.leader = leader if blocks > cached else None

    def _unwanted(self) -> list[J]:
        """Lists the paused passes that no job follows."""
        return [job for job in self.paused if all(each.leader is not job for each in self.jobs)]

    def _drop(self, job: J) -> None:
        assert job.lease
        self.version += 1
        self.paused = [each for each in self.paused if each is not job]
        self.slots.free(job.lease)
