"""A checkpoint's vision tower, read as far as it can be without loading its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from torch import Tensor

from engine.graph.plan import Plan
from engine.graph.program import Program, Table, Vector
from engine.models.vision import TOWERS
from engine.models.vision.tower import Tower
from engine.settings import EngineSettings
from engine.speed import flops
from engine.weights.formats.precision import Precision
from engine.weights.held import held_formats
from engine.weights.sources.source import Source, read_table, read_vector
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.errors import SetupError
from kvrelay.internal.pictures.preprocessing import Preprocessing, read_preprocessing
from kvrelay.internal.scheduling.cost import Cost


@dataclass(frozen=True)
class OpenedTower:
    tower: Tower
    preprocessing: Preprocessing
    programs: Mapping[str, Program]
    tables: Mapping[Table, Tensor]
    precision: Precision

    @classmethod
    def of(
        cls, settings: EngineSettings, checkpoint: Checkpoint, source: Source, precision: Precision
    ) -> Self | None:
        """Returns None if the model has no tower. Raises SetupError if the node cannot run it."""
        preprocessing = read_preprocessing(checkpoint, settings)
        if preprocessing is None:
            return None
        if settings.tensor_parallel_size > 1:
            raise SetupError(
                "A vision tower does not run on ranks. "
                "Start a prefill node without --tensor-parallel-size."
            )
        tower = TOWERS[checkpoint.config["model_type"]](checkpoint.config)
        programs = {name: network.record() for name, network in tower.networks.items()}
        # A tower is bound by arithmetic, so 4 bits would lose accuracy and gain no time.
        precision = replace(precision, quantization=precision.quantization and "int8")
        tables = {table: read_table(source, table) for table in tower.tables}
        opened = cls(tower, preprocessing, programs, tables, precision)
        _require_tensors(opened.joined, source, precision)
        return opened

    @property
    def joined(self) -> Program:
        """All of its programs as one, which is packed and checked, and never runs."""
        return Program.joined(self.programs.values())

    @property
    def _per_patch(self) -> list[Program]:
        """The programs that attend, or all of them if none does."""
        programs = list(self.programs.values())
        return [each for each in programs if each.calls("self_attention")] or programs

    @cached_property
    def tile_flops(self) -> Cost:
        """The arithmetic of a tile's patches. A projector has far fewer rows, and is left out."""
        works = [flops(program, Plan(program)) for program in self._per_patch]
        squared = max(1, sum(each.squared for each in works))  # the speedometer takes logarithms
        return Cost(0, sum(each.linear for each in works), squared)


def _require_tensors(program: Program, source: Source, precision: Precision) -> None:
    """Raises SetupError if one is missing or has another shape. It reads all but the matrices."""
    held_formats(program, source, precision)
    for instruction in program.instructions:
        for arg in instruction.args.values():
            if isinstance(arg, Vector):
                read_vector(source, arg)
            elif isinstance(arg, Table):
                read_table(source, arg)
