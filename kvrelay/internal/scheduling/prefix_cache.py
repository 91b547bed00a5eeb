"""What the paged and the static cache both do with prefixes, and how routers learn of them."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar

from kvrelay.internal.scheduling.prefix_keys import Keys
from kvrelay.v1.node_pb2 import PrefixChanges

# What a request holds of a cache: a table of pages, or the lease of a slot.
Holding = TypeVar("Holding", contravariant=True)


class PrefixCache(Protocol[Holding]):
    """KV that outlives its request, so that a prompt which begins alike need not compute it."""

    def match_prefix(self, keys: Keys) -> int:
        """Returns how many leading blocks a prompt can take from the cache. Changes nothing.

        They are not pinned, so the answer holds only until something is evicted.
        """

    def insert_prefix(self, holding: Holding, keys: Keys) -> None:
        """Publishes the leading blocks of `holding`, whose KV is complete, under `keys`.

        From then on they are read-only. They outlast their holder until they are evicted.
        """

    def evict(self, room: int) -> bool:
        """Drops prefixes that nobody holds, the least recently used first, until `room` is vacant.

        Room is in the cache's own unit, pages or tokens. If so much cannot be had, it drops
        nothing and returns False.
        """


class CachedKeys:
    """The keys in a node's cache. The compute thread changes them, and status streams watch."""

    def __init__(self) -> None:
        self._copies: Counter[bytes] = Counter()
        self._unsent: dict[object, set[bytes]] = {}  # by watcher, the keys that have come or gone
        self._lock = threading.Lock()

    def __contains__(self, key: object) -> bool:
        return key in self._copies

    def add(self, keys: Iterable[bytes]) -> None:
        with self._lock:
            for key in keys:
                self._copies[key] += 1
                if self._copies[key] == 1:
                    self._toggle(key)

    def remove(self, keys: Iterable[bytes]) -> None:
        with self._lock:
            for key in keys:
                self._copies[key] -= 1
                if not self._copies[key]:
                    del self._copies[key]
                    self._toggle(key)

    @contextmanager
    def watch(self) -> Iterator[Callable[[], PrefixChanges]]:
        """Yields a function that gives the changes since its last call, and at first every key."""

        def changes() -> PrefixChanges:
            with self._lock:
                keys = self._unsent[changes]
                self._unsent[changes] = set()
                added = {key for key in keys if key in self._copies}
            return PrefixChanges(added=added, removed=keys - added)

        with self._lock:
            self._unsent[changes] = set(self._copies)
        try:
            yield changes
        finally:
            with self._lock:
                del self._unsent[changes]

    def _toggle(self, key: bytes) -> None:
        # A key that came and went is no news, so a slow watcher costs bounded memory.
        for keys in self._unsent.values():
            keys.symmetric_difference_update((key,))
