"""A KV cache that every rank maps. So rank 0 sends, receives and evicts it as if it were alone."""

import mmap
import os
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from torch import Tensor

from engine.backends.ranks.link import Followers
from engine.kv.spec import CacheSpec
from engine.memory import Reservation


@dataclass(frozen=True)
class SharedCacheSpec(CacheSpec):
    followers: Followers

    def reserve(self, size: int, *, huge_pages: bool) -> Reservation:
        """Never in huge pages, each of which would hold the heads of several NUMA nodes."""
        memfd = os.memfd_create("kvrelay-kv")
        try:
            os.ftruncate(memfd, size)
            memory = _SharedMemory(size, memfd, self)
            self.followers.tell("map", name_of(memory.bytes), size, files=[memfd])
        finally:
            os.close(memfd)
        return memory


def name_of(kv: Tensor) -> int:
    """What the followers know a cache by."""
    return kv.data_ptr()


def when_freed(owner: object, call: Callable[..., None], *args: object) -> None:
    weakref.finalize(owner, call, *args).atexit = False


class _SharedMemory(Reservation):
    def __init__(self, size: int, memfd: int, spec: SharedCacheSpec) -> None:
        super().__init__(size, huge_pages=False, memfd=memfd)
        # The storage lasts as long as any view of it, which may be longer than this does.
        when_freed(self.bytes.untyped_storage(), spec.followers.tell, "free", name_of(self.bytes))
        self._layers = spec.layout.page_layers
        self._touchers = [
            ThreadPoolExecutor(1, initializer=os.sched_setaffinity, initargs=(0, cpus))
            for cpus in spec.followers.cpus
        ]

    def populate(self, start: int, size: int) -> None:
        """Touches one unit, each rank's part from its own CPUs, so that it lies beside them.

        Reading is enough to give shared memory a page.
        """
        shares = self.bytes[start : start + size].view(self._layers, len(self._touchers), -1)
        touches = [
            toucher.submit(shares[:, rank, :: mmap.PAGESIZE].sum)
            for rank, toucher in enumerate(self._touchers)
        ]
        for touch in touches:
            touch.result()
