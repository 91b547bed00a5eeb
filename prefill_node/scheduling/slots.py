"""Who holds which slot of the static cache, and which prefixes the slots are. No tensors."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field

from engine.kv.state_pool import StatePool
from kvrelay.internal.scheduling.prefix_cache import CachedKeys, PrefixCache
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS, Keys, held_blocks
from kvrelay.internal.scheduling.windows import Windows
from prefill_node.scheduling.states import SLOTS_PER_PASS, PassStates

# A prompt overwrites the end of a cached one, and saves a copy, if that end is at most this share
# of what they have in common: the last question about a document, say.
_OVERWRITE_SHARE = 1 / 32


_NOWHERE = sys.maxsize


@dataclass(eq=False)
class Unsaved:
    """The leading blocks of a slot that the store's thread has yet to write.

    The compute thread lowers `blocks` before any of them changes. The other sets `is_done`.
    """

    slot: int
    blocks: int
    is_done: bool = False

    def __bool__(self) -> bool:
        return self.blocks > 0 and not self.is_done


@dataclass(eq=False)
class Slot:
    index: int
    tokens: int = 0  # the room that it takes
    keys: Keys = ()  # of its complete blocks
    users: int = 0
    foreign_from: int = _NOWHERE  # from this position on, it rests on KV of another precision
    saves: list[Unsaved] = field(default_factory=list)

    @property
    def is_unsaved(self) -> bool:
        return any(self.saves)

    def starts_with(self, keys: Keys) -> bool:
        return len(self.keys) >= len(keys) and self.keys[len(keys) - 1] == keys[-1]


@dataclass(eq=False)
class Lease:
    """A pass's hold on a slot."""

    slot: Slot
    cached: int  # leading tokens that need no compute
    source: Slot | None = None  # has those tokens, until they have been copied
    states: PassStates | None = None  # if the model has recurrent layers


