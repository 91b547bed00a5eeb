"""SIGTERM and SIGINT: the first drains a process, and the second cuts the drain short."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Callable

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.02


class StopSignals:
    def __init__(self) -> None:
        self._received = asyncio.Semaphore(0)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._received.release)

    async def wait(self) -> None:
        await self._received.acquire()

    async def let_finish(self, open_requests: Callable[[], int], seconds: float) -> None:
        """Returns when no request is open, when the time is up, or at the next signal."""
        if count := open_requests():
            log.info("Draining: up to %g s for %d open. Signal again to stop now.", seconds, count)
        await wait_until(lambda: not open_requests() or not self._received.locked(), seconds)


async def wait_until(condition: Callable[[], bool], seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not condition():  # noqa: ASYNC110 (only at shutdown, and nothing announces it)
                await asyncio.sleep(_POLL_SECONDS)
