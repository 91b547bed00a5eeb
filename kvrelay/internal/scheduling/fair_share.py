"""How a node shares itself among tenants within a priority. One tenant alone gets all of it.

A tenant is an API key, which a node knows only as a digest. Three rules share the node:

- Tenants take turns at admission, so each one's first request comes before anyone's second.
- A tenant that holds more than its share gives a place up to one that holds less.
- The tenant whose prompts have had the least time is computed next.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeVar

from kvrelay.internal.scheduling.queueing import Rank


class Request(Protocol):
    @property
    def priority(self) -> int: ...

    @property
    def tenant(self) -> bytes: ...


R = TypeVar("R", bound=Request)


def in_turns(requests: Iterable[R], admitted: Iterable[R] = ()) -> list[R]:
    """Sorts requests by priority and then by turn. Each tenant's own keep their order.

    The `admitted` ones have used up their tenants' first turns.
    """
    turns = Counter((each.priority, each.tenant) for each in admitted)

    def take_turn(request: R) -> tuple[int, int]:
        turns[request.priority, request.tenant] += 1
        return request.priority, turns[request.priority, request.tenant]

    return sorted(requests, key=take_turn)


def find_victim(waiter: R, admitted: Sequence[R], size: Callable[[R], int]) -> R | None:
    """Returns the request to preempt for one that finds no room, if its tenant is owed some.

    `admitted` is by seniority, and `size` is what a request takes of whatever has run out. The
    victim's tenant keeps at least as much as the waiter's will have, in size and in requests. So it
    can neither take the room back, nor return ahead of the waiter.
    """
    held: Counter[bytes] = Counter()
    for each in admitted:
        held[each.tenant] += size(each)
    count = Counter(each.tenant for each in admitted)
    juniors = {each.tenant: each for each in admitted}
    victims = (
        each
        for each in juniors.values()
        if each.priority >= waiter.priority
        and held[each.tenant] - size(each) >= held[waiter.tenant] + size(waiter)
        and count[each.tenant] - 1 >= count[waiter.tenant] + 1
    )
    return max(victims, key=lambda each: held[each.tenant], default=None)


class ComputeShares:
    """The seconds that each tenant's prompts have run, for as long as it has any."""

    def __init__(self) -> None:
        self._seconds: dict[tuple[int, bytes], float] = {}

    @property
    def is_shared(self) -> bool:
        return len(self._seconds) > 1

    def order(self, prompts: Sequence[R], rank: Callable[[R], Rank]) -> list[R]:
        """Returns all the prompts there are, in the order of running.

        A tenant that has just come starts level with the one that has had the least, so it can
        neither save time up nor be owed any.
        """
        present = {(each.priority, each.tenant) for each in prompts}
        seconds = {share: used for share, used in self._seconds.items() if share in present}
        least: dict[int, float] = {}
        for (priority, _), used in seconds.items():
            least[priority] = min(used, least.get(priority, used))
        self._seconds = {share: seconds.get(share, least.get(share[0], 0.0)) for share in present}
        return sorted(
            prompts,
            key=lambda each: (each.priority, self._seconds[each.priority, each.tenant], rank(each)),
        )

    def charge(self, prompt: Request, seconds: float) -> None:
        if (prompt.priority, prompt.tenant) in self._seconds:
            self._seconds[prompt.priority, prompt.tenant] += seconds


def shared_wait(own_seconds: float, others_seconds: Iterable[float]) -> float:
    """Predicts the time that other tenants take while one computes for `own_seconds`.

    `others_seconds` has the work of each other tenant of the same priority.
    """
    return sum(min(each, own_seconds) for each in others_seconds)
