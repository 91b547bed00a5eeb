"""Notices a compute thread that has work and gets nowhere. However long work takes is no fault."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from kvrelay.internal.node.compute_thread import ComputeThread

log = logging.getLogger(__name__)

STUCK_SECONDS = 6.0
LOOK_SECONDS = 0.5


class Watchdog:
    def __init__(self, compute: ComputeThread) -> None:
        self._compute = compute
        self._idle_looks = 0  # counted, not timed, so that a paused process does not wake up stuck

    @property
    def stuck(self) -> bool:
        return self._idle_looks * LOOK_SECONDS >= STUCK_SECONDS

    async def run(self, on_change: Callable[[], Awaitable[None]]) -> None:
        """Looks at the thread for ever, and calls `on_change` whenever `stuck` changes."""
        last = None
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            was_stuck = self.stuck
            progress = self._compute.progress()
            standing = progress is not None and progress == last
            self._idle_looks = self._idle_looks + 1 if standing else 0
            last = progress
            if self.stuck != was_stuck:
                log.warning("The compute thread %s", "is stuck" if self.stuck else "moves again")
                await on_change()
