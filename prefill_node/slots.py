"""Who holds which slot of the static cache, and which prefixes the slots are. No tensors."""

from collections.abc import Callable
from dataclasses import dataclass

from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS, HeldPrefixes, Keys

# A prompt overwrites the end of a cached one, and saves a copy, if that end is at most this share
# of what they have in common: the last question about a document, say.
_OVERWRITE_SHARE = 1 / 32


@dataclass(eq=False)
class Slot:
    index: int
    tokens: int = 0  # the room that it takes
    keys: Keys = ()  # of its complete blocks
    users: int = 0

    def starts_with(self, keys: Keys) -> bool:
        return len(self.keys) >= len(keys) and self.keys[len(keys) - 1] == keys[-1]


@dataclass(eq=False)
class Lease:
    slot: Slot
    cached: int  # leading tokens that need no compute
    source: Slot | None = None  # has those tokens, until they have been copied


class Slots:
    def __init__(self, count: int, total_tokens: int, truncate: Callable[[int, int], None]) -> None:
        """`truncate(slot, tokens)` frees the memory past those tokens."""
        self.total_tokens = total_tokens
        self.prefixes = HeldPrefixes()
        self._truncate = truncate
        self._empty = [Slot(index) for index in reversed(range(count))]
        self._used: list[Slot] = []  # the longest unused first

    @property
    def used_tokens(self) -> int:
        return sum(slot.tokens for slot in self._used.copy())  # other threads ask too

    def acquire(self, tokens: int, keys: Keys) -> Lease | None:
        """A slot for a prompt, with the longest cached prefix. None if there is no room now."""
        shared = keys[: self.prefixes.blocks_of(keys)]
        cached, source = len(shared) * BLOCK_TOKENS, self._holder_of(shared)
        if source and cached == tokens:
            source.users += 1
            return Lease(source, cached)
        reusable = source is not None and not source.users
        cheap = source and len(source.keys) - len(shared) <= len(shared) * _OVERWRITE_SHARE
        if not (reusable and cheap) and self._make_room(tokens, 1, keep=source):
            slot = self._empty.pop()
            self._used.append(slot)
            slot.tokens, slot.users = tokens, 1
            if source:
                source.users += 1
            return Lease(slot, cached, source)
        if source and reusable and self._make_room(tokens - source.tokens, 0, keep=source):
            self._cut(source, len(shared), tokens)
            source.users = 1
            return Lease(source, cached)
        return None

    def release_source(self, lease: Lease) -> None:
        if lease.source:
            self._let_go(lease.source)
            lease.source = None

    def publish(self, lease: Lease, keys: Keys) -> None:
        """The slot's KV is complete."""
        slot = lease.slot
        if len(keys) > len(slot.keys):
            self.prefixes.add(keys[len(slot.keys) :])
            slot.keys = keys

    def release(self, lease: Lease) -> None:
        self.release_source(lease)
        self._let_go(lease.slot)

    def _holder_of(self, keys: Keys) -> Slot | None:
        """Of the slots with this prefix, the best one to write on."""
        holders = [slot for slot in self._used if keys and slot.starts_with(keys)]
        return min(holders, key=lambda slot: (slot.users > 0, len(slot.keys)), default=None)

    def _make_room(self, tokens: int, slots: int, keep: Slot | None) -> bool:
        """Evicts idle slots, but only if that will be enough."""
        idle = [slot for slot in self._used if not slot.users and slot is not keep]
        lacking = self.used_tokens + tokens - self.total_tokens
        if lacking > sum(slot.tokens for slot in idle) or slots > len(self._empty) + len(idle):
            return False
        for slot in idle:
            if lacking <= 0 and slots <= len(self._empty):
                break
            lacking -= slot.tokens
            self._evict(slot)
        return True

    def _let_go(self, slot: Slot) -> None:
        slot.users -= 1
        if slot.users:
            return
        others = [other for other in self._used if other is not slot]
        self._used = [*others, slot]
        if not slot.keys or any(other.starts_with(slot.keys) for other in others):
            self._evict(slot)
            return
        self._cut(slot, len(slot.keys), len(slot.keys) * BLOCK_TOKENS)
        for other in others:
            if not other.users and slot.starts_with(other.keys):
                self._evict(other)

    def _evict(self, slot: Slot) -> None:
        self._cut(slot, 0, 0)
        self._used.remove(slot)
        self._empty.append(slot)

    def _cut(self, slot: Slot, blocks: int, tokens: int) -> None:
        """Leaves a slot with its first blocks, in the room of `tokens`."""
        self.prefixes.remove(slot.keys[blocks:])
        if tokens < slot.tokens:
            self._truncate(slot.index, tokens)
        slot.keys, slot.tokens = slot.keys[:blocks], tokens
