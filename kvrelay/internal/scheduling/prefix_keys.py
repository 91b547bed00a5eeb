"""Names for the prefixes of a prompt, by which nodes cache KV and routers find it."""

import threading
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256

from kvrelay.v1.node_pb2 import PrefixChanges

# What a key covers, a page of the paged cache, and the run that kernels take to be contiguous.
BLOCK_TOKENS = 32

Keys = Sequence[bytes]

_KEY_BYTES = 16


def block_keys(tokens: Sequence[int], salt: bytes, known: Keys = ()) -> list[bytes]:
    """A key for each whole block. Each depends on the salt and on every token up to its end."""
    keys = list(known)
    key = keys[-1] if keys else sha256(salt).digest()
    data = array("I", tokens[len(keys) * BLOCK_TOKENS :]).tobytes()
    size = 4 * BLOCK_TOKENS
    for end in range(size, len(data) + 1, size):
        key = sha256(key + data[end - size : end]).digest()[:_KEY_BYTES]
        keys.append(key)
    return keys


def held_blocks(keys: Keys, held: Container[bytes]) -> int:
    """How many of the keys are held. A cache that holds a key holds those before it."""
    if not keys or keys[0] not in held:
        return 0
    return bisect_left(keys, True, 1, key=lambda key: key not in held)


class HeldPrefixes:
    """The keys that a node holds. The compute thread changes them, and status streams watch."""

    def __init__(self) -> None:
        self._copies: Counter[bytes] = Counter()
        self._unsent: dict[object, set[bytes]] = {}  # by watcher, the keys that have come or gone
        self._lock = threading.Lock()

    def blocks_of(self, keys: Keys) -> int:
        return held_blocks(keys, self._copies)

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
                keys, self._unsent[changes] = self._unsent[changes], set()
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
