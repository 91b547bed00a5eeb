"""A checkpoint's vision tower, read as far as it can be without loading its weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from engine.graph.plan import Plan
from engine.graph.program import Program
from engine.models.vision import TOWERS
from engine.models.vision.tower import Tower
from engine.settings import EngineSettings
from engine.speed import flops
from engine.weights.formats.precision import Precision
from engine.weights.held import held_formats
from engine.weights.sources.source import Source
from kvrelay.internal.checkpoint.checkpoint import Checkpoint
from kvrelay.internal.errors import SetupError
from kvrelay.internal.pictures.preprocessing import Preprocessing, read_preprocessing
from kvrelay.internal.scheduling.cost import Cost


@dataclass(frozen=True)
class OpenedTower:
    tower: Tower
    preprocessing: Preprocessing
    programs: Mapping[str, Program]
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
        opened = cls(tower, preprocessing, programs, precision)
        held_formats(opened.joined, source, precision)  # which finds a matrix that is missing
        return opened

    @property
    def joined(self) -> Program:
        """All of its programs as one, which is packed and checked, and never runs."""
        programs = list(self.programs.values())
        attending = next(each for each in programs if each.calls("self_attention"))
        instructions = (instruction for each in programs for instruction in each.instructions)
        return replace(attending, instructions=tuple(instructions))

    @cached_property
    def tile_flops(self) -> Cost:
        """The arithmetic of a tile's patches. A projector has far fewer rows, and is left out."""
        works = [flops(p, Plan(p)) for p in self.programs.values() if p.calls("self_attention")]
        return Cost(0, sum(each.linear for each in works), sum(each.squared for each in works))
