"""Which pages hold a sequence's KV. No tensors."""

from array import array
from dataclasses import dataclass

from engine.graph.cache_layout import CacheLayout
from kvrelay.internal.scheduling.prefix_keys import BLOCK_TOKENS


@dataclass(eq=False, slots=True)
class Block:
    """BLOCK_TOKENS positions of one cache group."""

    group: int
    pages: list[int]  # one for each of the group's columns
    holders: int = 1
    key: bytes | None = None  # set while it is in the prefix cache
    foreign: bool = False  # as its table was, when it entered the prefix cache


class BlockTable:
    """For each cache group, a run of consecutive blocks. Only a BlockPool changes it."""

    def __init__(self, layout: CacheLayout) -> None:
        self._layout = layout
        self.clear()

    def __bool__(self) -> bool:
        return any(self.blocks)

    def clear(self) -> None:
        groups = self._layout.groups
        self.blocks: list[list[Block]] = [[] for _ in groups]
        self.starts = [0] * len(groups)  # the index of each group's first block
        # [block, column], as a batch takes it. An entry outside its group's run is never read.
        # An array, since every step copies it.
        self.pages = array("i")
        self.end = 0  # the position up to which every group has pages
        self.num_cached_blocks = 0  # leading blocks that have been in the prefix cache
        self.foreign = False  # some of its KV is from a node of another precision

    def span(self, group: int) -> range:
        """Returns the indices of the group's blocks."""
        return range(self.starts[group], self.starts[group] + len(self.blocks[group]))

    def append(self, block: Block) -> None:
        index = self.span(block.group).stop
        self.blocks[block.group].append(block)
        lacking = (index + 1) * self._layout.num_columns - len(self.pages)
        self.pages.extend([0] * lacking)
        self._write_pages(index, block)
        self.end = BLOCK_TOKENS * min(self.span(g).stop for g in range(len(self.blocks)))

    def get(self, group: int, index: int) -> Block:
        return self.blocks[group][index - self.starts[group]]

    def replace(self, index: int, block: Block) -> None:
        self.blocks[block.group][index - self.starts[block.group]] = block
        self._write_pages(index, block)

    def drop_before(self, group: int, index: int) -> list[Block]:
        """Removes and returns the group's blocks before `index`, at which its run then starts."""
        count = index - self.starts[group]
        dropped = self.blocks[group][:count]
        del self.blocks[group][:count]
        self.starts[group] = index
        return dropped

    def _write_pages(self, index: int, block: Block) -> None:
        first = index * self._layout.num_columns + self._layout.groups[block.group].columns.start
        self.pages[first : first + len(block.pages)] = array("i", block.pages)
