"""SIGTERM or SIGINT drains a process, and a further SIGINT cuts the drain short.

A further SIGTERM does not: a supervisor may send it to a whole group, whose leader passes it on.
"""

import asyncio
import contextlib
import logging
import os
import signal
import time
from collections.abc import Callable

from kvrelay.internal.host import awake

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.02
_UNWIND_SECONDS = 0.5
_HANGUP_SECONDS = 2.0  # from the closing of a terminal to the SIGHUP that its shell passes on


class StopSignals:
    def __init__(self) -> None:
        self._stop = asyncio.Event()
        self._hurry = False
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._receive, number)

    async def wait(self) -> None:
        await self._stop.wait()

    async def let_finish(self, open_requests: Callable[[], int], seconds: float) -> None:
        """Returns when no request is open, when the time is up, or at a SIGINT."""
        if count := open_requests():
            log.info("Draining: up to %g s for %d open. SIGINT stops now.", seconds, count)
        await wait_until(lambda: not open_requests() or self._hurry, seconds)

    def _receive(self, number: int) -> None:
        if self._stop.is_set() and number == signal.SIGINT:
            self._hurry = True
        self._stop.set()


class Hangups:
    """Remembers a SIGHUP, which asks for a reload. One from a terminal that closes is a SIGTERM.

    A process that was disowned outlives its terminal, and a later SIGHUP is a reload again.
    """

    def __init__(self) -> None:
        self._received = False
        self._terminals = [descriptor for descriptor in (0, 1, 2) if os.isatty(descriptor)]
        self._terminal_seen_at = time.monotonic()
        signal.signal(signal.SIGHUP, self._receive)

    def take(self) -> bool:
        """Returns whether one has come since the last call. Call it often."""
        self._watch_terminal()
        if not self._received:
            return False
        self._received = False
        return True

    def _watch_terminal(self) -> None:
        if all(map(os.isatty, self._terminals)):
            self._terminal_seen_at = time.monotonic()
        elif time.monotonic() - self._terminal_seen_at > _HANGUP_SECONDS:
            self._terminals = []

    def _receive(self, *_: object) -> None:
        if all(map(os.isatty, self._terminals)):
            self._received = True
        else:
            signal.raise_signal(signal.SIGTERM)


async def wait_until(condition: Callable[[], bool], seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with awake.timeout(seconds):
            while not condition():  # noqa: ASYNC110 (only at shutdown, and nothing announces it)
                await asyncio.sleep(_POLL_SECONDS)


async def let_tasks_unwind() -> None:
    """Gives the loop's other tasks a moment to end.

    A stopped gRPC server has only cancelled its calls, and logs any that outlive the loop.
    """
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(others, timeout=_UNWIND_SECONDS)
