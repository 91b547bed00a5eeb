"""The slots that hold a pass's recurrent state. No tensors."""

from collections.abc import Sequence

from engine.graph.cache_layout import ZERO_STATE, StateSlots
from engine.kv.state_pool import HeldState, StatePool
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS, Keys

# The snapshot that it resumes from, a state that the store or a link supplies, and its last state.
SLOTS_PER_PASS = 3
# A pass holds its snapshots until it ends. It leaves this share of the slots to later passes.
_SPARE_SHARE = 1 / 4


class PassStates:
    """A pass writes to none of the states that it starts from, so it can be fetched for again."""

    def __init__(self, pool: StatePool, prefix: Keys, begin: int, end: int) -> None:
        """It has the snapshot after `prefix`, and is to compute [begin, end).

        If `begin` is later than that snapshot, the state there is supplied from elsewhere.
        """
        self._pool = pool
        self._cached = len(prefix) * BLOCK_TOKENS
        self._end = end
        self._resumed = pool.pin(prefix[-1]) if prefix else None
        self._supplied = pool.allocate() if begin > self._cached else None
        self._targets = {end: pool.allocate()} if end > self._cached else {}
        self._supplied_at = begin

    @property
    def snapshots(self) -> list[int]:
        """The positions of the snapshots that it will leave."""
        return [each for each in (self._supplied_at, *self._targets) if not each % BLOCK_TOKENS]

    @property
    def foreign(self) -> bool:
        return self._resumed is not None and self._resumed.foreign

    @property
    def supplied_slot(self) -> int:
        """The slot that the store or the link before writes."""
        return self._supplied.slot if self._supplied else ZERO_STATE

    @property
    def last_slot(self) -> int:
        """The slot that has the state of all its tokens, layer by layer."""
        if self._supplied_at == self._end:  # it computes nothing
            return self.slots.source
        return self._targets[self._end].slot

    @property
    def slots(self) -> StateSlots:
        """What its computing reads and writes."""
        first = self._supplied if self._supplied_at > self._cached else self._resumed
        targets = {position: state.slot for position, state in self._targets.items()}
        return StateSlots(first.slot if first else ZERO_STATE, targets)

    def reserve_snapshots(self, positions: Sequence[int]) -> None:
        """Takes slots for as many of these snapshots as the pool can spare, the first ones."""
        pool = self._pool
        spare = pool.num_free - max(int(pool.num_slots * _SPARE_SHARE), SLOTS_PER_PASS)
        wanted = [position for position in positions if position not in self._targets]
        for position in wanted[: max(spare, 0)]:
            self._targets[position] = pool.allocate()

    def begin_at(self, position: int) -> None:
        """Notes that the store has supplied an earlier state than was planned, or none."""
        self._supplied_at = position

    def insert_snapshots(self, keys: Keys, foreign_from: int) -> None:
        """Caches the states that follow whole blocks, once the pass has ended."""
        states: dict[int, HeldState] = dict(self._targets)
        if self._supplied and self._supplied_at > self._cached:
            states[self._supplied_at] = self._supplied
        for position, state in states.items():
            blocks, rest = divmod(position, BLOCK_TOKENS)
            if not rest and blocks <= len(keys):
                state.foreign = position > foreign_from
                self._pool.insert(state, keys[blocks - 1])

    def free(self) -> None:
        """Lets go of every slot. The most useful snapshots count as used last."""
        for state in (self._supplied, *reversed(self._targets.values()), self._resumed):
            if state:
                self._pool.free(state)
