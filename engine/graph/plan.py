"""Cuts a program into stages, and gives its values buffers.

Between two attentions every op treats each row alone, so such a stage can run a tile of rows at a
time. Only the few values that cross from stage to stage need a row for every token.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from enum import Enum, auto

from engine.graph.ops import CacheAccess, spec_of
from engine.graph.program import Program, Value


class StageKind(Enum):
    ROWS = auto()  # ops that treat each row alone
    ATTENTION = auto()  # ops that mix rows
    SAMPLES = auto()  # from sample_rows to the end


class Extent(Enum):
    """Which rows a buffer holds."""

    BATCH = auto()
    TILE = auto()
    SAMPLES = auto()


@dataclass(frozen=True)
class Stage:
    kind: StageKind
    ops: range
    stores: int  # layers whose KV is complete once the stage has run


@dataclass(frozen=True)
class Buffer:
    width: int
    extent: Extent


class Plan:
    """A program's stages and buffers. A buffer is used again once its value has been read."""

    def __init__(self, program: Program) -> None:
        self.stages = _cut(program)
        self.buffers: list[Buffer] = []
        self._homes: dict[int, int] = {}  # from a value's id to its buffer's index

        needs, last_reads = _needs(program, self.stages)
        free: dict[Buffer, list[int]] = defaultdict(list)

        def place(value: Value) -> None:
            need = needs[value.id]
            if not free[need]:
                free[need].append(len(self.buffers))
                self.buffers.append(need)
            self._homes[value.id] = free[need].pop()

        for value in program.inputs:
            place(value)
        for index, instruction in enumerate(program.instructions):
            # Placed before its inputs are freed, so no kernel writes over what it reads.
            if instruction.out:
                place(instruction.out)
            for done in {v.id for v in instruction.reads if last_reads[v.id] == index}:
                free[needs[done]].append(self._homes[done])

    def buffer_of(self, value: Value) -> int:
        """Returns the index in `buffers` of the one that holds a value."""
        return self._homes[value.id]

    def extent_of(self, value: Value) -> Extent:
        return self.buffers[self.buffer_of(value)].extent


def _cut(program: Program) -> list[Stage]:
    specs = [spec_of(instruction) for instruction in program.instructions]
    head = program.first_sampled_op
    kinds = [StageKind.ATTENTION if spec.mixes_rows else StageKind.ROWS for spec in specs[:head]]
    kinds += [StageKind.SAMPLES] * (len(specs) - head)
    stages: list[Stage] = []
    start = 0
    for kind, group in itertools.groupby(kinds):
        stop = start + len(list(group))
        stores = sum(spec.cache is CacheAccess.WRITES for spec in specs[:stop])
        stages.append(Stage(kind, range(start, stop), stores))
        start = stop
    return stages


def _needs(program: Program, stages: list[Stage]) -> tuple[dict[int, Buffer], dict[int, int]]:
    """Returns, by each value's id, the buffer that it needs and its last reader's index."""
    needs = {value.id: Buffer(value.width, Extent.BATCH) for value in program.inputs}
    last_reads = {
        value.id: index
        for index, instruction in enumerate(program.instructions)
        for value in instruction.reads
    }
    last_reads[program.output.id] = len(program.instructions)
    for stage in stages:
        for index in stage.ops:
            if out := program.instructions[index].out:
                local = last_reads.get(out.id, index) in stage.ops
                extent = Extent.TILE if local else Extent.BATCH
                sampled = stage.kind is StageKind.SAMPLES
                needs[out.id] = Buffer(out.width, Extent.SAMPLES if sampled else extent)
    return needs, last_reads
