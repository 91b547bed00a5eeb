"""What every rank does: it runs its share on an ordinary back end, and stops there for each sum."""

from dataclasses import dataclass

from torch import Tensor

from engine.backends.ranks.group import Group
from engine.graph.backend import Backend, Capacity
from engine.graph.batch import Batch
from engine.graph.plan import Extent
from engine.graph.program import Value


@dataclass(frozen=True)
class Rank:
    backend: Backend  # of the share's program
    sums: tuple[int, ...]
    group: Group


class RankWorkspace:
    def __init__(self, rank: Rank, capacity: Capacity) -> None:
        self._group = rank.group
        self._program = rank.backend.program
        plan = rank.backend.plan
        self._own = rank.backend.workspace(capacity)
        self._parts = {
            index: (self._own.view(out), plan.extent_of(out))
            for index in rank.sums
            if (out := self._program.instructions[index].out)
        }

    def load(self, batch: Batch, kv: Tensor) -> None:
        """`kv` has every rank's heads."""
        self._own.load(batch, kv.view(len(kv), -1, self._program.kv_heads, *kv.shape[3:]))

    def run(self, ops: range, rows: range, heads: range) -> None:
        start, stop = ops.start, min(ops.stop, len(self._program.instructions))
        for index, (part, extent) in self._parts.items():
            if index in ops:
                self._own.run(range(start, index + 1), rows, heads)
                first = rows.start if extent is Extent.BATCH else 0
                self._group.sum(part[first : first + len(rows)])
                start = index + 1
        if start < stop:
            self._own.run(range(start, stop), rows, heads)

    def view(self, value: Value) -> Tensor:
        return self._own.view(value)
