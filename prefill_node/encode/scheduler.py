"""Which inputs are packed into a batch, and which batch runs next. No tensors.

Calls wait in the order of prompts, but for one rule. A call of an old ingest would outrank a new
query, since waiting counts in its favour. So a tenant's queries have a share of the time of their
own, as if they were another tenant's, and they interrupt a batch of bulk work between two pieces.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from kvrelay.internal.scheduling.cost import Cost
from kvrelay.internal.scheduling.fair_share import ComputeShares
from kvrelay.internal.scheduling.queueing import Rank, after_running, rank

QUERY_TOKENS = 256  # a request with no more left is a query
_MAX_BATCHES = 4  # of queries, and of bulk work, that are under way. Each holds its activations


@dataclass(eq=False, kw_only=True)
class Job:
    """A call as the scheduler sees it."""

    request_id: str = ""
    lengths: Sequence[int]  # of its inputs
    request_tokens: int  # that the client's whole request has left
    waiting_since: float
    priority: int = 0
    key_digest: bytes = b""  # of its API key
    packed: int = 0  # its leading inputs that have been put into batches
    finished: int = 0  # how many of those are done

    @property
    def is_query(self) -> bool:
        return self.request_tokens <= QUERY_TOKENS

    @property
    def tenant(self) -> bytes:
        """Whose share of the time it runs on."""
        return self.key_digest + bytes([self.is_query])

    def seconds_left(self, cost: Cost) -> float:
        return seconds_of(self.lengths[self.finished :], cost)

    def rank(self, cost: Cost) -> Rank:
        return rank(self.priority, cost.linear * self.request_tokens, self.waiting_since)


J = TypeVar("J", bound=Job)


@dataclass(eq=False)
class Batch(Generic[J]):
    parts: dict[J, range]  # each job's inputs, in the order of the batch's rows
    tokens: int

    @property
    def lead(self) -> J:
        """The job that it was begun for."""
        return next(iter(self.parts))


def seconds_of(lengths: Sequence[int], cost: Cost) -> float:
    """Predicts the time that inputs add to their batches."""
    return sum(length * (cost.linear + cost.squared * length) for length in lengths)


class Scheduler(Generic[J]):
    def __init__(self, batch_tokens: int, batch_inputs: int, cost: Callable[[], Cost]) -> None:
        """A batch has at most so many tokens and inputs, unless it is one longer input."""
        self.cost = cost
        self.version = 0  # grows whenever a job comes, goes or begins
        self.jobs: list[J] = []  # in the order of running
        self.batches: list[Batch[J]] = []  # under way
        self._batch_tokens = batch_tokens
        self._batch_inputs = batch_inputs
        self._shares = ComputeShares()

    def add(self, job: J) -> None:
        self._requeue([*self.jobs, job])

    def remove(self, job: J) -> None:
        """Removes a job whose caller has gone, and any batch that no other job needs."""
        self._requeue([each for each in self.jobs if each is not job])
        waiting = set(self.jobs)
        self.batches = [each for each in self.batches if not waiting.isdisjoint(each.parts)]

    def next_batch(self) -> Batch[J] | None:
        """Picks the batch to run a piece of, and packs it if it is new."""
        if not self.jobs:
            return None
        job = self.jobs[0]
        if batch := self._awaited_by(job) or self._in_the_way_of(job):
            return batch
        self.batches.append(self._pack(job))
        self.version += 1
        return self.batches[-1]

    def charge(self, batch: Batch[J], seconds: float, now: float) -> None:
        """Divides the time of a piece among the batch's jobs, by their tokens.

        If it ran in another job's turn, that one's share pays. Otherwise it would keep the turn.
        """
        first = self.jobs[0]
        for job, inputs in batch.parts.items():
            own = seconds * sum(job.lengths[inputs.start : inputs.stop]) / batch.tokens
            job.waiting_since = after_running(job.waiting_since, own, now)
            self._shares.charge(job if first in batch.parts else first, own)
        if self._shares.is_shared:
            self._sort(self.jobs)

    def finish(self, batch: Batch[J]) -> list[J]:
        """Ends a batch, and returns the jobs that it has completed."""
        self.batches.remove(batch)
        for job, inputs in batch.parts.items():
            job.finished += len(inputs)
        completed = [job for job in self.jobs if job.finished == len(job.lengths)]
        self._requeue([job for job in self.jobs if job.finished < len(job.lengths)])
        return completed

    def _awaited_by(self, job: J) -> Batch[J] | None:
        """Returns a batch that has some of the job's inputs, or else one that it lets finish.

        Within a share, only a long input is interrupted.
        """
        own = [batch for batch in self.batches if job in batch.parts]
        of_its_share = [
            batch
            for batch in self.batches
            if (batch.lead.priority, batch.lead.tenant) == (job.priority, job.tenant)
            and not self._is_long(batch.tokens)
        ]
        return next(iter(own or of_its_share), None)

    def _in_the_way_of(self, job: J) -> Batch[J] | None:
        """Returns a batch that must end before the job's may begin, and so runs in its turn.

        That bounds the memory of the batches under way. Only one of them may be a long input.
        """
        if self._is_long(job.lengths[job.packed]):
            return next((batch for batch in self.batches if self._is_long(batch.tokens)), None)
        alike = [
            batch
            for batch in self.batches
            if batch.lead.is_query == job.is_query and not self._is_long(batch.tokens)
        ]
        return alike[0] if len(alike) >= _MAX_BATCHES else None

    def _pack(self, lead: J) -> Batch[J]:
        """Fills a batch from the lead's inputs, and then from those of jobs that are as urgent."""
        batch = Batch[J]({}, 0)
        inputs = 0
        others = (
            job
            for job in self.jobs
            if job is not lead and (job.priority, job.is_query) == (lead.priority, lead.is_query)
        )
        for job in (lead, *others):
            first = job.packed
            for length in job.lengths[first:]:
                if inputs == self._batch_inputs or (
                    inputs and self._is_long(batch.tokens + length)
                ):
                    break
                batch.tokens += length
                inputs += 1
                job.packed += 1
            if job.packed > first:
                batch.parts[job] = range(first, job.packed)
        return batch

    def _is_long(self, tokens: int) -> bool:
        return tokens > self._batch_tokens

    def _requeue(self, jobs: list[J]) -> None:
        self.version += 1
        self._sort(jobs)

    def _sort(self, jobs: list[J]) -> None:
        """Of two shares that have had equal time, the queries go first."""
        cost = self.cost()
        self.jobs = self._shares.order(jobs, lambda job: (not job.is_query, job.rank(cost)[1]))
