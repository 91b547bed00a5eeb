"""Child processes: started, restarted with backoff, and stopped in order."""

import logging
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from kvrelay.internal.errors import SetupError
from kvrelay.internal.host import awake
from kvrelay.internal.settings import CommonSettings
from launcher.arguments.flags import as_arguments, as_variables
from launcher.processes.orphans import PARENT_VARIABLE

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_EXIT_SECONDS = 8  # for all of them, after the router has drained
_PAUSE_SECONDS = (0.25, 16.0)  # before a restart. It doubles, unless the child had run steadily.
_STEADY_SECONDS = 60


class _Child:
    def __init__(self, name: str, spawn: Callable[[], subprocess.Popen[bytes]]) -> None:
        self.name = name
        self.process = spawn()
        self._spawn = spawn
        self._started_at = time.monotonic()
        self._restart_at: float | None = None
        self._pause = 0.0

    def keep_running(self) -> None:
        now = time.monotonic()
        status = self.process.poll()
        if status is None:
            return
        if self._restart_at is None:
            steady = now - self._started_at > _STEADY_SECONDS
            shortest, longest = _PAUSE_SECONDS
            self._pause = shortest if steady else min(max(2 * self._pause, shortest), longest)
            self._restart_at = now + self._pause
            ending = describe_end(status)
            log.warning("The %s %s. Starting it again in %g s", self.name, ending, self._pause)
        elif now >= self._restart_at:
            self.start_again()

    def start_again(self) -> None:
        self._started_at = time.monotonic()
        self._restart_at = None
        try:
            self.process = self._spawn()
        except OSError as error:  # the old process stays, so this counts as another end
            log.warning("The %s cannot be started: %s", self.name, error.strerror)


class _Stop(Exception):
    pass


class Children:
    """Runs `kvrelay` subcommands, and stops them all when the block is left.

    SIGTERM or SIGINT leaves the block, at the next `watch`. Their handler must not raise: an
    exception inside Popen.poll can leave its lock held, and then every wait lasts for ever.

    Use it from the main thread: the kernel kills a child when the thread that started it ends.
    """

    def __init__(self, environment: Mapping[str, str], drain_seconds: float) -> None:
        self._environment = {**environment, PARENT_VARIABLE: str(os.getpid())}
        self._stop_seconds = drain_seconds + _EXIT_SECONDS
        self._children: list[_Child] = []
        self._urgency = 0  # 1 once told to stop, and one more for each further Ctrl-C

    def __enter__(self) -> Self:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._receive)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        self._urgency = max(self._urgency, 1)
        self._ask_to_stop(signal.SIGTERM, self._stop_seconds, urgency=1)
        if self._urgency > 1:  # open streams are still told why they end
            self._ask_to_stop(signal.SIGINT, _EXIT_SECONDS, urgency=2)
        self._kill()
        return kind is _Stop

    def start(
        self,
        name: str,
        command: str,
        settings: CommonSettings,
        pass_fds: Sequence[int] = (),
        variables: Mapping[str, str] | None = None,
    ) -> None:
        def spawn() -> subprocess.Popen[bytes]:
            return subprocess.Popen(
                # -P, or a `router` or `engine` in the working directory would be imported.
                [sys.executable, "-P", "-m", "launcher", command, *as_arguments(settings)],
                env=self._environment | as_variables(settings) | dict(variables or {}),
                stdin=subprocess.DEVNULL,
                pass_fds=pass_fds,
                start_new_session=True,  # Ctrl-C reaches only the parent, which keeps the order
            )

        self._children.append(_Child(name, spawn))

    def watch(self) -> None:
        """Waits a moment, then raises SetupError if a child has ended."""
        self._pause()
        for child in self._children:
            status = child.process.poll()
            if status is not None:
                ending = describe_end(status)
                raise SetupError(f"The {child.name} {ending}, so the rest were stopped.")

    def keep_running(self, seconds: float = math.inf) -> None:
        """Restarts each child that ends, for so long."""
        clock = awake.Clock()
        while clock.now() < seconds:
            self._pause()
            for child in self._children:
                child.keep_running()

    def restart_all(self) -> None:
        """Stops every child, and then starts them all again."""
        self._ask_to_stop(signal.SIGTERM, self._stop_seconds, urgency=0)
        self._pause()
        self._kill()
        for child in self._children:
            child.start_again()

    def _kill(self) -> None:
        for child in self._children:
            child.process.kill()
            child.process.wait()

    def _receive(self, number: int, _: object) -> None:
        if number == signal.SIGINT or not self._urgency:
            self._urgency += 1

    def _pause(self) -> None:
        time.sleep(_POLL_SECONDS)
        if self._urgency:
            raise _Stop

    def _ask_to_stop(self, number: int, seconds: float, urgency: int) -> None:
        """Signals the children and waits for each, unless the urgency rises.

        The last to start is the first to stop, so none sees what it depends on go away.
        """
        clock = awake.Clock()
        for child in reversed(self._children):
            child.process.send_signal(number)
            while child.process.poll() is None and clock.now() < seconds:
                if self._urgency > urgency:
                    return
                time.sleep(_POLL_SECONDS / 10)


def describe_end(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"ended on signal {-status} ({signal.strsignal(-status)})"
