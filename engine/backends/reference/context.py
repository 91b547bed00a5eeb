"""What a reference op is given beside its operands: the batch, and the caches."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from engine.graph.batch import Batch
from engine.graph.cache_layout import ZERO_STATE, KvShape
from engine.kv import int8_rows
from engine.kv.spec import layer_view


@dataclass(frozen=True)
class ForwardContext:
    """What is being run. Row 0 of every operand is `rows.start` of the batch."""

    batch: Batch
    kv: Tensor
    rows: range
    shapes: Mapping[int, KvShape] = field(default_factory=dict)  # as in CacheLayout

    @property
    def has_int8_kv(self) -> bool:
        return self.kv.dtype == torch.int8

    @property
    def head_dim(self) -> int:
        return self.kv.shape[-1] - (int8_rows.SCALE_BYTES if self.has_int8_kv else 0)

    def dim_of(self, layer: int) -> int:
        return self.shapes[layer].dim if self.shapes else self.head_dim

    def units(self, layer: int) -> Tensor:
        """Returns the view [unit, head, 2, position, dim] that the layer's tables index."""
        return layer_view(self.kv, layer, self.shapes.get(layer))

    def read_kv(self, layer: int, table: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a sequence's keys and its values, each as float32 [1, head, position, dim]."""
        unit = self.kv.shape[-2]
        both = self.units(layer)[table[positions // unit], :, :, positions % unit].movedim(0, 2)
        both = int8_rows.dequantize(both) if self.has_int8_kv else both.float()
        keys, values = both[None].unbind(2)
        return keys, values

    def sequences(self, layer: int = 0) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yields each sequence's rows of the operands, their positions, and the layer's table."""
        tables = self.batch.tables[:, layer // self.kv.shape[1] :: self.batch.table_columns]
        starts = self.batch.starts.tolist()
        device = self.kv.device
        for s, first in enumerate(self.batch.firsts.tolist()):
            begin, end = max(starts[s], self.rows.start), min(starts[s + 1], self.rows.stop)
            if begin < end:
                yield (
                    slice(begin - self.rows.start, end - self.rows.start),
                    torch.arange(begin, end, device=device) + first - starts[s],
                    torch.tensor(tables[s], device=device),
                )

    def state_runs(self, offset: int, floats: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yields runs of one sequence's rows of the operands, with the state before and after each.

        The op must fill the state after a run before it takes the next. It may be the state before.
        """
        batch = self.batch
        assert batch.states is not None
        states = batch.states[:, offset : offset + floats]
        starts = batch.starts.tolist()
        targets = batch.state_targets.tolist()
        for s, source in enumerate(batch.state_sources.tolist()):
            begin, end = max(starts[s], self.rows.start), min(starts[s + 1], self.rows.stop)
            final = targets[starts[s + 1] - 1]
            before = source if begin == starts[s] else targets[begin - 1] or final
            for row in range(begin, end):
                if targets[row] != ZERO_STATE or row + 1 == end:
                    after = targets[row] or final
                    rows = slice(begin - self.rows.start, row + 1 - self.rows.start)
                    yield rows, states[before], states[after]
                    begin = row + 1
                    before = after
