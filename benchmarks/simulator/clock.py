"""Simulated time."""

import heapq
import itertools
from collections.abc import Callable


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()

    def at(self, when: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (max(when, self.now), next(self._order), event))

    def run(self, until: float) -> None:
        while self._events and self._events[0][0] <= until:
            self.now, _, event = heapq.heappop(self._events)
            event()


class Alarm:
    """One event that can be moved."""

    def __init__(self, clock: Clock, event: Callable[[], None]) -> None:
        self.when: float | None = None
        self._clock = clock
        self._event = event

    def set(self, when: float | None) -> None:
        self.when = when
        if when is not None:
            self._clock.at(when, lambda: self._ring(when))

    def _ring(self, when: float) -> None:
        if when == self.when:
            self.when = None
            self._event()
