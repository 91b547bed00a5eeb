"""The one thread that owns a node's scheduler and runs its model.

The event loop never changes scheduler state. It submits commands, which run between two steps. So
nothing needs a lock, and memory is never freed under a step.
"""

import queue
from collections.abc import Callable
from typing import Protocol


class Cores(Protocol):
    def pin_caller(self) -> None: ...
    def rest(self) -> None: ...
    def width(self) -> int: ...


class ComputeThread:
    def __init__(self, step: Callable[[], bool], cores: Cores) -> None:
        """`step` does one short piece of work, and returns False if there was none to do."""
        self._step = step
        self.cores = cores
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._stopping = False

    def submit(self, command: Callable[[], None]) -> None:
        self._inbox.put(command)

    def stop(self) -> None:
        self._stopping = True
        self.submit(lambda: None)

    def run(self, after_commands: Callable[[], None]) -> None:
        self.cores.pin_caller()
        while not self._stopping:
            idle = not self._step()
            if idle:
                self.cores.rest()
            if idle or not self._inbox.empty():
                self._inbox.get()()
                while not self._inbox.empty():
                    self._inbox.get()()
                after_commands()
        self.cores.rest()
