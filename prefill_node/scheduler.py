"""Which pass gets a slot, and which runs next. No tensors."""

from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar


class Slots(Protocol):
    def acquire(self, tokens: int) -> int | None: ...
    def release(self, slot: int) -> None: ...


@dataclass(eq=False, kw_only=True)
class Job:
    tokens: list[int]
    # When it would end on an idle node. The earliest runs first, so a short prompt overtakes a long
    # one, and nothing that arrives after this time can hold the job up.
    due: float
    slot: int | None = None
    computed: bool = False  # it keeps its slot until its KV has been sent


J = TypeVar("J", bound=Job)


class Scheduler(Generic[J]):
    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self.jobs: list[J] = []  # by due time; replaced, never changed, as other threads read it

    def add(self, job: J) -> None:
        self.jobs = sorted([*self.jobs, job], key=lambda each: each.due)
        self._admit()

    def remove(self, job: J) -> None:
        self.jobs = [each for each in self.jobs if each is not job]
        if job.slot is not None:
            self._slots.release(job.slot)
        self._admit()

    def next_job(self) -> J | None:
        return next((job for job in self.jobs if job.slot is not None and not job.computed), None)

    def _admit(self) -> None:
        for job in self.jobs:
            if job.slot is None:
                job.slot = self._slots.acquire(len(job.tokens))
                if job.slot is None:
                    return  # later jobs must not take the room that this one waits for
