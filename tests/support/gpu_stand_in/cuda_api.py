"""As much of `torch.cuda` as Device uses, on the CPU, so that the GPU's path is tested without one.

Work is done at once, so this shows nothing about races or speed. But a graph replays the launches
that it recorded with the arguments that they had, as a real one does.
"""

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace

import numpy as np

from kvrelay.internal.host.cgroup import free_memory_bytes


class Stream:
    def record_event(self) -> "Stream":
        return self

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class CUDAGraph:
    def __init__(self) -> None:
        self.work: list[Callable[[], object]] = []

    def replay(self) -> None:
        for each in self.work:
            submit(each)


_capturing: list[CUDAGraph] = []
current_stream, stream, graph_pool_handle = Stream, contextlib.nullcontext, object


@contextlib.contextmanager
def graph(
    recording: CUDAGraph, pool: object, stream: Stream, capture_error_mode: str
) -> Iterator[None]:
    _capturing.append(recording)
    try:
        yield
    finally:
        _capturing.pop()


def submit(work: Callable[[], object]) -> None:
    if _capturing:
        _capturing[-1].work.append(work)
    else:
        with np.errstate(all="ignore"):  # masked lanes hold anything
            work()


def get_device_properties(index: int) -> SimpleNamespace:
    return SimpleNamespace(name="the CPU, standing in for a GPU", multi_processor_count=1)


def empty_cache() -> None:
    pass


def memory_reserved() -> int:
    return 0


def mem_get_info() -> tuple[int, int]:
    free = free_memory_bytes()
    return free, free
