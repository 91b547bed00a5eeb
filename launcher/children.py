"""Child processes that never outlive their parent."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Self

from kvrelay.internal.errors import SetupError

_PARENT_VARIABLE = "_KVRELAY_PARENT_PID"
_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.1
_STOP_SECONDS = 8  # container runtimes kill after 10


def die_with_parent() -> None:
    """Called in a child: has the kernel kill it when its parent ends, in whatever way."""
    parent = os.environ.pop(_PARENT_VARIABLE, None)
    if parent is None:
        return
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)) != 0:
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_PDEATHSIG) failed")
    if os.getppid() != int(parent):  # it ended before the kernel was asked
        sys.exit(1)


class Children:
    """Runs `kvrelay` subcommands, and stops them all when the block is left.

    Use it from the main thread: the kernel kills a child when the thread that started it ends.
    """

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = {**environment, _PARENT_VARIABLE: str(os.getpid())}
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._ask_to_stop()
        finally:  # out of time, or a second Ctrl-C
            for process in self._processes.values():
                process.kill()
                process.wait()

    def start(self, name: str, arguments: Sequence[str], pass_fds: Sequence[int] = ()) -> None:
        self._processes[name] = subprocess.Popen(
            # -P, or a `router` or `engine` in the working directory would be imported.
            [sys.executable, "-P", "-m", "launcher", *arguments],
            env=self._environment,
            stdin=subprocess.DEVNULL,
            pass_fds=pass_fds,
            start_new_session=True,  # Ctrl-C reaches only the parent, which keeps the order
        )

    def watch(self) -> None:
        """Waits a moment, then raises SetupError if a child has ended."""
        time.sleep(_POLL_SECONDS)
        for name, process in self._processes.items():
            if (status := process.poll()) is not None:
                raise SetupError(f"The {name} {_describe_end(status)}, so the rest were stopped.")

    def _ask_to_stop(self) -> None:
        """The last to start is the first to stop, so none sees what it depends on go away."""
        deadline = time.monotonic() + _STOP_SECONDS
        for process in reversed(self._processes.values()):
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(deadline - time.monotonic())


def _describe_end(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"ended on signal {-status} ({signal.strsignal(-status)})"
