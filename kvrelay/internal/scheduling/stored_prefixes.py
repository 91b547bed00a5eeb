"""What routers know of a node's store on disk: which prefixes it has, and how fast they load.

A store may have millions of blocks. So its keys travel shortened and a few thousand at a time, and
a large store names only its landmarks, which are every eighth block of a prefix.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from kvrelay.internal.scheduling.cost import Cost
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS, Keys, held_blocks
from kvrelay.v1.node_pb2 import StoreStatus

_LANDMARK_BLOCKS = 8
_KEYS_PER_STATUS = 2048
# A load may take this much longer than computing. So short loads go on timing a slow disk.
_LOAD_SLACK_SECONDS = 0.5


def short_key(key: bytes) -> int:
    """Shortens a key for a status. Two that are alike cost a wrong prediction, and no more."""
    return int.from_bytes(key[:8], "little")


def snapshot_key(key: bytes) -> int:
    """Names the snapshot of recurrent state after a block: its short key with every bit flipped."""
    return short_key(key) ^ (1 << 64) - 1


def is_landmark(block_index: int) -> bool:
    return (block_index + 1) % _LANDMARK_BLOCKS == 0


def worth_loading(begin: int, end: int, token_seconds: float, cost: Cost) -> bool:
    """Says whether a node loads the stored positions [begin, end), or computes them again."""
    load_seconds = (end - begin) * token_seconds
    return end > begin and load_seconds <= cost.seconds(begin, end) + _LOAD_SLACK_SECONDS


class StoredKeys:
    """A node's side: the short keys that it announces. Any thread may use it."""

    def __init__(self) -> None:
        self._keys: set[int] = set()
        self._unsent: dict[object, set[int]] = {}  # by watcher, the keys that have come or gone
        self._lock = threading.Lock()

    def copy(self) -> set[int]:
        with self._lock:
            return set(self._keys)

    def update(self, added: Iterable[int] = (), removed: Iterable[int] = ()) -> None:
        with self._lock:
            changed = (set(added) - self._keys) | self._keys.intersection(removed)
            self._keys ^= changed
            for unsent in self._unsent.values():
                unsent ^= changed

    @contextmanager
    def watch(self) -> Iterator[Callable[[StoreStatus], bool]]:
        """Yields a function that writes the next changes into a status, and says if more wait."""

        def write_changes(status: StoreStatus) -> bool:
            with self._lock:
                for _ in range(min(len(unsent), _KEYS_PER_STATUS)):
                    key = unsent.pop()
                    changes = status.added if key in self._keys else status.removed
                    changes.append(key)
                return bool(unsent)

        with self._lock:
            unsent = set(self._keys)
            self._unsent[write_changes] = unsent
        try:
            yield write_changes
        finally:
            with self._lock:
                del self._unsent[write_changes]


class StoredPrefixes:
    """A router's side: one node's store, as its status stream has described it."""

    def __init__(self) -> None:
        self._keys: set[int] = set()
        self.token_seconds = 0.0  # to load one token's KV

    def __contains__(self, key: object) -> bool:
        return isinstance(key, bytes) and short_key(key) in self._keys

    def update(self, status: StoreStatus) -> None:
        self._keys.difference_update(status.removed)
        self._keys.update(status.added)
        self.token_seconds = status.load_token_seconds

    def match_prefix(self, keys: Keys) -> int:
        """Counts the leading blocks that are stored. A large store may have up to seven more."""
        if not self._keys:
            return 0
        landmarks = keys[_LANDMARK_BLOCKS - 1 :: _LANDMARK_BLOCKS]
        blocks = held_blocks(landmarks, self) * _LANDMARK_BLOCKS
        return blocks + held_blocks(keys[blocks : blocks + _LANDMARK_BLOCKS], self)

    def plan_load(
        self, keys: Keys, cached_blocks: int, cost: Cost, *, needs_snapshot: bool = False
    ) -> tuple[int, float]:
        """Returns the leading blocks that the node will have without computing, and the seconds
        to load those of them that are not in its memory."""
        blocks = self.match_prefix(keys)
        if needs_snapshot and blocks:
            blocks = self._last_snapshot(keys[: blocks + _LANDMARK_BLOCKS - 1], cached_blocks)
        begin = cached_blocks * BLOCK_TOKENS
        end = blocks * BLOCK_TOKENS
        if not worth_loading(begin, end, self.token_seconds, cost):
            return cached_blocks, 0.0
        return blocks, (end - begin) * self.token_seconds

    def _last_snapshot(self, keys: Keys, least: int) -> int:
        """Counts the blocks up to the last that has a stored snapshot, if they are over `least`."""
        counts = range(len(keys), least, -1)
        return next((n for n in counts if snapshot_key(keys[n - 1]) in self._keys), least)
