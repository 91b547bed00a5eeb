"""A recorded model: a list of ops over values, with no data in it."""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

from engine.graph.cache_layout import CacheLayout, KvShape

if TYPE_CHECKING:
    from torch import Tensor

_POOLING_OPS = ("sample_rows", "mean_rows")  # these have a row for each of the batch's samples


@dataclass(frozen=True)
class Value:
    """Some columns of an op's result. It has a row for each token."""

    id: int
    width: int
    column: int = 0

    def split(self, *widths: int) -> list["Value"]:
        """Returns views of neighbouring columns, one for each width. It records no op."""
        starts = itertools.accumulate(widths, initial=self.column)
        return [replace(self, column=c, width=w) for c, w in zip(starts, widths, strict=False)]


@dataclass(frozen=True)
class Matrix:
    """Checkpoint tensors of [size, inputs], stacked into one weight."""

    parts: tuple[tuple[str, int], ...]  # (name, size)
    inputs: int
    sensitive: bool = False  # never quantised below 8 bits
    exact: bool = False  # never quantised at all
    index: int | None = None  # if set, each tensor is [count, size, inputs], and this slice is used

    @property
    def outputs(self) -> int:
        return sum(size for _, size in self.parts)


@dataclass(frozen=True)
class Experts:
    """One matrix for each expert, all of one shape."""

    matrices: tuple[Matrix, ...]

    @property
    def inputs(self) -> int:
        return self.matrices[0].inputs

    @property
    def outputs(self) -> int:
        return self.matrices[0].outputs


@dataclass(frozen=True)
class Vector:
    """Checkpoint tensors of [size], joined. Always held in float32."""

    parts: tuple[tuple[str, int], ...]  # (name, size)
    offset: float = 0  # added to every element
    taps: int = 0  # if set, the tensor is a convolution's [size, 1, taps], held as [taps * size]

    @property
    def size(self) -> int:
        return sum(size for _, size in self.parts)


@dataclass(frozen=True)
class Table:
    """A checkpoint tensor of any shape, such as one whose rows are looked up. Held in float32."""

    name: str
    shape: tuple[int, ...]
    rows: tuple[int, ...] = ()  # if set, the table is these rows of the tensor, in this order


class TensorReader(Protocol):
    def read(self, name: str, shape: tuple[int, ...]) -> "Tensor": ...


@dataclass(frozen=True, kw_only=True)
class LoraTerm:
    """What one adapter adds to some columns of a linear's result: scale * x @ A.T @ B.T."""

    adapter: int  # its number in a batch
    column: int  # the first
    a: str  # the name of the tensor [rank, inputs]
    b: str  # the name of the tensor [outputs, rank]
    rank: int
    inputs: int
    outputs: int
    scale: float
    tensors: TensorReader | None = None  # where the two are, if not with the model's own weights


@dataclass(frozen=True)
class Lora:
    """All adapters' terms for one linear. Those of one adapter have no column in common."""

    terms: tuple[LoraTerm, ...]


_Weight = Matrix | Experts | Lora | Vector | Table
Argument = Value | _Weight | list[float] | tuple[int, ...] | float | str | None


@dataclass(frozen=True)
class Instruction:
    """One call of an op."""

    op: str  # a key of the op table, engine.graph.ops.OPS
    out: Value | None
    args: Mapping[str, Any]  # an Argument for each name in the op's spec

    @property
    def reads(self) -> list[Value]:
        return [arg for arg in self.args.values() if isinstance(arg, Value)]

    @property
    def matrices(self) -> list[Matrix]:
        """The matrices among its arguments, every expert's included."""
        matrices: list[Matrix] = []
        for arg in self.args.values():
            if isinstance(arg, Matrix):
                matrices.append(arg)
            elif isinstance(arg, Experts):
                matrices += arg.matrices
        return matrices


@dataclass(frozen=True)
class Program:
    instructions: tuple[Instruction, ...]
    inputs: tuple[Value, ...]  # filled by the caller
    output: Value
    # The shape of the cache's tensor. It is every layer's, unless the cache groups have their own.
    layers: int
    kv_heads: int
    head_dim: int
    cache: CacheLayout  # an op's `layer` is a cache layer of this

    @staticmethod
    def joined(programs: Collection["Program"]) -> "Program":
        """Returns one with all their instructions, which is packed and checked, and never run.

        It has the heads of the first that attends, if any does.
        """
        attending = [p for p in programs if p.calls("self_attention") or p.calls("attention")]
        instructions = tuple(each for program in programs for each in program.instructions)
        return replace([*attending, *programs][0], instructions=instructions)

    @property
    def matrices(self) -> list[Matrix]:
        """The program's matrices, each one once, in order of first use."""
        return list(dict.fromkeys(m for each in self.instructions for m in each.matrices))

    @property
    def shapes(self) -> set[KvShape]:
        """The shapes of its layers' KV."""
        return set(self.cache.shapes.values()) or {KvShape(self.kv_heads, self.head_dim)}

    def shape_of(self, cache_layer: int) -> KvShape:
        return self.cache.shapes.get(cache_layer) or KvShape(self.kv_heads, self.head_dim)

    def calls(self, op: str) -> list[Instruction]:
        """Returns the instructions of one op, in order."""
        return [instruction for instruction in self.instructions if instruction.op == op]

    @property
    def first_sampled_op(self) -> int:
        """The first instruction that computes only the sampled rows, or the end if none does."""
        names = [instruction.op for instruction in self.instructions]
        return next((i for i, name in enumerate(names) if name in _POOLING_OPS), len(names))
