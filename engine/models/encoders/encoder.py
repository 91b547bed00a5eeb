"""What the families of encoders have in common."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from engine.graph.batch import Batch
from engine.graph.program import Matrix, Program, Value, Vector
from engine.graph.recorder import Ops

Ids = NDArray[np.integer]


class Encoder(Protocol):
    """A network that takes token ids, and gives a vector or a score for each sequence."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def max_positions(self) -> int: ...

    @property
    def token_types(self) -> int:
        """How many it tells apart, or 0 if it has no embedding for them."""

    def record(self) -> Program: ...

    def inputs(self, batch: Batch, token_types: Ids) -> Sequence[Ids]:
        """Returns an id for each of the batch's rows, for each of the program's inputs."""


def word_embeddings(name: str, vocab_size: int, hidden_size: int) -> Matrix:
    return Matrix(((f"{name}.weight", vocab_size),), hidden_size, sensitive=True)


def head_linear(ops: Ops, name: str, x: Value, outputs: int, bias: bool = True) -> Value:
    """Records a linear of a classifier. It is never quantised, since it runs once for an input."""
    weight = Matrix(((f"{name}.weight", outputs),), x.width, exact=True)
    return ops.linear(x, weight, Vector(((f"{name}.bias", outputs),)) if bias else None)
