"""Child processes: started, restarted with backoff, and stopped in order."""

import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing import Pipe
from typing import Any, Self

from kvrelay.internal.host import awake
from kvrelay.internal.settings import CommonSettings
from launcher.arguments.flags import as_arguments, as_variables
from launcher.processes.orphans import PARENT_VARIABLE

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_EXIT_SECONDS = 8  # for all of them, after the router has drained
_PAUSE_SECONDS = (0.25, 16.0)  # before a restart. It doubles, unless the child had run steadily.
_STEADY_SECONDS = 60
_STOP_ORDER = ("router", "decode", "prefill")  # so that none sees what it depends on go away


class Child:
    """A process whose stdin is a socket to this one, over which they send Python objects."""

    def __init__(
        self, name: str, command: str, spawn: Callable[[int], subprocess.Popen[bytes]]
    ) -> None:
        """`spawn` takes the descriptor that is to be stdin."""
        self.name = name
        self.command = command
        self.latest: Any = None  # the last message of the running process
        self._spawn = spawn
        self._told: object = None
        self._started_at = time.monotonic()
        self._restart_at: float | None = None
        self._pause = 0.0
        self._start()

    @property
    def ending(self) -> str | None:
        """Says how the process has ended, if it has."""
        status = self.process.poll()
        return None if status is None else f"The {self.name} {describe_end(status)}"

    def tell(self, message: object) -> None:
        """Sends the message, unless it was the last one. A restarted process is told again."""
        if message != self._told:
            self._told = message
            with suppress(ConnectionError):  # it has ended
                self.link.send(message)

    def listen(self) -> None:
        with suppress(EOFError, OSError):
            while self.link.poll():
                self.latest = self.link.recv()

    def keep_running(self, model: str = "") -> None:
        """Restarts it after a pause, if it has ended. The warning names a node's `model`."""
        now = time.monotonic()
        if not self.ending:
            return
        if self._restart_at is None:
            steady = now - self._started_at > _STEADY_SECONDS
            shortest, longest = _PAUSE_SECONDS
            self._pause = shortest if steady else min(max(2 * self._pause, shortest), longest)
            self._restart_at = now + self._pause
            purpose = f", for {model}" if model else ""
            log.warning("%s. Starting it again in %g s%s", self.ending, self._pause, purpose)
        elif now >= self._restart_at:
            self._start_again()

    def _start_again(self) -> None:
        self._started_at = time.monotonic()
        self._restart_at = None
        try:
            self._start()
        except OSError as error:  # the old process stays, so this counts as another end
            log.warning("The %s cannot be started: %s", self.name, error.strerror)

    def _start(self) -> None:
        ours, theirs = Pipe()
        with theirs:
            self.process = self._spawn(theirs.fileno())
        self.link = ours
        self.latest = None
        told = self._told
        self._told = None
        self.tell(told)


class _Stop(Exception):
    pass


class Children:
    """Runs `kvrelay` subcommands, and stops them all when the block is left.

    SIGTERM or SIGINT leaves the block, at the next `pause`. Their handler must not raise: an
    exception inside Popen.poll can leave its lock held, and then every wait lasts for ever.

    Use it from the main thread: the kernel kills a child when the thread that started it ends.
    """

    def __init__(self, environment: Mapping[str, str], drain_seconds: float) -> None:
        self._environment = {**environment, PARENT_VARIABLE: str(os.getpid())}
        self._stop_seconds = drain_seconds + _EXIT_SECONDS
        self._children: list[Child] = []
        self._urgency = 0  # 1 once told to stop, and one more for each further Ctrl-C

    def __enter__(self) -> Self:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._receive)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        self._urgency = max(self._urgency, 1)
        for child in self._children:
            child.link.close()  # or it could block on a message that nobody reads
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
    ) -> Child:
        settings = replace(settings, supervised=True)

        def spawn(stdin: int) -> subprocess.Popen[bytes]:
            return subprocess.Popen(
                # -P, or a `router` or `engine` in the working directory would be imported.
                [sys.executable, "-P", "-m", "launcher", command, *as_arguments(settings)],
                env=self._environment | as_variables(settings) | dict(variables or {}),
                stdin=stdin,
                pass_fds=pass_fds,
                start_new_session=True,  # Ctrl-C reaches only the parent, which keeps the order
            )

        child = Child(name, command, spawn)
        self._children.append(child)
        return child

    def remove(self, child: Child) -> None:
        """Kills a child, if it has not ended, and forgets it."""
        child.process.kill()
        child.process.wait()
        child.link.close()
        self._children.remove(child)

    def pause(self) -> None:
        """Waits a moment. If this process has been told to stop, it leaves the block."""
        time.sleep(_POLL_SECONDS)
        if self._urgency:
            raise _Stop

    def _kill(self) -> None:
        for child in self._children:
            child.process.kill()
            child.process.wait()

    def _receive(self, number: int, _: object) -> None:
        if number == signal.SIGINT or not self._urgency:
            self._urgency += 1

    def _ask_to_stop(self, number: int, seconds: float, urgency: int) -> None:
        """Signals the children and waits for them, role by role, unless the urgency rises."""
        clock = awake.Clock()
        for command in _STOP_ORDER:
            children = [child for child in self._children if child.command == command]
            for child in children:
                child.process.send_signal(number)
            while not all(child.ending for child in children) and clock.now() < seconds:
                if self._urgency > urgency:
                    return
                time.sleep(_POLL_SECONDS / 10)


def describe_end(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"ended on signal {-status} ({signal.strsignal(-status)})"
