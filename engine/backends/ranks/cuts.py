"""Parts of a checkpoint's tensors, which are read as if they were tensors of their own."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from engine.weights.formats.format import WeightFormat
from engine.weights.formats.precision import GROUP, Held, Quantized
from engine.weights.formats.stored import Stored
from engine.weights.sources.source import Source


class Cut(NamedTuple):
    """Some outputs and inputs of a weight. A bias counts as a weight with one input."""

    tensor: str
    shape: tuple[int, int]  # of the whole
    outputs: range
    inputs: range

    @property
    def name(self) -> str:
        """The name that a shard's program gives it. So each shard has its own cache file."""
        ranges = (f"{each.start}:{each.stop}" for each in (self.outputs, self.inputs))
        return f"{self.tensor}[{', '.join(ranges)}]"


class CutSource:
    def __init__(self, whole: Source, cuts: Mapping[str, Cut]) -> None:
        self.scheme = whole.scheme
        self._whole = whole
        self._cuts = cuts

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if not (cut := self._cuts.get(name)):
            return self._whole.read(name, shape)
        return self._whole.read(cut.tensor, cut.shape[:1])[cut.outputs.start : cut.outputs.stop]

    def open(self, name: str, shape: tuple[int, int], index: int | None = None) -> Stored:
        if not (cut := self._cuts.get(name)):
            return self._whole.open(name, shape, index)
        return _CutWeight(self._whole.open(cut.tensor, cut.shape, index), cut)

    def digest(self) -> str:
        return self._whole.digest()

    def stamp(self) -> str:
        return self._whole.stamp()


@dataclass
class _CutWeight:
    whole: Stored
    cut: Cut

    @property
    def format(self) -> WeightFormat | None:
        """Blocks cannot be cut wherever a rank's inputs end, and groups can."""
        return self.whole.format.without_blocks() if self.whole.format else None

    def read(self, rows: Tensor, format: WeightFormat) -> Held:
        """Cuts after rounding, and between groups, so the values are those of the whole weight.

        Rotated formats are made from the cut's floats instead.
        """
        rows = rows + self.cut.outputs.start
        inputs = self.cut.inputs
        held = self.whole.read(rows, format)
        if isinstance(held, Tensor):
            return held[:, inputs.start : inputs.stop]
        groups = slice(inputs.start // GROUP, -(-inputs.stop // GROUP))
        return Quantized(*(field[:, groups].contiguous() for field in held))
