"""The types of csrc/module.cpp."""

from collections.abc import Mapping, Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from engine.graph.batch import Batch

MARK_BYTES: int

def builds() -> list[str]:
    """The kernel builds that this CPU can run, fastest first."""

def set_hang_timer(seconds: float, /) -> None:
    """Raises SIGUSR1 and exits with 1, unless it is called again within so much running time."""

class Format(Enum):
    float32 = 0
    bfloat16 = 1
    float16 = 2
    int8 = 3
    int4 = 4
    rotated_int8 = 5
    rotated_int4 = 6
    q8_0 = 7
    q5_0 = 8
    q4_0 = 9
    iq4_nl = 10
    mxfp4 = 11
    iq4_xs = 12
    q3_k = 13
    q4_k = 14
    q5_k = 15
    q6_k = 16

class KvType(Enum):
    float32 = 0
    bfloat16 = 1
    float16 = 2
    int8 = 3

class Extent(Enum):
    BATCH = 0
    TILE = 1
    SAMPLES = 2

class Buffer:
    def __init__(self, width: int, extent: Extent, /) -> None: ...

class Value:
    def __init__(self, buffer: int, column: int, width: int, /) -> None: ...

class Vector:
    def __init__(self, values: NDArray[np.float32]) -> None: ...

class Weight:
    def __init__(
        self, packed: NDArray[np.uint8], format: Format, outputs: int, inputs: int, crossover: int
    ) -> None: ...

class LoraTerm:
    def __init__(
        self,
        a: NDArray[np.uint8],
        b: NDArray[np.uint8],
        format: Format,
        adapter: int,
        column: int,
        rank: int,
        inputs: int,
        outputs: int,
    ) -> None: ...

class Pool:
    """The compute threads: one for each CPU of its own, and one for each that it may borrow."""

    def __init__(
        self, own: Sequence[int], borrowable: Sequence[int], marks: NDArray[np.uint8], pin: bool
    ) -> None: ...
    def pin_caller(self) -> None:
        """Ties the calling thread, which computes too, to one of the pool's own CPUs."""

    def assign(self, own: Sequence[int], /) -> None:
        """Changes which of its CPUs are its own. It may borrow the others."""

    def pinned(self) -> list[int]:
        """Returns its own CPUs, or none if it is not pinned."""

    def progress(self) -> int:
        """Returns a count that rises while kernels run."""

    def rest(self) -> None:
        """Lends its own CPUs to other pools, until it next computes."""

    def width(self) -> int:
        """Returns how many threads would compute now, on its own and on borrowed CPUs."""

class Graph:
    """Ops are appended in order. Each that is not row-wise has a method of its own name, which
    takes `out` and the arguments that the op table names."""

    def __init__(
        self, build: str, buffers: Sequence[Buffer], layers: int, kv_heads: int, head_dim: int, /
    ) -> None: ...
    def set_shape(self, layer: int, heads: int, dim: int) -> None: ...
    def linear(
        self, out: Value, x: Value, weight: Weight, bias: Vector | None, residual: Value | None
    ) -> None: ...
    def has_rowwise(self, op: str) -> bool: ...
    def rowwise(
        self, op: str, out: Value, arguments: Mapping[str, Value | Vector | float | None]
    ) -> None: ...

class Workspace:
    def __init__(
        self, graph: Graph, pool: Pool, rows: int, tile_rows: int, sequences: int, samples: int, /
    ) -> None: ...
    def load(
        self,
        batch: Batch,
        kv: NDArray[np.uint8],
        type: KvType,
        states: NDArray[np.float32] | None = None,
    ) -> None: ...
    def run(self, ops: range, rows: range, heads: range, /) -> None: ...
    def buffer(self, index: int, /) -> NDArray[np.float32]: ...
