"""A recorded model: a list of ops over values, with no data in it."""

import itertools
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Value:
    """Some columns of an op's result. It has a row for each token."""

    id: int
    width: int
    column: int = 0

    def split(self, *widths: int) -> list["Value"]:
        starts = itertools.accumulate(widths, initial=self.column)
        return [replace(self, column=c, width=w) for c, w in zip(starts, widths, strict=False)]


@dataclass(frozen=True)
class Matrix:
    """Checkpoint tensors of [size, inputs], stacked into one weight."""

    parts: tuple[tuple[str, int], ...]  # (name, size)
    inputs: int
    sensitive: bool = False  # never quantised below 8 bits

    @property
    def outputs(self) -> int:
        return sum(size for _, size in self.parts)


@dataclass(frozen=True)
class Vector:
    """Checkpoint tensors of [size], joined. Always held in float32."""

    parts: tuple[tuple[str, int], ...]  # (name, size)


Argument = Value | Matrix | Vector | list[float] | float | None


@dataclass(frozen=True)
class Instruction:
    op: str  # a method of Ops, and of every back end
    out: Value | None
    args: tuple[Argument, ...]

    @property
    def reads(self) -> list[Value]:
        return [arg for arg in self.args if isinstance(arg, Value)]


@dataclass(frozen=True)
class Program:
    instructions: tuple[Instruction, ...]
    inputs: tuple[Value, ...]  # filled by the caller
    output: Value
    layers: int
    kv_heads: int
    head_dim: int

    @property
    def matrices(self) -> list[Matrix]:
        """Each one once, in order of first use."""
        args = (arg for instruction in self.instructions for arg in instruction.args)
        return list(dict.fromkeys(arg for arg in args if isinstance(arg, Matrix)))
