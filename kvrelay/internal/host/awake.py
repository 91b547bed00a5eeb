"""Deadlines that stand still while their process is frozen.

The monotonic clock runs on under SIGSTOP, `docker pause` or the move of a virtual machine. A
deadline on that clock would end work that was never given its time.
"""

import asyncio
import contextlib
import subprocess
import time
from collections.abc import AsyncIterator, Callable

TICK_SECONDS = 0.25
# A longer gap between two readings is a pause, and counts as this much.
_LONGEST_GAP_SECONDS = 2 * TICK_SECONDS


class Clock:
    """Seconds for which this process has run. It must be read at least once a tick."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._read_at = time.monotonic()

    def now(self) -> float:
        read_at = time.monotonic()
        self._seconds += min(read_at - self._read_at, _LONGEST_GAP_SECONDS)
        self._read_at = read_at
        return self._seconds

    async def run(self) -> None:
        """Reads the clock for ever, for an owner who does not."""
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.now()


class Timer:
    """Like the event loop's `call_later`, in running time."""

    def __init__(self, seconds: float, callback: Callable[[], object]) -> None:
        self._seconds = seconds
        self._callback = callback
        self._clock = Clock()
        self._handle = asyncio.get_running_loop().call_later(min(seconds, TICK_SECONDS), self._tick)

    def cancel(self) -> None:
        self._handle.cancel()

    def _tick(self) -> None:
        left = self._seconds - self._clock.now()
        if left > 0:
            loop = asyncio.get_running_loop()
            self._handle = loop.call_later(min(left, TICK_SECONDS), self._tick)
        else:
            self._callback()


@contextlib.asynccontextmanager
async def timeout(seconds: float | None) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, in running time."""
    async with asyncio.timeout(None) as limit:
        timer = None if seconds is None else Timer(seconds, lambda: limit.reschedule(0))
        try:
            yield
        finally:
            if timer:
                timer.cancel()


def run_process(command: list[str], seconds: float) -> subprocess.CompletedProcess[str]:
    """Like `subprocess.run` with captured text and a timeout, in running time."""
    clock = Clock()
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            while clock.now() < seconds:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    stdout, stderr = process.communicate(timeout=TICK_SECONDS)
                    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)
        finally:
            process.kill()
    raise subprocess.TimeoutExpired(command, seconds)
