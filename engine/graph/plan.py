"""Cuts a program into stages, and gives its values buffers.

Between two attentions every op treats each row alone, so such a stage can run a tile of rows at a
time. Only the few values that cross from stage to stage need a row for every token. A
recurrent layer's tiles go in order. Each such layer has its own stage, so that in a chain it waits
for no other layer's state.
"""

import copy
import itertools
from collections import defaultdict
from dataclasses import dataclass
from enum import Enum, auto
from typing import Self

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
    stores: int  # layers whose KV or state is complete once the stage has run
    needs: int  # layers whose KV or state from before the batch must be there when it runs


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

    def without_shared_layers(self) -> Self:
        """Returns the plan without last layers that only read earlier layers' KV.

        A prefill node never runs those, so this is the plan to cost its work by.
        """
        complete = self.stages[-1].stores
        attentions = [
            index
            for index, stage in enumerate(self.stages)
            if stage.kind is StageKind.ATTENTION and stage.stores == complete
        ]
        shorter = copy.copy(self)
        shorter.stages = self.stages[: attentions[1]] if len(attentions) > 1 else self.stages
        return shorter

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
    state_ops = _state_ops(program)
    cuts = _recurrent_cuts(program, state_ops)
    bounds = [i for i, kind in enumerate(kinds) if not i or i in cuts or kind is not kinds[i - 1]]
    stages: list[Stage] = []
    stores = 0
    for start, stop in itertools.pairwise([*bounds, len(specs)]):
        ops = range(start, stop)
        needs = max([stores, *(layer + 1 for layer, own in state_ops.items() if own[0] in ops)])
        stores += sum(specs[index].cache is CacheAccess.WRITES for index in ops)
        stores += sum(own[-1] in ops for own in state_ops.values())
        stages.append(Stage(kinds[start], ops, stores, needs))
    return stages


def _state_ops(program: Program) -> dict[int, list[int]]:
    """Returns the indices of each recurrent layer's ops that have a state."""
    offsets = {
        index: instruction.args["state"]
        for index, instruction in enumerate(program.instructions)
        if spec_of(instruction).cache is CacheAccess.STATE
    }
    return {
        layer: [index for index, offset in offsets.items() if offset in part]
        for layer, part in program.cache.states
    }


def _recurrent_cuts(program: Program, state_ops: dict[int, list[int]]) -> set[int]:
    """Picks where each recurrent layer's stage begins, which is where the fewest columns cross."""
    instructions = program.instructions
    last_reads = _last_reads(program)
    changes = [0] * (len(instructions) + 2)
    for index, instruction in enumerate(instructions):
        if out := instruction.out:
            changes[index + 1] += out.width
            changes[last_reads.get(out.id, index) + 1] -= out.width
    crossing = list(itertools.accumulate(changes))  # the columns that are live before each op

    cached = [
        i for i, each in enumerate(instructions) if spec_of(each).cache is not CacheAccess.NONE
    ]
    cuts = set()
    for first, *_ in state_ops.values():
        previous = max((index for index in cached if index < first), default=-1)
        cuts.add(min(range(first, previous, -1), key=crossing.__getitem__))
    return cuts


def _last_reads(program: Program) -> dict[int, int]:
    """Returns, by each value's id, the index of its last reader."""
    last_reads = {
        value.id: index
        for index, instruction in enumerate(program.instructions)
        for value in instruction.reads
    }
    last_reads[program.output.id] = len(program.instructions)
    return last_reads


def _needs(program: Program, stages: list[Stage]) -> tuple[dict[int, Buffer], dict[int, int]]:
    """Returns, by each value's id, the buffer that it needs and its last reader's index."""
    needs = {value.id: Buffer(value.width, Extent.BATCH) for value in program.inputs}
    last_reads = _last_reads(program)
    for stage in stages:
        for index in stage.ops:
            if out := program.instructions[index].out:
                local = last_reads.get(out.id, index) in stage.ops
                extent = Extent.TILE if local else Extent.BATCH
                sampled = stage.kind is StageKind.SAMPLES
                needs[out.id] = Buffer(out.width, Extent.SAMPLES if sampled else extent)
    return needs, last_reads
