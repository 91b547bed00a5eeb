"""The one thread that owns a node's scheduler and runs its model.

The event loop never changes scheduler state. It submits commands, which run between two steps. So
nothing needs a lock, and memory is never freed under a step.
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


class ComputeThread:
    def __init__(self, step: Callable[[], bool], cores: Cores, tiles: Callable[[], int]) -> None:
        """`step` does one short piece of work, and returns False if there was none to do.

        `tiles` counts the work inside steps, which on a large model take many seconds.
        """
        self._step = step
        self._tiles = tiles
        self._turns = 0
        self._resting = False
        self.cores = cores
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._stopping = False

    def submit(self, command: Callable[[], None]) -> None:
        self._inbox.put(command)

    def move_to(self, cpus: Sequence[int]) -> None:
        self.submit(lambda: self.cores.assign(cpus))

    def progress(self) -> tuple[int, int] | None:
        """Keeps changing while work gets done. None if there is nothing to do."""
        return None if self._resting and self._inbox.empty() else (self._turns, self._tiles())

    def stop(self) -> None:
        self._stopping = True
        self.submit(lambda: None)

    def run(self, after_commands: Callable[[], None]) -> None:
        self.cores.pin_caller()
        while not self._stopping:
            self._turns += 1
            self._resting = idle = not self._step()
            if idle:
                self.cores.rest()
            if idle or not self._inbox.empty():
                command = self._inbox.get()
                self._resting = False
                command()
                while not self._inbox.empty():
                    self._inbox.get()()
                after_commands()
        self.cores.rest()
