"""Lets API keys take turns at something of which there is little."""

import asyncio
from collections import Counter, deque


class Turns:
    """A semaphore that goes round the waiting keys, and never gives one key its last seat."""

    def __init__(self, seats: int) -> None:
        self._seats = seats
        self._held: Counter[str] = Counter()
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}  # the next key is the first

    async def acquire(self, key: str) -> None:
        turn = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(key, deque()).append(turn)
        self._hand_out()
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # its turn came in the same instant
                self.release(key)
            raise

    def release(self, key: str) -> None:
        self._held -= Counter([key])
        self._hand_out()

    def _hand_out(self) -> None:
        while self._held.total() < self._seats:
            key = next((each for each in self._waiting if self._held[each] < self._seats - 1), None)
            if key is None:
                return
            queue = self._waiting.pop(key)
            turn = queue.popleft()
            if queue:
                self._waiting[key] = queue
            if not turn.cancelled():
                self._held[key] += 1
                turn.set_result(None)
