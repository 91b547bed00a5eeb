"""The slots that hold a sequence's recurrent state on a decode node. No tensors.

No state is ever copied. A step reads one slot and writes the same one, unless that is a snapshot.
For a snapshot, or after each token of a draft, it writes a further slot. So a rejected draft needs
no undoing: the sequence goes on from the slot of its last accepted token.
"""

from collections.abc import Collection

from engine.graph.cache_layout import ZERO_STATE, StateSlots
from engine.kv.state_pool import HeldState, StatePool
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS, Keys
from kvrelay.internal.scheduling.snapshots import INTERVAL_TOKENS

# A sequence may need the snapshot that it is at, and a slot for its next state.
SLOTS_PER_SEQUENCE = 2
# So that a draft is one entry of its batch. A second could not start before the first had ended.
MOST_DRAFTED_WITH_STATE = 7


class SequenceState:
    def __init__(self, pool: StatePool, prefix: Keys, snapshots: Collection[int]) -> None:
        """Starts from the snapshot after `prefix`. `snapshots` are its prompt's, by position."""
        self.snapshots = snapshots
        self._pool = pool
        self._current = pool.pin(prefix[-1]) if prefix else None  # after its computed tokens
        self._targets: dict[int, HeldState] = {}  # that a step or a transfer writes, by position
        self._latest: HeldState | None = None  # its provisional snapshot

    @property
    def foreign(self) -> bool:
        return self._current is not None and self._current.foreign

    @property
    def slots(self) -> StateSlots:
        """What the step or the transfer that has been reserved for reads and writes."""
        source = self._current.slot if self._current else ZERO_STATE
        return StateSlots(source, {end: state.slot for end, state in self._targets.items()})

    def reserve(self, end: int) -> None:
        """Takes the slot for the state at `end`, which is sure to be there."""
        current = self._current
        is_own = current is not None and current.key is None
        self._targets[end] = current if current and is_own else self._pool.allocate()

    def reserve_snapshots(self, begin: int, end: int) -> None:
        """Takes slots for the snapshots that lie within a step's tokens, while any are free."""
        within = [position for position in self.snapshots if begin < position < end]
        for position in within[: self._pool.num_free]:
            self._targets[position] = self._pool.allocate()

    def reserve_draft(self, end: int, count: int) -> None:
        """Takes a slot for the state after each of `count` drafted tokens, from `end` on."""
        for position in range(end + 1, end + 1 + count):
            self._targets[position] = self._pool.allocate()

    def note_further_steps(self, count: int) -> None:
        """Notes that so many more tokens have gone through the one slot that a step wrote."""
        self._targets = {end + count: state for end, state in self._targets.items()}

    def advance(self, position: int, keys: Keys, *, foreign: bool) -> None:
        """Goes on to the state at `position`. It caches those on the way that end a block."""
        for end in sorted(each for each in self._targets if each <= position):
            if self._current and self._current not in self._targets.values():
                self._pool.free(self._current)
            state = self._targets.pop(end)
            self._current = state
            state.foreign = foreign
            blocks, rest = divmod(end, BLOCK_TOKENS)
            if not rest and blocks <= len(keys):
                lasts = end in self.snapshots or not end % INTERVAL_TOKENS
                self._insert(state, keys[blocks - 1], provisional=not lasts)

    def free_unreached(self) -> None:
        """Frees the slots of the tokens that were drafted and not accepted."""
        for state in self._targets.values():
            if state is not self._current:
                self._pool.free(state)
        self._targets = {}

    def free(self) -> None:
        """Lets go of every slot. Its latest snapshot stays, as that of the end of its answer."""
        self.free_unreached()
        if self._current:
            self._pool.free(self._current)
            self._current = None
        if self._latest:
            self._latest.provisional = False

    def _insert(self, state: HeldState, key: bytes, *, provisional: bool) -> None:
        """Caches a state, in place of the sequence's provisional snapshot before it."""
        if self._latest and self._latest.provisional:
            self._pool.evict(self._latest)
        state.provisional = provisional
        self._pool.insert(state, key)
        self._latest = state if state.key else None
