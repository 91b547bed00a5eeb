"""Starts paced nodes from a process that has imported torch already, which is most of a start."""

import multiprocessing
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.support.faults import paced_node

_CONTEXT = multiprocessing.get_context("forkserver")


class Forked:
    """The part of Popen that a cluster uses."""

    def __init__(self, words: list[str], log: Path) -> None:
        self.args = words
        _CONTEXT.set_forkserver_preload(["prefill_node.server", "decode_node.server", __name__])
        self._process = _CONTEXT.Process(target=_run, args=(words, log))
        self._process.start()

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self) -> int | None:
        self._process.join()
        return self.poll()

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        self._process.kill()

    def send_signal(self, number: int) -> None:
        if self._process.pid and self.poll() is None:
            os.kill(self._process.pid, number)


@contextmanager
def launch_forked(words: list[str], log: Path) -> Iterator[Forked]:
    process = Forked(words, log)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def _run(words: list[str], log: Path) -> None:
    with log.open("a") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
    sys.argv = ["kvrelay", *words]
    paced_node.main()