class SlotPool(PrefixCache[Lease]):
    """Its room is counted in tokens. A slot keeps every position of every layer, windowed or not,
    so that any prefix of it can be used. With recurrent layers, any that ends in a snapshot."""

    def __init__(
        self,
        count: int,
        total_tokens: int,
        truncate: Callable[[int, int], None],
        states: StatePool | None = None,
    ) -> None:
        """`truncate(slot, tokens)` frees the memory past those tokens."""
        self.total_tokens = total_tokens
        self.cached_keys = CachedKeys()
        self.states = states
        self._truncate = truncate
        self._empty = [Slot(index) for index in reversed(range(count))]
        self._used: list[Slot] = []  # the longest unused first
        # Evicted before they were saved. They keep their memory until a pass needs it.
        self.lingering: list[Slot] = []

    @property
    def used_tokens(self) -> int:
        return sum(slot.tokens for slot in self._used)

    def match_prefix(self, keys: Keys) -> int:
        if self.states:
            return Windows.of_state().usable_blocks(keys, self.cached_keys, self.states.cached_keys)
        return held_blocks(keys, self.cached_keys)

    def insert_prefix(self, holding: Lease, keys: Keys) -> None:
        slot = holding.slot
        if len(keys) > len(slot.keys):
            self.cached_keys.add(keys[len(slot.keys) :])
            slot.keys = keys
        if holding.states:
            holding.states.insert_snapshots(keys, slot.foreign_from)

    def evict(self, room: int, *, slots: int = 0, keep: Slot | None = None) -> bool:
        """It also leaves `slots` slots empty, and spares the slot `keep`."""
        idle = [slot for slot in self._used if not slot.users and slot is not keep]
        lacking = self.used_tokens + room - self.total_tokens
        if lacking > sum(slot.tokens for slot in idle) or slots > self._num_vacant + len(idle):
            return False
        for slot in idle:
            if lacking <= 0 and slots <= self._num_vacant:
                break
            lacking -= slot.tokens
            self._clear(slot)
        return True

    def allocate(self, tokens: int, keys: Keys) -> Lease | None:
        """Leases a slot for a prompt, with its longest cached prefix. None if there is no room."""
        if self.states and self.states.num_free < SLOTS_PER_PASS:
            return None
        shared = keys[: self.match_prefix(keys)]
        cached = len(shared) * BLOCK_TOKENS
        source = self._slot_with(shared)
        if source and cached == tokens:  # it only reads
            source.users += 1
            return Lease(source, cached)

        idle = source is not None and not source.users
        cheap = source and len(source.keys) - len(shared) <= len(shared) * _OVERWRITE_SHARE
        if not (idle and cheap) and self.evict(tokens, slots=1, keep=source):
            return self._lease_vacant(tokens, cached, source)

        # To overwrite it would lose more that is not saved yet than the shared prefix saves.
        is_precious = source and source.is_unsaved and len(source.keys) > 2 * len(shared)
        if idle and is_precious and self.evict(tokens, slots=1):
            return self._lease_vacant(tokens, 0, None)

        if source and idle and self.evict(tokens - source.tokens, keep=source):  # it overwrites
            self._cut(source, len(shared), tokens)
            source.users = 1
            return Lease(source, cached)
        return None

    def free_source(self, lease: Lease) -> None:
        """Lets go of the slot from which the cached prefix has been copied."""
        if lease.source:
            self._let_go(lease.source)
            lease.source = None

    def free(self, lease: Lease) -> None:
        """Ends the lease. What it has inserted stays cached."""
        self.free_source(lease)
        self._let_go(lease.slot)
        if lease.states:
            lease.states.free()

    def begin_save(self, lease: Lease, blocks: int) -> Unsaved:
        """Notes that the store will write the slot's first blocks, but for any foreign ones."""
        slot = lease.slot
        unsaved = Unsaved(slot.index, min(blocks, slot.foreign_from // BLOCK_TOKENS))
        slot.saves = [each for each in (*slot.saves, unsaved) if each]
        return unsaved

    def end_lingering(self, untouched_tokens: int) -> None:
        """Frees the lingering slots that are saved, and those for which there is no memory left.

        `untouched_tokens` is the room that passes have been given, and have not written yet.
        """
        room = self.total_tokens - self.used_tokens + untouched_tokens
        for slot in self.lingering[::-1]:
            if slot.is_unsaved and slot.tokens <= room:
                room -= slot.tokens
            else:
                self.lingering.remove(slot)
                self._vacate(slot)

    @property
    def _num_vacant(self) -> int:
        return len(self._empty) + len(self.lingering)

    def _lease_vacant(self, tokens: int, cached: int, source: Slot | None) -> Lease:
        if not self._empty:
            self._vacate(self.lingering.pop(0))
        slot = self._empty.pop()
        slot.tokens = tokens
        slot.users = 1
        self._used.append(slot)
        if source:
            source.users += 1
            if source.foreign_from < cached:
                slot.foreign_from = source.foreign_from
        return Lease(slot, cached, source)

    def _slot_with(self, keys: Keys) -> Slot | None:
        """Picks, of the slots with this prefix, the best one to write on."""
        holders = [slot for slot in self._used if keys and slot.starts_with(keys)]
        return min(holders, key=lambda slot: (slot.users > 0, len(slot.keys)), default=None)

    def _let_go(self, slot: Slot) -> None:
        """Takes a user off the slot. Of two idle slots that begin alike, only the longer stays."""
        slot.users -= 1
        if slot.users:
            return
        others = [other for other in self._used if other is not slot]
        self._used = [*others, slot]
        if not slot.keys or any(other.starts_with(slot.keys) for other in others):
            self._clear(slot)
            return
        self._cut(slot, len(slot.keys), len(slot.keys) * BLOCK_TOKENS)
        for other in others:
            if not other.users and slot.starts_with(other.keys):
                self._clear(other)

    def _clear(self, slot: Slot) -> None:
        self._used.remove(slot)
        self.cached_keys.remove(slot.keys)
        slot.keys = ()
        if slot.is_unsaved:
            self.lingering.append(slot)
        else:
            self._vacate(slot)

    def _vacate(self, slot: Slot) -> None:
        self._cut(slot, 0, 0)
        self._empty.append(slot)

    def _cut(self, slot: Slot, blocks: int, tokens: int) -> None:
        """Leaves a slot with its first blocks, in the room of `tokens`."""
        self.cached_keys.remove(slot.keys[blocks:])
        for unsaved in slot.saves:
            unsaved.blocks = min(unsaved.blocks, blocks)
        if slot.foreign_from >= blocks * BLOCK_TOKENS:
            slot.foreign_from = _NOWHERE
        if tokens < slot.tokens:
            self._truncate(slot.index, tokens)
        slot.keys = slot.keys[:blocks]
        slot.tokens = tokens
