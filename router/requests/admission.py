"""Bounds the requests that a router has open, and so its memory."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from router.errors import Overloaded, TooLarge
from router.settings import RouterSettings

# All open requests together may be as large as so many of the largest.
_LARGEST_BODIES = 32
_LARGE_BYTES = 1 << 20
_PAUSE_SECONDS = 0.05


class Admission:
    def __init__(self, settings: RouterSettings) -> None:
        self.open_requests = 0
        self._open_bytes = 0
        self._max_requests = settings.max_concurrent_requests
        self._max_body_bytes = settings.max_body_bytes
        self._large_body_lock = asyncio.Lock()

    def check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            raise TooLarge(
                f"The body is larger than this server's limit of {self._max_body_bytes} bytes.",
                code="body_too_large",
            )

    @contextmanager
    def admit(self) -> Iterator[Callable[[int], None]]:
        """Holds a request's place for the block. Yields a function that counts its bytes."""
        size = 0

        def count(more: int) -> None:
            nonlocal size
            self.check_size(size + more)
            if self._open_bytes + more > _LARGEST_BODIES * self._max_body_bytes:
                raise _full("too many large requests")
            size += more
            self._open_bytes += more

        if self.open_requests >= self._max_requests:
            raise _full(f"its limit of {self._max_requests} requests")
        self.open_requests += 1
        try:
            yield count
        finally:
            self.open_requests -= 1
            self._open_bytes -= size

    @contextmanager
    def admit_more(self, choices: int) -> Iterator[None]:
        """Holds places for a request's further choices, each as much work as another request."""
        if self.open_requests + choices > self._max_requests:
            raise _full(f"too much of its limit of {self._max_requests} requests")
        self.open_requests += choices
        try:
            yield
        finally:
            self.open_requests -= choices

    @asynccontextmanager
    async def parsing_turn(self, size: int) -> AsyncIterator[None]:
        """Lets large requests be parsed one by one, with a pause before each.

        Parsing holds the GIL, and the pause lets open streams move.
        """
        if size < _LARGE_BYTES:
            yield
            return
        async with self._large_body_lock:
            await asyncio.sleep(_PAUSE_SECONDS)
            yield


def _full(what: str) -> Overloaded:
    return Overloaded(f"The router has {what} open.", code="queue_full", retry_seconds=1)
