"""Who holds which slot of recurrent state, and which prefixes the slots are. No tensors."""

from collections import OrderedDict
from dataclasses import dataclass

from engine.graph.cache_layout import ZERO_STATE
from kvrelay.internal.scheduling.prefix_cache import CachedKeys


@dataclass(eq=False, slots=True)
class HeldState:
    """One use of a slot, from when it is taken until it is vacant again."""

    slot: int
    holders: int = 1
    key: bytes | None = None  # set while it is a snapshot: that of the block which it follows
    foreign: bool = False  # it rests on the work of a node of another precision
    provisional: bool = False  # its sequence will soon replace it, so it is not worth storing


class StatePool:
    """A state can be inserted under a key. Then it is a read-only snapshot, which any sequence may
    start from, and which stays after the last has gone, until its slot is needed."""

    def __init__(self, num_slots: int) -> None:
        self.num_slots = num_slots
        self.num_free = num_slots  # the snapshots that nobody holds included
        self.cached_keys = CachedKeys()
        self._untouched = ZERO_STATE + 1  # the slots from here on cost no memory yet
        self._empty: list[int] = []
        self._idle: OrderedDict[HeldState, None] = OrderedDict()  # the least recently used first
        self._snapshots: dict[bytes, HeldState] = {}

    def snapshot(self, key: bytes) -> HeldState | None:
        """Any thread may ask. A snapshot's slot does not change for as long as this returns it."""
        return self._snapshots.get(key)

    def allocate(self) -> HeldState:
        """Takes a slot. If none is vacant, it evicts the least recently used snapshot."""
        if not self.num_free:
            raise ValueError("no state slot is free")
        if not self._empty and self._untouched <= self.num_slots:
            self._empty.append(self._untouched)
            self._untouched += 1
        if not self._empty:
            self.evict(next(iter(self._idle)))
        self.num_free -= 1
        return HeldState(self._empty.pop())

    def pin(self, key: bytes) -> HeldState:
        """Holds the snapshot after a block."""
        state = self._snapshots[key]
        if not state.holders:
            del self._idle[state]
            self.num_free -= 1
        state.holders += 1
        state.provisional = False
        return state

    def insert(self, state: HeldState, key: bytes) -> None:
        """Makes a state the snapshot after a block, unless there is one."""
        if key in self._snapshots:
            if not state.provisional:  # the other counts as used
                self.free(self.pin(key))
            return
        state.key = key
        self._snapshots[key] = state
        self.cached_keys.add([key])

    def free(self, state: HeldState) -> None:
        """Lets go of a state. A snapshot stays cached."""
        state.holders -= 1
        if state.holders:
            return
        self.num_free += 1
        if state.key is None:
            self._empty.append(state.slot)
        else:
            self._idle[state] = None

    def evict(self, state: HeldState) -> None:
        """Drops a snapshot, unless it is held or gone."""
        if state not in self._idle:
            return
        assert state.key is not None
        del self._idle[state]
        del self._snapshots[state.key]
        self.cached_keys.remove([state.key])
        self._empty.append(state.slot)
