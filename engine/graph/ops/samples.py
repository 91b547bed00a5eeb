"""The sizes and weights that the ops' sample cases share."""

from collections.abc import Callable

from engine.graph.ops.spec import HeadShape
from engine.graph.program import Matrix, Value, Vector
from engine.graph.recorder import Ops

# The widths of the sample cases: a short group of rotated weights, and a whole one.
WIDTH = 128
WIDE = 256


def sample_matrix(name: str, outputs: int, inputs: int) -> Matrix:
    return Matrix(((name, outputs),), inputs)


def sample_vector(size: int) -> Vector:
    return Vector((("vector", size),))


def sample_gate(gate: Callable[[Ops, Value, Value], Value], ops: Ops, heads: HeadShape) -> Value:
    return gate(ops, ops.input(WIDTH), ops.input(WIDTH))
