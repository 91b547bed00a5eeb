"""Caps a decoder's memory and CPU time, for a file that is costly in a way that no header shows.

Limits and signals belong to a whole process, so they apply only in a helper, on its main thread.
"""

import resource
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from router.errors import MediaTooLarge


class _OutOfTime(BaseException):
    """Is no Exception, so that a decoder cannot take it for a fault in the file, and go on."""


class Caps:
    def __init__(self, what: str, *, memory_bytes: int, cpu_seconds: float) -> None:
        """`memory_bytes` are beyond what the process has now. Each block gets `cpu_seconds`."""
        self._what = what
        self._data_limit = _data_bytes() + memory_bytes
        self._cpu_seconds = cpu_seconds

    @contextmanager
    def enforced(self) -> Iterator[None]:
        """Raises MediaTooLarge if the block needs more."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        try:
            with _memory_limit(self._data_limit), _time_limit(self._cpu_seconds):
                yield
        except MemoryError:
            raise MediaTooLarge(f"{self._what} would take too much memory to decode.") from None
        except _OutOfTime:
            message = f"{self._what} would take over {self._cpu_seconds:g} s to decode."
            raise MediaTooLarge(message) from None


def _data_bytes() -> int:
    pages = Path("/proc/self/statm").read_text().split()[5]
    return int(pages) * resource.getpagesize()


@contextmanager
def _memory_limit(limit: int) -> Iterator[None]:
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    lower = limit if soft == resource.RLIM_INFINITY else min(limit, soft)
    resource.setrlimit(resource.RLIMIT_DATA, (lower, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Raises _OutOfTime in the block. A C call that goes on for as long again kills the process."""

    def interrupt(*_: object) -> None:
        raise _OutOfTime

    signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_VIRTUAL, 2 * seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.setitimer(signal.ITIMER_PROF, 0)
