"""Who holds which page of the paged cache. No tensors."""


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._held: set[int] = set()
        # Used again before any fresh block, so that memory follows the peak load.
        self._returned: list[int] = []

    @property
    def held(self) -> int:
        return len(self._held)

    @property
    def free(self) -> int:
        return self.size - self.held

    def take(self, count: int) -> list[int]:
        if count > self.free:
            raise ValueError(f"{count} blocks wanted, and {self.free} free")
        blocks = []
        for _ in range(count):
            # With none returned, the held blocks are exactly 0 to held - 1.
            blocks.append(self._returned.pop() if self._returned else self.held)
            self._held.add(blocks[-1])
        return blocks

    def give_back(self, blocks: list[int]) -> None:
        if len(self._held.intersection(blocks)) != len(blocks):
            raise ValueError("a block was given back that is not held")
        self._held.difference_update(blocks)
        self._returned += reversed(blocks)
