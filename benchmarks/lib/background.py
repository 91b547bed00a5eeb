"""What runs beside a measurement: live chats, or a loop that takes a core."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

from benchmarks.lib.client import Arrivals, Server


class LiveChats(NamedTuple):
    arrivals: list[Arrivals]  # of each chat, so far
    calls: list[Future[Arrivals]]

    def any_has_ended(self) -> bool:
        return any(call.done() for call in self.calls)


@contextmanager
def live_chats(server: Server, prompts: Sequence[list[int]], tokens: int) -> Iterator[LiveChats]:
    """Streams an answer to each prompt, and hangs up at the block's end. Raises if one failed."""
    arrivals: list[Arrivals] = [[] for _ in prompts]
    stop = threading.Event()
    with ThreadPoolExecutor(len(prompts)) as pool:
        calls = [
            pool.submit(server.stream, prompt, tokens, into, stop)
            for prompt, into in zip(prompts, arrivals, strict=True)
        ]
        try:
            yield LiveChats(arrivals, calls)
        finally:
            stop.set()
    for call in calls:
        call.result()


@contextmanager
def busy_loop(cpu: int) -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            os.sched_setaffinity(process.pid, [cpu])
            yield
        finally:
            process.kill()
