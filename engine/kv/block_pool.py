"""Who holds which page of the paged cache, and which prefixes the pages are. No tensors."""

from collections import Counter, OrderedDict

from kvrelay.internal.scheduling.prefix_keys import HeldPrefixes, Keys


class BlockPool:
    """A full block can be published under its key. Then it is read-only, any sequence may share it,
    and it stays after the last has gone, until its room is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.prefixes = HeldPrefixes()
        self._holders: Counter[int] = Counter()
        self._untouched = 0  # the blocks from here on have never been used, and cost no memory
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # published; the longest unused first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def cached(self) -> int:
        return len(self._idle)

    @property
    def free(self) -> int:
        """The cached ones included."""
        return self.size - self.held

    def idle_among(self, keys: Keys) -> int:
        """How many free blocks it would take to pin these."""
        return sum(self._block_of[key] in self._idle for key in keys)

    def pin(self, keys: Keys) -> list[int]:
        blocks = [self._block_of[key] for key in keys]
        for block in blocks:
            self._idle.pop(block, None)
        self._holders.update(blocks)
        return blocks

    def take(self, count: int) -> list[int]:
        if count > self.free:
            raise ValueError(f"{count} blocks wanted, and {self.free} free")
        blocks = [self._vacant() for _ in range(count)]
        self._holders.update(blocks)
        return blocks

    def publish(self, key: bytes, block: int) -> int:
        """Returns the block to hold in its place, which is another if that was published first."""
        if key in self._block_of:
            self.give_back([block])
            return self.pin([key])[0]
        self._block_of[key], self._key_of[block] = block, key
        self.prefixes.add([key])
        return block

    def give_back(self, blocks: list[int]) -> None:
        if len(self._holders.keys() & blocks) != len(blocks):
            raise ValueError("a block was given back that is not held")
        for block in reversed(blocks):  # so that a prefix is evicted from its end
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._key_of:
                self._idle[block] = None
            else:
                self._empty.append(block)

    def _vacant(self) -> int:
        if self._empty:
            return self._empty.pop()
        if self._untouched < self.size:
            self._untouched += 1
            return self._untouched - 1
        block, _ = self._idle.popitem(last=False)
        key = self._key_of.pop(block)
        del self._block_of[key]
        self.prefixes.remove([key])
        return block
