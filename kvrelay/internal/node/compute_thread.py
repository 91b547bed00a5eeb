"""The one thread that owns a node's scheduler and runs its model.

The event loop neither changes nor reads scheduler state. It submits commands, which run between two
steps, and it reads the snapshots that this thread publishes. So nothing needs a lock, and memory is
never freed under a step.
"""

import queue
from collections.abc import Callable, Sequence
from typing import Protocol


class Cores(Protocol):
    def pin_caller(self) -> None: ...
    def assign(self, own: Sequence[int], /) -> None: ...
    def pinned(self) -> list[int]: ...
    def rest(self) -> None: ...
    def width(self) -> int: ...


class Worker(Protocol):
    """What a compute thread drives."""

    def step(self) -> bool:
        """Does one short piece of work. Returns False if there was none to do."""

    def publish(self) -> None:
        """Publishes a snapshot of its state for the event loop."""


class ComputeThread:
    def __init__(self, worker: Worker, cores: Cores, tiles: Callable[[], int]) -> None:
        """`tiles` counts the work inside steps, which on a large model take many seconds."""
        self._worker = worker
        self._tiles = tiles
        self._turns = 0
        self._resting = False
        self.cores = cores
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._stopping = False

    def submit(self, command: Callable[[], None]) -> None:
        """Has the command run between two steps, after those that were submitted before."""
        self._inbox.put(command)

    def has_commands(self) -> bool:
        return not self._inbox.empty()

    def move_to(self, cpus: Sequence[int]) -> None:
        self.submit(lambda: self.cores.assign(cpus))

    def progress(self) -> tuple[int, int] | None:
        """Returns a value that keeps changing while work gets done, or None if there is none."""
        return None if self._resting and self._inbox.empty() else (self._turns, self._tiles())

    def stop(self) -> None:
        self._stopping = True
        self.submit(lambda: None)

    def run(self, after_commands: Callable[[], None]) -> None:
        """Runs steps and commands on the calling thread, until `stop`."""
        self.cores.pin_caller()
        while not self._stopping:
            self._turns += 1
            worked = self._worker.step()
            if not worked:
                self._worker.publish()
                self._resting = True
                self.cores.rest()
            if not worked or self.has_commands():
                self._run_commands()
                self._worker.publish()
                after_commands()
        self.cores.rest()

    def _run_commands(self) -> None:
        """Waits for a command, and runs all that have come."""
        command = self._inbox.get()
        self._resting = False
        command()
        while not self._inbox.empty():
            command = self._inbox.get()
            command()
