"""A prefill node's use of its store: loads a prefix into a slot, and saves one from there."""

from dataclasses import dataclass

from engine.kv.state_pool import StatePool
from engine.kv.static import StaticKv
from engine.kv.store import views
from engine.kv.store.file_format import Bytes, Entry
from engine.kv.store.store import KvStore
from kvrelay.internal.scheduling.cost import Cost
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS, Keys
from prefill_node.scheduling.slots import Unsaved


@dataclass(frozen=True)
class _SlotSource:
    kv: StaticKv
    states: StatePool | None
    unsaved: Unsaved

    def copy(self, entry: Entry, sections: Bytes) -> bool:
        if self.states and entry.group == len(self.kv.spec.layout.groups):
            return views.copy_snapshot(self.kv, self.states, entry.key, sections)
        if entry.block < self.unsaved.blocks:
            view = views.in_slot(self.kv, self.unsaved.slot, entry.block, entry.group)
            views.copy_out(view, sections)
        return entry.block < self.unsaved.blocks  # it may have been evicted meanwhile

    def close(self) -> None:
        self.unsaved.is_done = True


class SlotStore:
    """A slot has every position of every layer, so it loads only what is stored for all groups."""

    def __init__(self, store: KvStore, kv: StaticKv, states: StatePool | None) -> None:
        self._store = store
        self._kv = kv
        self._states = states

    async def find(self, keys: Keys, cost: Cost) -> int:
        """Counts the leading tokens that are stored and worth loading."""
        blocks = await self._store.reader.find(keys, 0, windows_only=False)
        return blocks * BLOCK_TOKENS if self._store.worth_loading(range(blocks), cost) else 0

    async def load(self, slot: int, state_slot: int, keys: Keys, positions: range) -> int:
        """Fills those positions of a slot, and returns the one up to which it could.

        `state_slot` gets any recurrent state at that position.
        """
        blocks = range(positions.start // BLOCK_TOKENS, positions.stop // BLOCK_TOKENS)
        groups = range(len(self._kv.spec.layout.groups))
        entries = [Entry(keys[block], block, group) for block in blocks for group in groups]
        missing = await self._store.reader.load(
            entries, lambda entry: views.in_slot(self._kv, slot, entry.block, entry.group)
        )
        end = blocks.stop if missing is None else missing
        if self._states:
            end = await self._load_snapshot(state_slot, keys[:end], blocks.start)
        return end * BLOCK_TOKENS

    def save(self, keys: Keys, unsaved: Unsaved) -> None:
        """Queues the write, or for blocks that are stored already, the mark of their use."""
        if unsaved.blocks < len(keys):
            self._store.note_foreign()
        if unsaved.blocks:
            source = _SlotSource(self._kv, self._states, unsaved)
            self._store.writer.save(unsaved, keys[: unsaved.blocks], source)

    async def _load_snapshot(self, state_slot: int, keys: Keys, begin: int) -> int:
        """Loads the last good snapshot past block `begin`. Returns its blocks, or else `begin`."""
        reader = self._store.reader
        view = views.in_states(self._kv, state_slot)
        while (end := await reader.find(keys, begin, windows_only=False)) > begin:
            entry = Entry(keys[end - 1], end - 1, len(self._kv.spec.layout.groups))
            if await reader.load([entry], lambda _: view) is None:
                break
            keys = keys[: end - 1]
        return end
