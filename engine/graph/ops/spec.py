"""What the op table says of an op."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from engine.graph.program import Instruction, Value
from engine.graph.recorder import Ops


class CacheAccess(Enum):
    """What an op does to the KV cache, at the place that its argument `layer` names."""

    NONE = auto()
    READS = auto()
    WRITES = auto()
    # It takes a recurrent state, at the offset `state` of a slot, through its rows. Such an op may
    # run a tile of rows at a time, so long as the tiles go in order.
    STATE = auto()


class Sharding(Enum):
    """How tensor-parallel ranks divide an op's columns."""

    REPLICATED = auto()  # every rank computes all of it, so none of its values may be divided
    HEADS = auto()  # a rank gets some heads of each of its values
    CHANNELS = auto()  # a rank gets some channels of each of its values
    FOLLOWS_HEADS = auto()  # it treats each head of `x` alone, so `x` is divided if its result is
    LINEAR = auto()  # a rank gets some outputs or some inputs, as its neighbours need
    EXPERTS = auto()  # a rank gets some hidden channels of every expert


class OpCost(NamedTuple):
    """An op's share of the work. What is linear in a row's width is too little to count."""

    weights: int = 0  # that it may multiply a row by
    used_share: float = 1.0  # of those, by one row
    pair_flops: int = 0  # for each pair of a query and a key
    window: int = 0  # the most keys that a query sees, or 0 for all before it
    state_flops: int = 0  # for each row, in a recurrence


class HeadShape(NamedTuple):
    """The heads that a sample case is recorded with."""

    dim: int = 128
    group: int = 3  # query heads for each KV head
    kv_heads: int = 2

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.dim


# Records a small program that calls an op, and returns the value to compare with the reference's.
SampleCase = Callable[[Ops, HeadShape], Value]


@dataclass(frozen=True)
class OpSpec:
    """The defaults describe a cheap op that treats each row alone."""

    arguments: tuple[str, ...]  # as the recorder and every back end name them
    samples: Mapping[str, SampleCase]  # by the name that a failure is reported under
    options: tuple[str, ...] = ()  # more arguments, which an instruction has only if they are set
    mixes_rows: bool = False  # whether a row's result depends on other rows
    whole: tuple[str, ...] = ()  # arguments that have all of the batch's rows, whichever are run
    cpu_only: bool = False  # only encoders and Whisper call it, and no GPU runs those
    cache: CacheAccess = CacheAccess.NONE
    sharding: Sharding = Sharding.REPLICATED
    cost: Callable[[Instruction], OpCost] = lambda instruction: OpCost()
